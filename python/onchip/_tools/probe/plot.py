"""A probe's findings as a chart."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onchip._tools.explain.gpus import datasheet_of
from onchip._tools.probe.findings import Findings, Strided

MEASURED, SHARED, STATED = "#0b63b8", "#41ab9d", "#868e96"


def draw(found: Findings) -> Figure:
    figure = Figure(figsize=(12, 7), dpi=110, layout="constrained")
    panels = figure.subplot_mosaic("bbblll;hhsstt")
    for name, points, colour in (
        ("shared memory", found.shared_memory, SHARED),
        ("L2 and HBM", found.global_memory, MEASURED),
    ):
        sizes = [point.bytes / 2**20 for point in points]
        panels["b"].semilogx(sizes, [point.bytes_per_second / 1e12 for point in points], ".-", color=colour, label=name)
        panels["l"].semilogx(sizes, [point.latency_seconds * 1e9 for point in points], ".-", color=colour)
    for key, title in (("b", "Bandwidth, TB/s"), ("l", "Latency, ns")):
        panels[key].axvline(found.l2_bytes / 2**20, color=STATED, linestyle=":", label="size of L2")
        panels[key].set_ylim(bottom=0)
        panels[key].minorticks_off()
        panels[key].xaxis.set_major_formatter("{x:g}")
        _name(panels[key], title, "working set, MiB")
    _draw_strides(panels["h"], found.hbm_strides, MEASURED, "Strided reads of HBM, TB/s", "16 bytes of every")
    _draw_strides(panels["s"], found.bank_strides, SHARED, "Bank conflicts, TB/s", "4 bytes of every")

    rates = {dtype.upper(): products.flops / 1e12 for dtype, products in found.products.items()}
    bars = panels["t"].bar(list(rates), list(rates.values()), color=MEASURED)
    panels["t"].bar_label(bars, fmt="%.0f", label_type="center", color="white")
    _name(panels["t"], "Tensor cores, TFLOP/s", "")
    if sheet := datasheet_of(found.gpu, found.multiprocessors):
        panels["b"].axhline(sheet.bandwidth / 1e12, color=STATED, linestyle="--", label="datasheet")
        for place, flops in enumerate((sheet.flops, sheet.fp8_flops or 0)):
            panels["t"].hlines(flops / 1e12, place - 0.4, place + 0.4, color=STATED, linestyle="--")
    panels["b"].legend(frameon=False)
    figure.supxlabel(found.gpu, fontsize=9, color="#555555")
    return figure


def _draw_strides(axes: Axes, points: list[Strided], colour: str, title: str, across: str) -> None:
    rates = [point.bytes_per_second / 1e12 for point in points]
    axes.bar_label(axes.bar([str(point.stride_bytes) for point in points], rates, color=colour), fmt="%.2f")
    _name(axes, title, across)


def _name(axes: Axes, title: str, across: str) -> None:
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_xlabel(across)
    axes.spines[["top", "right"]].set_visible(False)
