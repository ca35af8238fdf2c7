"""The cases that the flags select: named suites, a shape of the user's own, or a sweep of one size in fine steps."""

import argparse
from dataclasses import replace

from onchip._layout import LARGEST_HEAD_DIM
from onchip._tools.bench.cases import Case
from onchip._tools.bench.suites import CPU_SUITES, GPU_SUITES, matching
from onchip._tools.explain.model import PAGE_SIZE
from onchip.cli import arguments

SHAPE_FLAGS = ("kv_seq", "batch", "heads", "kv_heads", "head_dim", "dtype", "causal", "window", "backward")
PASSES = ("forward", "backward", "decode")
# Lengths step by a prime, so that neighbours fill their last tiles differently.
DEFAULT_STEPS = {"length": range(256, 8193, 211), "batch": range(1, 33), "head-dim": range(32, 257, 16)}
DECODE_BATCHES = range(4, 261, 8)
AXIS_FLAGS = {"length": "seq", "batch": "batch", "head-dim": "head_dim"}
MOST_STEPS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument_group("a shape of your own").add_argument, arguments.positive
    add("--seq", type=arguments.list_of(positive), metavar="N[,N...]", help="tokens; several make a packed batch")
    add("--kv-seq", type=positive, metavar="N", help="keys (default: --seq)")
    add("--batch", type=positive, metavar="N", help="default: 1")
    add("--dtype", type=arguments.dtype, help="bf16, fp16 or fp32 (default: bf16 on a GPU, fp32 on the CPU)")
    arguments.add_attention_flags(add)
    add = parser.add_argument_group("a sweep", f"of these suites: {', '.join(PASSES)} (default: all)").add_argument
    axes = arguments.one_of(DEFAULT_STEPS)
    add("--sweep", nargs="?", const="length", type=axes, metavar="AXIS", help="length (default), batch or head-dim")
    add("--steps", type=_steps, metavar="FIRST:LAST:STEP", help="the sizes to walk")


def select(args: argparse.Namespace, device: str) -> dict[str, list[Case]]:
    own = {}
    if args.sweep:
        named = _sweeps(args, device)
    elif args.steps:
        raise ValueError("--steps gives the sizes of a sweep, which needs --sweep too")
    elif args.seq:
        own["custom"] = [_shape(args, device)]
        named = _named_suites(args.suites, device)
    elif given := [name for name in SHAPE_FLAGS if getattr(args, name) is not None]:
        raise ValueError(f"{arguments.flag(given[0])} describes a shape of your own, which needs --seq too")
    else:
        named = _named_suites(args.suites or ["cpu" if device == "cpu" else "forward"], device)
    suites = {suite: kept for suite, cases in named.items() if (kept := matching(cases, args.match))} | own
    if not suites:
        raise ValueError(f"--match {args.match.pattern}: no case of {', '.join(named)} has such a name")
    return suites


def _named_suites(names: list[str], device: str) -> dict[str, list[Case]]:
    available = CPU_SUITES if device == "cpu" else GPU_SUITES
    for suite in names:
        if suite not in available:
            needs = "a GPU" if suite in GPU_SUITES else "the CPU"
            raise ValueError(f"suite '{suite}' is for {needs}; on {device} there are: {', '.join(available)}")
    return {suite: available[suite] for suite in names}


def _shape(args: argparse.Namespace, device: str) -> Case:
    packed = tuple(args.seq) if len(args.seq) > 1 else ()
    if packed and (args.batch or args.kv_seq):
        raise ValueError("several lengths in --seq make a packed batch, which takes neither --batch nor --kv-seq")
    heads = args.heads or 16
    if args.kv_heads and heads % args.kv_heads:
        raise ValueError(f"--heads {heads} is not a multiple of --kv-heads {args.kv_heads}")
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


def _steps(text: str) -> range:
    parts = [arguments.positive(part) for part in text.split(":")]
    if len(parts) != 3 or not 2 <= len(steps := range(parts[0], parts[1] + 1, parts[2])) <= MOST_STEPS:
        raise argparse.ArgumentTypeError(f"expected FIRST:LAST:STEP that gives 2 to {MOST_STEPS} sizes, got {text!r}")
    return steps


def _sweeps(args: argparse.Namespace, device: str) -> dict[str, list[Case]]:
    """Each suite is named like "forward by length"."""
    axis = args.sweep
    if getattr(args, AXIS_FLAGS[axis]) is not None:
        flag = arguments.flag(AXIS_FLAGS[axis])
        raise ValueError(f"--sweep {axis} sets what {flag} would; give the sizes with --steps")
    if args.kv_seq or len(args.seq or ()) > 1:
        raise ValueError("--sweep walks sequences of one length, so it takes neither --kv-seq nor a list in --seq")
    if axis == "head-dim" and args.steps and args.steps[-1] > LARGEST_HEAD_DIM:
        raise ValueError(f"--steps reaches {args.steps[-1]}; the largest head dim is {LARGEST_HEAD_DIM}")
    suites = {}
    for name in [*args.suites, *["backward"] * bool(args.backward)] or PASSES:
        if name not in PASSES:
            raise ValueError(f"--sweep walks {', '.join(PASSES)}, not suite '{name}'")
        steps = args.steps or (DECODE_BATCHES if (name, axis) == ("decode", "batch") else DEFAULT_STEPS[axis])
        suites[f"{name} by {axis}"] = [_case_at(name, axis, size, args, device) for size in steps]
    return suites


def _case_at(name: str, axis: str, size: int, args: argparse.Namespace, device: str) -> Case:
    is_decode = name == "decode"
    defaults: dict[str, object] = {"seq": [4096], "batch": 32} if is_decode else {"seq": [2048], "batch": 4}
    if is_decode and not args.heads:
        defaults |= {"heads": 32, "kv_heads": 8}
    flags = vars(args) | {flag: value for flag, value in defaults.items() if getattr(args, flag) is None}
    flags[AXIS_FLAGS[axis]] = {"length": [size], "batch": size, "head-dim": (size, size)}[axis]
    case = _shape(argparse.Namespace(**flags | {"backward": name == "backward"}), device)
    if is_decode and case.window is not None:
        raise ValueError("the sweep of decode takes no --window; name the suites to sweep: forward, backward")
    return replace(case, q_len=1, causal=True, page_size=PAGE_SIZE) if is_decode else case
