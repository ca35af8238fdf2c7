"""A report as a bar chart, one panel a suite."""

from itertools import cycle, groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onchip.cli.bench.ratios import ESTIMATED_FA3, ratios
from onchip.cli.bench.results import (
    DETERMINISTIC,
    OURS,
    PEERS,
    QUANTIZER,
    QUANTIZING,
    RANK,
    Machine,
    Report,
    Result,
    entrants_of,
    title_of,
)

COLOURS = {
    OURS: "#0b63b8",
    DETERMINISTIC: "#8fbfe8",
    QUANTIZING: "#8fbfe8",
    ESTIMATED_FA3: "#f0a13a",
    "flash": "#9fb8a0",
    "efficient": "#d5d0c8",
    "flex": "#9fb8a0",
}
PEER_COLOUR = "#868e96"
OWN_COLOURS = ("#6a51a3", "#41ab9d")  # for our other calls, of which a suite has two at most
LEGEND = {DETERMINISTIC: "onchip, deterministic", ESTIMATED_FA3: "FlashAttention-3 (estimated from a recorded run)"}
GROUP_GAP = 0.7
BARS_WIDTH = 0.82
UPRIGHT_LABELS = 16  # with more cases, a label is wider than its bar and would run into the next


def save_plot(report: Report, path: Path) -> None:
    figure = Figure(figsize=(12, 0.3 + 3.5 * len(report.suites)), layout="constrained")
    panels = figure.subplots(len(report.suites), squeeze=False, gridspec_kw={"hspace": 0.08})[:, 0]
    for axes, (suite, results) in zip(panels, report.suites.items(), strict=True):
        _draw_suite(axes, suite, results, report.machine)
    caption = f"By sequence length, head dimension (d) and mask. {report.machine.name}; {report.machine.software}"
    figure.supxlabel(caption, fontsize=9, color="#555555")
    figure.savefig(path, dpi=130)


def _heights(suite: str, result: Result, machine: Machine) -> dict[str, float]:
    times = {name: time for name, time in result.seconds.items() if name != QUANTIZER and not name.startswith(RANK)}
    if lead := ratios(suite, result, machine).get(ESTIMATED_FA3):
        times[ESTIMATED_FA3] = times[OURS] * lead
    if result.case.is_shown_as_time:
        return {name: seconds * 1e6 for name, seconds in times.items()}
    return {name: machine.in_unit(result.case.flops / seconds) for name, seconds in times.items()}


def _draw_suite(axes: Axes, suite: str, results: list[Result], machine: Machine) -> None:
    places = _list_cases(axes, results) if results[0].case.page_size else _label_cases(axes, results)
    heights = [_heights(suite, result, machine) for result in results]
    order = dict.fromkeys([OURS, DETERMINISTIC, ESTIMATED_FA3, *entrants_of(results)])
    series = [name for name in order if any(name in case for case in heights)]
    own_colours = cycle(OWN_COLOURS)
    for index, name in enumerate(series):
        colour = COLOURS.get(name) or (PEER_COLOUR if name in PEERS else next(own_colours))
        width = BARS_WIDTH / len(series)
        shift = (index + 0.5) * width - BARS_WIDTH / 2
        bars = {place + shift: case[name] for place, case in zip(places, heights, strict=True) if name in case}
        label = LEGEND.get(name, title_of(name))
        drawn = axes.bar(list(bars), list(bars.values()), width, color=colour, label=label)
        if name == OURS:
            rotation = 90 if len(results) > UPRIGHT_LABELS else 0
            axes.bar_label(drawn, fmt="%.0f", fontsize=8, padding=3, color=COLOURS[OURS], rotation=rotation)

    axes.set_title(suite, loc="left", fontweight="bold")
    time_label = "host time of a call, µs" if results[0].case.measure == "host" else "µs"
    axes.set_ylabel(time_label if results[0].case.is_shown_as_time else machine.unit)
    axes.set_xlim(-GROUP_GAP, places[-1] + GROUP_GAP)
    axes.margins(y=0.13)
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(which="both", length=0)
    if series:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=len(series), frameon=False, fontsize=9)


def _list_cases(axes: Axes, results: list[Result]) -> list[float]:
    """For cases of too many kinds to group."""
    places = [float(index) for index in range(len(results))]
    axes.set_xticks(places, [result.case.label for result in results], fontsize=6, rotation=35, ha="right")
    return places


def _label_cases(axes: Axes, results: list[Result]) -> list[float]:
    """Puts cases of one kind side by side, with each length and then the kind below; returns their places."""
    places: list[float] = []
    kinds = {}
    for kind, members in groupby(results, key=lambda result: result.case.kind):
        first = places[-1] + 1 + GROUP_GAP if places else 0
        places += [first + index for index, _ in enumerate(members)]
        kinds[(first + places[-1]) / 2] = "\n".join(kind.replace("window ", "window\xa0").rsplit(" ", 1))
    axes.set_xticks(places, [_length_label(result) for result in results], fontsize=8)
    kind_axis = axes.secondary_xaxis(-0.08)
    kind_axis.set_xticks(list(kinds), list(kinds.values()), fontsize=9)
    kind_axis.tick_params(length=0)
    kind_axis.spines["bottom"].set_visible(False)
    return places


def _length_label(result: Result) -> str:
    case = result.case
    if case.packed:
        return case.size
    lengths = dict.fromkeys((case.q_len, case.kv_len))
    return ":".join(f"{length // 1024}k" if length % 1024 == 0 else str(length) for length in lengths)
