"""A report as a chart, one panel a suite: curves for sweeps and surveys, bars for the rest."""

from itertools import cycle, groupby

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onchip._tools.bench import results as names
from onchip._tools.bench.cases import Case
from onchip._tools.bench.cliffs import find_cliffs, speed_of
from onchip._tools.bench.ratios import BEST, ESTIMATED, ratios
from onchip._tools.bench.results import OURS, PEERS, Machine, Report, Result, entrants_of, title_of
from onchip._tools.bench.suites import SURVEYS, SWEEP_AXES, axis_of

COLOURS = {
    OURS: "#0b63b8",
    names.DETERMINISTIC: "#8fbfe8",
    names.QUANTIZING: "#8fbfe8",
    names.INT8: "#1b7837",
    names.INT8_QUANTIZING: "#a6dba0",
    "fa3": "#e08214",
    ESTIMATED["fa3"]: "#f0a13a",
    "fa4": "#a8477a",
    ESTIMATED["fa4"]: "#cc79a7",
    ESTIMATED["cudnn"]: "#adb5bd",
    "flash": "#9fb8a0",
    "efficient": "#d5d0c8",
    "flex": "#9fb8a0",
}
PEER_COLOUR = "#868e96"
OWN_COLOURS = ("#6a51a3", "#41ab9d")  # for onchip's other calls; a suite has at most two
LEGEND = {
    names.DETERMINISTIC: "onchip, deterministic",
    "fa3": "FlashAttention-3",
    "fa4": "FlashAttention-4",
    ESTIMATED["fa3"]: "FlashAttention-3 (estimated)",
    ESTIMATED["fa4"]: "FlashAttention-4 (estimated)",
    ESTIMATED["cudnn"]: "cuDNN (estimated)",
}
CLIFF_COLOUR = "#c92a2a"
LISTED_CLIFFS = 8
GROUP_GAP = 0.7
BARS_WIDTH = 0.82
UPRIGHT_LABELS = 16  # with more cases, a label is wider than its bar and would run into the next


def draw(report: Report) -> Figure:
    figure = Figure(figsize=(12, 0.3 + 3.5 * len(report.suites)), dpi=130, layout="constrained")
    panels = figure.subplots(len(report.suites), squeeze=False, gridspec_kw={"hspace": 0.08})[:, 0]
    for axes, (suite, results) in zip(panels, report.suites.items(), strict=True):
        if axis := axis_of(suite):
            _draw_sweep(axes, axis, results, report.machine)
        elif suite in SURVEYS:
            _draw_ratios(axes, suite, results, report.machine)
        else:
            _draw_bars(axes, suite, results, report.machine)
        axes.set_title(suite, loc="left", fontweight="bold")
        axes.grid(axis="y", color="#e6e6e6")
        axes.set_axisbelow(True)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(which="both", length=0)
    caption = f"{report.machine.name}; {report.machine.software}; d is the head dimension"
    figure.supxlabel(caption, fontsize=9, color="#555555")
    return figure


def _draw_sweep(axes: Axes, axis: str, results: list[Result], machine: Machine) -> None:
    first = results[0].case

    def point(result: Result, entrant: str = OURS) -> tuple[int, float]:
        size, speed = getattr(result.case, SWEEP_AXES[axis]), speed_of(result, entrant)
        return size, speed / 1e9 if first.is_bound_by_memory else machine.in_unit(speed)

    for name in entrants_of(results):
        if points := [point(result, name) for result in results if name in result.seconds]:
            axes.plot(*zip(*points, strict=True), ".-", color=COLOURS.get(name, PEER_COLOUR), label=title_of(name))
    cliffs = find_cliffs(results)
    steepest = sorted(cliffs, key=lambda cliff: cliff.fall, reverse=True)[:LISTED_CLIFFS]
    for cliff in cliffs:
        size, speed = point(cliff.result)
        label = f"{-cliff.fall:+.0%} at {size}: {cliff.cause}" if cliff in steepest else None
        axes.plot(size, speed, "v", color=CLIFF_COLOUR, label=label)
        axes.annotate(
            str(size), (size, speed), (0, -13), textcoords="offset points", ha="center", fontsize=7, color=CLIFF_COLOUR
        )
    axes.set_xlabel(f"{axis}, from {first.label}")
    axes.set_ylabel("GB/s" if first.is_bound_by_memory else machine.unit)
    axes.set_ylim(bottom=0)
    if axes.lines:
        axes.legend(loc="lower right", frameon=False, fontsize=8)


