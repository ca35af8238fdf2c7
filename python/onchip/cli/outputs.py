"""The --json, --plot and --force options of the commands that measure."""

import argparse
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from onchip._tools.extras import require
from onchip._tools.files import OutputFile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STDOUT = Path("-")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", nargs="?", const=STDOUT, type=Path, metavar="FILE", help="write JSON to FILE, or in place of tables")
    add("--plot", type=Path, metavar="FILE", help=f"draw a chart ({', '.join(PLOT_SUFFIXES)})")
    add("--force", "-f", action="store_true", help="replace those files if they exist")


class Outputs:
    """Made before the work, so that no result is lost to a bad name."""

    def __init__(self, args: argparse.Namespace, *inputs: Path | None) -> None:
        self.prints_json = args.json == STDOUT
        # Rich's markup and emoji codes would eat the brackets and colons of shapes and paths.
        self.console = Console(markup=False, highlight=False, emoji=False, quiet=self.prints_json)
        self.json, self.plot = (
            None if path in (None, STDOUT) else OutputFile(path, force=args.force, inputs=inputs)
            for path in (args.json, args.plot)
        )
        if args.plot:
            require("matplotlib", extra="plot", purpose="--plot")
            if args.plot.suffix.lower() not in PLOT_SUFFIXES:
                raise ValueError(f"--plot {args.plot}: expected a name that ends in {', '.join(PLOT_SUFFIXES)}")
            if args.json and args.json.resolve() == args.plot.resolve():
                raise ValueError(f"--json and --plot both name {args.plot}; the chart would replace the figures")

    def write_json(self, text: str) -> None:
        if self.prints_json:
            sys.stdout.write(text)
        elif self.json:
            self.json.write(text.encode())

    def write_plot(self, figure: "Figure") -> None:
        assert self.plot
        image = io.BytesIO()
        figure.savefig(image, format=self.plot.path.suffix[1:].lower())
        self.plot.write(image.getvalue())
