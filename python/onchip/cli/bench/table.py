"""A report as text."""

from collections.abc import Callable
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table

from onchip.cli.bench.ratios import BEST, ESTIMATED_BEST, ESTIMATED_FA3, RECORDED, ratios, summarise
from onchip.cli.bench.results import DETERMINISTIC, OURS, Machine, Result, entrants_of, title_of
from onchip.cli.terminal import format_time

Column = tuple[str, Callable[[Result], str]]

DASH = "-"
RATIO_TITLES = {
    DETERMINISTIC: "det. /\nonchip",
    "cudnn": "vs\ncuDNN",
    BEST: "vs best\nin run",
    ESTIMATED_FA3: "est. vs\nFA3",
    ESTIMATED_BEST: "est. vs\nbest peer",
}


def print_machine(console: Console, machine: Machine) -> None:
    peak = f"{machine.in_unit(machine.peak_flops):.0f} {machine.unit} ({machine.peak_source})"
    console.print(f"{machine.name}; {machine.software}; peak {peak}", soft_wrap=True)


def print_suite(console: Console, suite: str, results: list[Result], machine: Machine) -> None:
    columns = _measured_columns(results, machine)
    rows = [ratios(suite, result, machine) for result in results]
    ratio_titles = _ratio_titles(rows, entrants_of(results))

    def ratio_cells(row: dict[str, float]) -> list[str]:
        return [f"{row[name]:.3f}" if name in row else DASH for name in ratio_titles]

    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(suite, no_wrap=True)
    for title in [*(title for title, _ in columns), *ratio_titles.values()]:
        table.add_column(title, justify="right", no_wrap=True)
    for result, row in zip(results, rows, strict=True):
        table.add_row(result.case.label, *(cell(result) for _, cell in columns), *ratio_cells(row))
    if ratio_titles and len(results) > 1:
        table.add_section()
        for name, row in summarise(rows).items():
            table.add_row(name, *[""] * len(columns), *ratio_cells(row), style="bold")

    # A narrow terminal should wrap lines rather than have digits cut.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print()
    console.print(table, crop=False)
    for note in _notes(results, estimated=ESTIMATED_FA3 in ratio_titles):
        console.print(note, soft_wrap=True)


def _measured_columns(results: list[Result], machine: Machine) -> list[Column]:
    def time(entrant: str, result: Result) -> str:
        return format_time(result.seconds[entrant]) if entrant in result.seconds else DASH

    def speed(entrant: str, result: Result) -> str:
        rate = result.flops_per_second(entrant)
        return DASH if rate is None else f"{machine.in_unit(rate):.{0 if machine.in_unit(rate) >= 100 else 1}f}"

    def share_of_peak(result: Result) -> str:
        rate = result.flops_per_second(OURS)
        return DASH if rate is None else f"{rate / machine.peak_flops:.0%}"

    def bandwidth(result: Result) -> str:
        return f"{result.case.bytes_moved / result.seconds[OURS] / 1e9:.0f}" if OURS in result.seconds else DASH

    entrants = entrants_of(results)
    if all(result.case.measure == "host" for result in results):
        return [(f"{title_of(name)}\nhost time", partial(time, name)) for name in entrants]
    columns: list[Column] = [("onchip\ntime", partial(time, OURS)), ("of\npeak", share_of_peak)]
    if any(result.case.is_sparse or result.case.q_len < result.case.kv_len for result in results):
        columns.append(("GB/s", bandwidth))
    for name in entrants:
        columns.append((f"{'det.' if name == DETERMINISTIC else title_of(name)}\n{machine.unit}", partial(speed, name)))
    return columns


def _ratio_titles(rows: list[dict[str, float]], entrants: list[str]) -> dict[str, str]:
    titles = {name: title for name, title in RATIO_TITLES.items() if any(name in row for row in rows)}
    peers = [name for name in entrants if name not in (OURS, DETERMINISTIC)]
    if BEST in titles and len(peers) == 1:
        titles.pop("cudnn", None)
        titles[BEST] = f"vs\n{title_of(peers[0])}"
    return titles


def _notes(results: list[Result], *, estimated: bool) -> list[str]:
    notes = [
        f"{DASH} {title_of(name)} cannot run a case: {reason}"
        for result in results
        for name, reason in result.skipped.items()
    ]
    notes += [
        f"MISMATCH at {result.case.label}: onchip and {title_of(name)} differ by {result.differences[name]:.1e}"
        for result in results
        for name in result.disagreeing
    ]
    if estimated:
        notes.append(f"est.: FA3 did not run. Estimated from figures recorded on this GPU model: {RECORDED['source']}.")
    return list(dict.fromkeys(notes))
