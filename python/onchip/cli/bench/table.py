"""A report as text."""

from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Table

from onchip._tools.bench import ratios
from onchip._tools.bench import results as names
from onchip._tools.bench.cases import Case
from onchip._tools.bench.cliffs import CLIFF, describe, find_cliffs
from onchip._tools.bench.results import OURS, PEERS, QUANTIZER, Machine, Result, entrants_of, title_of
from onchip._tools.bench.suites import axis_of, is_survey
from onchip._tools.text import duration

DASH = "-"
WORST_PLACES = 10
RATIO_TITLES = {
    names.DETERMINISTIC: "det. /\nonchip",
    names.UNQUANTIZED: "vs\n16-bit",
    names.QUANTIZING: "with quant.\nvs 16-bit",
    names.INT8: "INT8\nvs FP8",
    names.INT8_QUANTIZING: "INT8 with quant.\nvs 16-bit",
    ratios.E4M3_LEADS["fa3"]: "E4M3\nvs FA3",
    ratios.E4M3_LEADS[ratios.ESTIMATED["fa3"]]: "E4M3 est.\nvs FA3",
    names.UNSHARED: "vs\nunshared",
    names.CONTIGUOUS: "vs\ncontiguous",
    names.CHAIN: "vs\nchain",
    names.PLAIN_PAGES: "vs plain\npages",
    names.APART: "vs\napart",
    names.BUILT_IN: "vs\nbuilt-in",
    names.SINGLE: "time /\nsingle",
    ratios.RANK_SPREAD: "slowest /\nfastest",
    "flex": "vs\nflex",
    "cudnn": "vs\ncuDNN",
    "fa3": "vs\nFA3",
    "fa4": "vs\nFA4",
    ratios.BEST: "vs best\nin run",
    **{name: f"est. vs\n{title_of(peer)}" for peer, name in ratios.ESTIMATED.items()},
    ratios.ESTIMATED_BEST: "est. vs\nbest peer",
}


def print_machine(console: Console, machine: Machine) -> None:
    peak = f"{machine.in_unit(machine.peak_flops):.0f} {machine.unit} ({machine.peak_source})"
    read = f"; reads {machine.read_bandwidth / 1e9:.0f} GB/s (measured)" if machine.read_bandwidth else ""
    console.print(f"{machine.name}; {machine.software}; peak {peak}{read}", soft_wrap=True)


def print_suite(console: Console, suite: str, results: list[Result], machine: Machine) -> None:
    columns = _measured_columns(suite, results, machine)
    rows = [ratios.ratios(suite, result, machine) for result in results]
    ratio_titles = _ratio_titles(rows, entrants_of(results))

    def ratio_cells(row: dict[str, float]) -> list[str]:
        return [f"{row[name]:.3f}" if name in row else DASH for name in ratio_titles]

    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(suite, no_wrap=True)
    for title in [*columns, *ratio_titles.values()]:
        table.add_column(title, justify="right", no_wrap=True)
    for result, row, *cells in zip(results, rows, *columns.values(), strict=True):
        table.add_row(result.case.label, *cells, *ratio_cells(row))
    if ratio_titles and len(results) > 1:
        table.add_section()
        for name, row in ratios.summarise(rows).items():
            table.add_row(name, *[""] * len(columns), *ratio_cells(row), style="bold")

    # A narrow terminal should wrap lines rather than have digits cut.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print()
    console.print(table, crop=False)
    notes = _notes(results)
    if estimates := ratios.describe_estimates(suite, results, machine):
        notes.append(estimates)
    if is_survey(suite):
        notes += _worst_places(results, rows)
    if axis_of(suite):
        cliffs = [f"  {-cliff.fall:+.0%} at {cliff.result.case.label}: {cliff.cause}" for cliff in find_cliffs(results)]
        notes += [f"Cliffs, where speed falls {CLIFF:.0%} or more in a step:{'' if cliffs else ' none'}", *cliffs]
    for note in notes:
        console.print(note, soft_wrap=True)


