"""Output that every command shares."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from onchip._tools.explain.roofline import aligned


def plain_console(*, quiet: bool = False) -> Console:
    """Prints brackets and colons in shapes and paths as they are."""
    return Console(markup=False, highlight=False, emoji=False, quiet=quiet)


def progress_bar() -> Progress:
    """On standard error, and only in a terminal. It redraws when told to: a thread would disturb timed calls."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    return Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)


def print_fields(fields: dict[str, str]) -> None:
    print(aligned(fields))


def format_time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
