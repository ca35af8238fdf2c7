"""The flags of a sweep: cases that vary one size in fine steps."""

import argparse
from dataclasses import replace

from onchip._layout import LARGEST_HEAD_DIM
from onchip._tools.bench.cases import Case
from onchip._tools.errors import CommandError
from onchip._tools.explain.model import PAGE_SIZE
from onchip.cli import arguments
from onchip.cli.bench import custom

PASSES = ("forward", "backward", "decode")
# Lengths step by a prime, so that neighbours fill their last tiles differently.
DEFAULT_STEPS = {"length": range(256, 8193, 211), "batch": range(1, 33), "head-dim": range(32, 257, 16)}
DECODE_BATCHES = range(4, 261, 8)
AXIS_FLAGS = {"length": "seq", "batch": "batch", "head-dim": "head_dim"}
MOST_STEPS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a sweep", f"of these suites: {', '.join(PASSES)} (default: all)").add_argument
    axes = arguments.one_of(DEFAULT_STEPS)
    add("--sweep", nargs="?", const="length", type=axes, metavar="AXIS", help="length (default), batch or head-dim")
    add("--steps", type=_steps, metavar="FIRST:LAST:STEP", help="the sizes to walk")


def suites_from(args: argparse.Namespace, device: str) -> dict[str, list[Case]]:
    """Each suite is named like "forward by length"."""
    axis = args.sweep
    if getattr(args, AXIS_FLAGS[axis]) is not None:
        flag = AXIS_FLAGS[axis].replace("_", "-")
        raise CommandError(f"--sweep {axis} sets what --{flag} would; give the sizes with --steps")
    if args.kv_seq or len(args.seq or ()) > 1:
        raise CommandError("--sweep walks sequences of one length, so it takes neither --kv-seq nor a list in --seq")
    if axis == "head-dim" and args.steps and args.steps[-1] > LARGEST_HEAD_DIM:
        raise CommandError(f"--steps reaches {args.steps[-1]}; the largest head dim is {LARGEST_HEAD_DIM}")
    suites = {}
    for name in [*args.suites, *["backward"] * bool(args.backward)] or PASSES:
        if name not in PASSES:
            raise CommandError(f"--sweep walks {', '.join(PASSES)}, not suite '{name}'")
        steps = args.steps or (DECODE_BATCHES if (name, axis) == ("decode", "batch") else DEFAULT_STEPS[axis])
        suites[f"{name} by {axis}"] = [_case_at(name, axis, size, args, device) for size in steps]
    return suites


def _steps(text: str) -> range:
    parts = [arguments.positive(part) for part in text.split(":")]
    if len(parts) != 3 or not 2 <= len(steps := range(parts[0], parts[1] + 1, parts[2])) <= MOST_STEPS:
        raise argparse.ArgumentTypeError(f"expected FIRST:LAST:STEP that gives 2 to {MOST_STEPS} sizes, got {text!r}")
    return steps


def _case_at(name: str, axis: str, size: int, args: argparse.Namespace, device: str) -> Case:
    is_decode = name == "decode"
    defaults: dict[str, object] = {"seq": [4096], "batch": 32} if is_decode else {"seq": [2048], "batch": 4}
    if is_decode and not args.heads:
        defaults |= {"heads": 32, "kv_heads": 8}
    flags = vars(args) | {flag: value for flag, value in defaults.items() if getattr(args, flag) is None}
    flags[AXIS_FLAGS[axis]] = {"length": [size], "batch": size, "head-dim": (size, size)}[axis]
    case = custom.shape_from(argparse.Namespace(**flags | {"backward": name == "backward"}), device)
    if is_decode and case.window is not None:
        raise CommandError("the sweep of decode takes no --window; name the suites to sweep: forward, backward")
    return replace(case, q_len=1, causal=True, page_size=PAGE_SIZE) if is_decode else case
