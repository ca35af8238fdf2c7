"""A case of the user's own, from flags."""

import argparse

from onchip._tools.bench.cases import Case
from onchip._tools.errors import CommandError
from onchip.cli import arguments

SHAPE_FLAGS = ("kv_seq", "batch", "heads", "kv_heads", "head_dim", "dtype", "causal", "window", "backward")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a shape of your own").add_argument
    positive = arguments.positive
    add("--seq", type=arguments.list_of(positive), metavar="N[,N...]", help="tokens; several make a packed batch")
    add("--kv-seq", type=positive, metavar="N", help="keys (default: --seq)")
    add("--batch", type=positive, metavar="N", help="default: 1")
    add("--dtype", type=arguments.dtype, help="bf16, fp16 or fp32 (default: bf16 on a GPU, fp32 on the CPU)")
    arguments.add_attention_flags(add)


def case_from(args: argparse.Namespace, device: str) -> Case | None:
    if args.seq is None:
        for flag in SHAPE_FLAGS:
            if getattr(args, flag) is not None:
                raise CommandError(f"--{flag.replace('_', '-')} describes a shape of your own, which needs --seq too")
        return None
    return shape_from(args, device)


def shape_from(args: argparse.Namespace, device: str) -> Case:
    packed = tuple(args.seq) if len(args.seq) > 1 else ()
    if packed and (args.batch or args.kv_seq):
        raise CommandError("several lengths in --seq make a packed batch, which takes neither --batch nor --kv-seq")
    heads = args.heads or 16
    if args.kv_heads and heads % args.kv_heads:
        raise CommandError(f"--heads {heads} is not a multiple of --kv-heads {args.kv_heads}")
    head_dim, v_head_dim = args.head_dim or (128, 128)
    return Case(
        batch=len(packed) or args.batch or 1,
        q_len=max(args.seq),
        kv_len=args.kv_seq or max(args.seq),
        heads=heads,
        kv_heads=args.kv_heads or heads,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        dtype=args.dtype or ("float32" if device == "cpu" else "bfloat16"),
        causal=bool(args.causal) or args.window is not None,
        window=args.window,
        packed=packed,
        measure="backward" if args.backward else "forward",
    )
