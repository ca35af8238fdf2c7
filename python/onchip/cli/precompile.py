"""Compile GPU kernels into the disk cache ahead of time. Needs NVRTC, but no GPU."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import product
from typing import Any

from onchip._info import info
from onchip._precompile import precompile
from onchip.cli import arguments
from onchip.cli.errors import CommandError
from onchip.cli.terminal import progress_bar

# Sizes are run-time values of a kernel, so any will do here.
MASKS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window": (128, 0)},
    "chunk": {"causal": True, "chunk": 128},
}
FEATURES = {
    "softcap": "for calls with softcap",
    "alibi": "for calls with alibi_slopes",
    "dropout": "for calls with dropout",
    "backward": "the backward pass too",
    "deterministic": "the backward pass too, for calls with deterministic=True",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, list_of = parser.add_argument, arguments.list_of
    add("--dtype", type=list_of(arguments.dtype), default="bf16", metavar="LIST", help="of bf16,fp16 (default: bf16)")
    head_dims_help = "such as 64,192/128 (default: 64,128)"
    add("--head-dim", type=list_of(arguments.head_dims), default="64,128", metavar="LIST", help=head_dims_help)
    masks_help = f"of {','.join(MASKS)} (default: full,causal)"
    add("--mask", type=list_of(arguments.one_of(MASKS)), default="full,causal", metavar="LIST", help=masks_help)
    for feature, meaning in FEATURES.items():
        add(f"--{feature}", action="store_true", help=meaning)
    cores = len(os.sched_getaffinity(0))
    add(
        "--jobs",
        "-j",
        type=arguments.positive,
        default=cores,
        metavar="N",
        help="compile N at once (default: all cores)",
    )


def execute(args: argparse.Namespace) -> None:
    found = info()
    if not found.nvrtc_version:
        raise CommandError(found.nvrtc_problem)
    variants = _variants(args)
    start = time.perf_counter()
    pool = ThreadPoolExecutor(args.jobs)
    try:
        labels = {pool.submit(precompile, **keywords): label for label, keywords in variants.items()}
        with progress_bar() as progress:
            task = progress.add_task("compiling", total=len(labels))
            for job in as_completed(labels):
                if error := job.exception():
                    raise CommandError(f"{labels[job]}: {error}")
                progress.update(task, advance=1, refresh=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{', '.join(variants)}: ready in {found.cache_directory} after {time.perf_counter() - start:.1f} s")


def _variants(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    features = {feature: getattr(args, feature) for feature in FEATURES}
    features["backward"] |= args.deterministic
    return {
        f"{arguments.DTYPE_NAMES[dtype]} {arguments.head_dims_label(head_dim, v_head_dim)} {mask}": {
            "dtype": dtype,
            "head_dim": head_dim,
            "v_head_dim": v_head_dim,
            **MASKS[mask],
            **features,
        }
        for dtype, (head_dim, v_head_dim), mask in product(args.dtype, args.head_dim, args.mask)
    }
