"""Compile GPU kernels into the disk cache ahead of time. Needs NVRTC, but no GPU."""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

from onchip._info import ARCHS, info
from onchip._precompile import precompile, precompile_paged
from onchip._tools.bench.kernels import CORES
from onchip._tools.text import DTYPE_NAMES, head_dims_label
from onchip.cli import arguments
from onchip.cli.progress import progress_bar

# Kernels take the sizes of windows and chunks at run time, so any size will do here.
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
    "dense_mask": "for calls with mask=, prepared or not",
    "fp8": "for quantize and attention in FP8",
    "int8": "for quantize and attention in INT8",
    "e4m3": "for plain E4M3 inputs with descales",
    "backward": "the backward pass too",
    "deterministic": "for calls with deterministic=True; without --page-size, the backward pass too",
    "indices": "for calls with indices",
    "int8_cache": "with --page-size: for an INT8 cache",
    "k_offset": "with an 8-bit cache: for calls with k_offset",
    "share_prefixes": "with --page-size: for calls with share_prefixes=True",
}
CONTIGUOUS_ONLY = ("dropout", "dense_mask", "bias", "fp8", "int8", "e4m3", "backward")
PAGED_ONLY = ("fp8_scales", "int8_cache", "k_offset", "share_prefixes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, list_of = parser.add_argument, arguments.list_of
    add("--dtype", type=list_of(arguments.dtype), default="bf16", metavar="LIST", help="of bf16,fp16 (default: bf16)")
    head_dims_help = "such as 64,192/128, or 576/512 for absorbed MLA (default: 64,128)"
    add("--head-dim", type=list_of(arguments.head_dims), default="64,128", metavar="LIST", help=head_dims_help)
    masks_help = f"of {','.join(MASKS)} (default: full,causal; with --page-size, causal)"
    add("--mask", type=list_of(arguments.one_of(MASKS)), metavar="LIST", help=masks_help)
    add("--page-size", type=list_of(arguments.positive), metavar="LIST", help="compile paged_attention instead")
    add(
        "--fp8-scales",
        choices=("static", "dynamic", "latent"),
        help="with --page-size: for an FP8 cache with such scales",
    )
    add("--bias", type=arguments.dtype, metavar="DTYPE", help="for calls with a bias of this type")
    for feature, meaning in FEATURES.items():
        add(arguments.flag(feature), action="store_true", help=meaning)
    arch_help = f"one of {','.join(ARCHS)} (default: this machine's GPU, or else sm90)"
    add("--arch", type=arguments.one_of(ARCHS), help=arch_help)
    add("--jobs", "-j", type=arguments.positive, default=CORES, metavar="N", help="at once (default: all cores)")


def execute(args: argparse.Namespace) -> None:
    variants = _variants(args)
    if args.arch:
        # Beside a GPU, ONCHIP_ARCH would compile for running that architecture's kernels on it.
        os.environ.update(ONCHIP_ARCH=args.arch, CUDA_VISIBLE_DEVICES="")
    found = info()
    if not found.nvrtc_version:
        raise RuntimeError(found.nvrtc_problem)

    def compile_variant(label: str) -> None:
        try:
            variants[label]()
        except Exception as error:
            raise RuntimeError(f"{label}: {error}") from error

    start = time.perf_counter()
    with ThreadPoolExecutor(args.jobs) as pool, progress_bar("compiling", len(variants)) as advance:
        for _ in pool.map(compile_variant, variants):
            advance(1)
    print(f"{', '.join(variants)}: ready in {found.cache_directory} after {time.perf_counter() - start:.1f} s")


def _variants(args: argparse.Namespace) -> dict[str, Callable[[], None]]:
    foreign = CONTIGUOUS_ONLY if args.page_size else PAGED_ONLY
    for feature in foreign:
        if getattr(args, feature):
            relation = "does not go with" if args.page_size else "needs"
            raise ValueError(f"{arguments.flag(feature)} {relation} --page-size")
    features = {name: getattr(args, name) for name in (*FEATURES, "bias", "fp8_scales") if name not in foreign}
    kinds: dict[str, Callable[..., None]]
    if args.page_size:
        kinds = {f" page{size}": partial(precompile_paged, page_size=size, causal=False) for size in args.page_size}
    else:
        kinds = {"": precompile}
        features["backward"] |= args.deterministic
    masks = args.mask or (["causal"] if args.page_size else ["full", "causal"])
    return {
        f"{DTYPE_NAMES[dtype]} {head_dims_label(head_dim, v_head_dim)} {mask}{kind}": partial(
            kinds[kind], dtype=dtype, head_dim=head_dim, v_head_dim=v_head_dim, **MASKS[mask], **features
        )
        for dtype, (head_dim, v_head_dim), mask, kind in product(args.dtype, args.head_dim, masks, kinds)
    }