def _worst_places(results: list[Result], rows: list[dict[str, float]]) -> list[str]:
    raced = [(row[ratios.BEST], result) for result, row in zip(results, rows, strict=True) if ratios.BEST in row]
    if not raced:
        return []
    worst = sorted(raced, key=lambda place: place[0])[:WORST_PLACES]
    return [
        f"Slower than a peer in {sum(ratio < 1 for ratio, _ in raced)} of {len(raced)} cases. The worst places:",
        *(
            f"  {ratio:.3f}  {result.case.label}" + (f": {describe(result.plan)}" if result.plan else "")
            for ratio, result in worst
        ),
    ]


def _measured_columns(suite: str, results: list[Result], machine: Machine) -> dict[str, list[str]]:
    """The cells under each title: a column for each entrant, and one for each further figure that any case has."""
    cases, read = [result.case for result in results], machine.read_bandwidth

    def of(entrant: str, applies: Callable[[Case], bool] = lambda _: True) -> list[float | None]:
        return [result.seconds.get(entrant) if applies(result.case) else None for result in results]

    def column(times: list[float | None], show: Callable[[Case, float], str]) -> list[str]:
        return [show(case, time) if time else DASH for case, time in zip(cases, times, strict=True)]

    def speed(case: Case, time: float) -> str:
        rate = machine.in_unit(case.flops / time)
        return f"{rate:.{0 if rate >= 100 else 1}f}"

    def bandwidth(case: Case, time: float) -> str:
        return f"{case.bytes_moved / time / 1e9:.0f}"

    def microseconds(_: Case, time: float) -> str:
        return f"{time * 1e6:.{1 if time < 1e-3 else 0}f}"

    entrants = {title_of(name): of(name) for name in entrants_of(results) if name != QUANTIZER}
    recorded = [ratios.recorded_seconds(suite, result, machine) for result in results]
    for peer in ("fa3", "fa4"):
        if any(peer in times for times in recorded):
            entrants[f"{title_of(peer)} rec."] = [times.get(peer) for times in recorded]
    if cases[0].is_shown_as_time:
        unit = "host us" if cases[0].measure == "host" else "us"
        computing = of(OURS, lambda case: case.measure != "host" and not case.is_bound_by_memory)
        reading = of(OURS, lambda case: case.is_bound_by_memory)
        raced = {f"{title}\n{unit}": column(times, microseconds) for title, times in entrants.items()}
        columns = raced | {
            f"onchip\n{machine.unit}": column(computing, speed),
            "MiB": column(reading, lambda case, _: f"{case.bytes_moved / 2**20:.0f}"),
            "GB/s": column(reading, bandwidth),
            "of\nread": column(reading, lambda case, time: f"{case.bytes_moved / time / read:.1%}" if read else DASH),
        }
    else:
        has_peak = of(OURS, lambda case: not case.precision)
        shows_bandwidth = any(case.is_sparse or case.q_len < case.kv_len for case in cases)
        raced = {f"{title}\n{machine.unit}": column(times, speed) for title, times in entrants.items()}
        columns = {
            "onchip\ntime": column(of(OURS), lambda _, time: duration(time)),
            "quantiser\ntime": column(of(QUANTIZER), lambda _, time: duration(time)),
            "of\npeak": column(has_peak, lambda case, time: f"{case.flops / time / machine.peak_flops:.0%}"),
            "GB/s": column(of(OURS, lambda _: shows_bandwidth), bandwidth),
        } | raced
    return {title: cells for title, cells in columns.items() if title in raced or set(cells) != {DASH}}


def _ratio_titles(rows: list[dict[str, float]], entrants: list[str]) -> dict[str, str]:
    titles = {name: title for name, title in RATIO_TITLES.items() if any(name in row for row in rows)}
    peers = [name for name in entrants if name in PEERS]
    if ratios.BEST in titles and len(peers) == 1:
        titles.pop(peers[0], None)
        titles[ratios.BEST] = f"vs\n{title_of(peers[0])}"
    return titles


def _notes(results: list[Result]) -> list[str]:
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
    return list(dict.fromkeys(notes))