def _draw_ratios(axes: Axes, suite: str, results: list[Result], machine: Machine) -> None:
    dims = list(dict.fromkeys(result.case.head_dim for result in results))
    for kind, members in groupby(results, key=lambda result: result.case.kind):
        rows = {result.case: ratios(suite, result, machine) for result in members}
        if points := [(case.kv_len, row[BEST]) for case, row in rows.items() if BEST in row]:
            case = next(iter(rows))
            style = f"C{dims.index(case.head_dim)}.{'--' if case.causal else '-'}"
            axes.semilogx(*zip(*points, strict=True), style, label=kind)
    if axes.lines:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
    axes.axhline(1, color=PEER_COLOUR)
    lengths = sorted({result.case.kv_len for result in results})
    axes.minorticks_off()
    axes.set_xticks(lengths, map(str, lengths))
    axes.set_ylabel("speed over the best peer's")


def _heights(suite: str, result: Result, machine: Machine) -> dict[str, float]:
    times = {name: time for name, time in result.seconds.items() if not name.startswith((names.QUANTIZER, names.RANK))}
    leads = ratios(suite, result, machine)
    times |= {name: times[OURS] * leads[name] for name in ESTIMATED.values() if name in leads}
    if result.case.is_shown_as_time:
        return {name: seconds * 1e6 for name, seconds in times.items()}
    return {name: machine.in_unit(result.case.flops / seconds) for name, seconds in times.items()}


def _draw_bars(axes: Axes, suite: str, results: list[Result], machine: Machine) -> None:
    first = results[0].case
    if first.page_size or first.model or first.pattern or first.function:
        # There are too many kinds to group, so each case is labelled in full.
        places = [float(index) for index in range(len(results))]
        axes.set_xticks(places, [result.case.label for result in results], fontsize=6, rotation=35, ha="right")
    else:
        places = _label_cases(axes, results)
    heights = [_heights(suite, result, machine) for result in results]
    order = dict.fromkeys([OURS, names.DETERMINISTIC, *ESTIMATED.values(), *entrants_of(results)])
    series = [name for name in order if any(name in case for case in heights)]
    own_colours = cycle(OWN_COLOURS)
    # A case's bars stand together, whichever entrants it lacks.
    present = [[name for name in series if name in case] for case in heights]
    for name in series:
        colour = COLOURS.get(name) or (PEER_COLOUR if name in PEERS else next(own_colours))
        width = BARS_WIDTH / max(map(len, present))
        bars = {
            place + (group.index(name) - (len(group) - 1) / 2) * width: case[name]
            for place, case, group in zip(places, heights, present, strict=True)
            if name in case
        }
        label = LEGEND.get(name, title_of(name))
        drawn = axes.bar(list(bars), list(bars.values()), width, color=colour, label=label)
        if name == OURS:
            rotation = 90 if len(results) > UPRIGHT_LABELS else 0
            axes.bar_label(drawn, fmt="%.0f", fontsize=8, padding=3, color=COLOURS[OURS], rotation=rotation)

    time_label = "host time of a call, µs" if first.measure == "host" else "µs"
    axes.set_ylabel(time_label if first.is_shown_as_time else machine.unit)
    axes.set_xlim(-GROUP_GAP, places[-1] + GROUP_GAP)
    axes.margins(y=0.18)
    if series:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=len(series), frameon=False, fontsize=9)


def _label_cases(axes: Axes, results: list[Result]) -> list[float]:
    """Puts cases of one kind side by side, with each length and then the kind below; returns their places."""
    places: list[float] = []
    kinds = {}
    for kind, members in groupby(results, key=lambda result: result.case.kind):
        first = places[-1] + 1 + GROUP_GAP if places else 0
        places += [first + index for index, _ in enumerate(members)]
        kinds[(first + places[-1]) / 2] = "\n".join(kind.replace("window ", "window\xa0").rsplit(" ", 1))
    axes.set_xticks(places, [_length_label(result.case) for result in results], fontsize=8)
    kind_axis = axes.secondary_xaxis(-0.08)
    kind_axis.set_xticks(list(kinds), list(kinds.values()), fontsize=9)
    kind_axis.tick_params(length=0)
    kind_axis.spines["bottom"].set_visible(False)
    return places


def _length_label(case: Case) -> str:
    if case.packed:
        return case.size
    lengths = dict.fromkeys((case.q_len, case.kv_len))
    return ":".join(f"{length // 1024}k" if length % 1024 == 0 else str(length) for length in lengths)
