"""The --json and --plot options of the commands that measure."""

import argparse
import sys
from pathlib import Path

from onchip._tools.errors import CommandError, require

STDOUT = Path("-")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    json_help = "write JSON to FILE, or in place of the tables"
    parser.add_argument("--json", nargs="?", const=STDOUT, type=Path, metavar="FILE", help=json_help)
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"draw a chart ({', '.join(PLOT_SUFFIXES)})")


def check(args: argparse.Namespace) -> None:
    """Finds before the run what would lose its results."""
    for path in (args.json, args.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise CommandError(f"cannot write {path}: expected a file in a folder that exists")
    if args.plot:
        require("matplotlib", extra="plot", purpose="--plot")
        if args.plot.suffix.lower() not in PLOT_SUFFIXES:
            raise CommandError(f"--plot {args.plot}: expected a name that ends in {', '.join(PLOT_SUFFIXES)}")
        if args.json and args.json.resolve() == args.plot.resolve():
            raise CommandError(f"--json and --plot both name {args.plot}; the chart would replace the figures")


def write_json(text: str, path: Path | None) -> None:
    if path == STDOUT:
        sys.stdout.write(text)
    elif path:
        path.write_text(text)
