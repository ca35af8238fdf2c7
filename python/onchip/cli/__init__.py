"""The `onchip` command."""

import argparse
import sys
from collections.abc import Sequence

from onchip import __version__
from onchip.cli import bench, explain, info, precompile, probe, run

COMMANDS = {"info": info, "run": run, "bench": bench, "explain": explain, "probe": probe, "precompile": precompile}
# The commands, the library and PyTorch raise these for bad arguments, a missing driver or too little memory.
EXPECTED_ERRORS = (ValueError, TypeError, RuntimeError, OSError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="onchip", description="Exact attention on NVIDIA GPUs and on CPUs.")
    parser.add_argument("--version", action="version", version=f"onchip {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        COMMANDS[args.command].execute(args)
    except KeyboardInterrupt:
        return 130
    except EXPECTED_ERRORS as error:
        print(f"onchip {args.command}: error: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    return 0
