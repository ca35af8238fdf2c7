"""Compile GPU kernels into the disk cache ahead of time. Needs NVRTC, but no GPU."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from onchip._info import info
from onchip._precompile import precompile, precompile_paged
from onchip._tools.bench.kernels import CORES, compile_all
from onchip._tools.errors import CommandError
from onchip._tools.text import DTYPE_NAMES, head_dims_label
from onchip.cli import arguments
from onchip.cli.terminal import progress_bar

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
    "backward": "the backward pass too",
    "deterministic": "for calls with deterministic=True; without --page-size, the backward pass too",
    "share_prefixes": "with --page-size: for calls with share_prefixes=True",
}
CONTIGUOUS_ONLY = ("dropout", "dense_mask", "bias", "fp8", "backward")
PAGED_ONLY = ("fp8_scales", "share_prefixes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, list_of = parser.add_argument, arguments.list_of
    add("--dtype", type=list_of(arguments.dtype), default="bf16", metavar="LIST", help="of bf16,fp16 (default: bf16)")
    head_dims_help = "such as 64,192/128 (default: 64,128)"
    add("--head-dim", type=list_of(arguments.head_dims), default="64,128", metavar="LIST", help=head_dims_help)
    masks_help = f"of {','.join(MASKS)} (default: full,causal; with --page-size, causal)"
    add("--mask", type=list_of(arguments.one_of(MASKS)), metavar="LIST", help=masks_help)
    add("--page-size", type=list_of(arguments.positive), metavar="LIST", help="compile paged_attention instead")
    add("--fp8-scales", choices=("static", "dynamic"), help="with --page-size: for an FP8 cache with such scales")
    add("--bias", type=arguments.dtype, metavar="DTYPE", help="for calls with a bias of this type")
    for feature, meaning in FEATURES.items():
        add(_flag(feature), action="store_true", help=meaning)
    add("--jobs", "-j", type=arguments.positive, default=CORES, metavar="N", help="at once (default: all cores)")


def execute(args: argparse.Namespace) -> None:
    variants = _variants(args)
    found = info()
    if not found.nvrtc_version:
        raise CommandError(found.nvrtc_problem)
    start = time.perf_counter()
    with progress_bar("compiling", len(variants)) as advance:
        for label, error in zip(variants, compile_all(variants.values(), args.jobs), strict=True):
            if error:
                raise CommandError(f"{label}: {error}")
            advance(1)
    print(f"{', '.join(variants)}: ready in {found.cache_directory} after {time.perf_counter() - start:.1f} s")


def _flag(feature: str) -> str:
    return "--" + feature.replace("_", "-")


def _features(args: argparse.Namespace) -> dict[str, Any]:
    foreign = CONTIGUOUS_ONLY if args.page_size else PAGED_ONLY
    for feature in foreign:
        if getattr(args, feature):
            raise CommandError(f"{_flag(feature)} {'does not go with' if args.page_size else 'needs'} --page-size")
    features = {name: getattr(args, name) for name in (*FEATURES, "bias", "fp8_scales") if name not in foreign}
    if not args.page_size:
        features["backward"] |= args.deterministic
    return features


def _variants(args: argparse.Namespace) -> dict[str, Callable[[], None]]:
    kinds: dict[str, Callable[..., None]] = {
        f" page{size}": partial(precompile_paged, page_size=size, causal=False) for size in args.page_size or ()
    } or {"": precompile}
    masks = args.mask or (["causal"] if args.page_size else ["full", "causal"])
    features = _features(args)
    return {
        f"{DTYPE_NAMES[dtype]} {head_dims_label(head_dim, v_head_dim)} {mask}{kind}": partial(
            kinds[kind], dtype=dtype, head_dim=head_dim, v_head_dim=v_head_dim, **MASKS[mask], **features
        )
        for dtype, (head_dim, v_head_dim), mask, kind in product(args.dtype, args.head_dim, masks, kinds)
    }
