"""The roofline, with what was explained on it."""

from matplotlib.figure import Figure

from onchip._tools.explain.call import Explanation
from onchip._tools.explain.measure import Measurement
from onchip._tools.explain.model import ModelExplanation
from onchip._tools.explain.roofline import describe_gpu

TERA = 1e12


def draw(found: Explanation | ModelExplanation, calls: dict[str, Explanation], times: dict[str, Measurement]) -> Figure:
    figure = Figure(figsize=(8, 5), dpi=130, layout="constrained")
    axes, rates = figure.subplots(), found.rates
    intensities = [rates.ridge]

    def mark(label: str, intensity: float, flops_per_second: float, marker: str, colour: str) -> None:
        intensities.append(intensity)
        axes.plot(intensity, flops_per_second / TERA, marker, color=colour, label=label, markersize=7, zorder=3)

    for index, (name, call) in enumerate(calls.items()):
        colour, unfused = f"C{index}", call.flops / call.unfused_hbm_bytes
        mark(f"{name}, floor", call.intensity, call.flops / call.floor_seconds, "o", colour)
        mark(f"{name}, unfused", unfused, min(call.rates.flops, unfused * rates.bandwidth), "s", colour)
        if call.plan:
            mark(f"{name}, predicted", call.intensity, call.flops / call.plan.predicted_seconds, "v", colour)
        if name in times:
            mark(f"{name}, measured", call.intensity, times[name].flops_per_second, "x", "black")
    if isinstance(found, ModelExplanation):
        for name, phase, colour in (("prefill", found.prefill, "C0"), ("decode", found.decode, "C1")):
            mark(f"{name}, whole model", phase.intensity, phase.flops / phase.floor_seconds, "D", colour)

    corners = [min(intensities) / 4, rates.ridge, max(intensities) * 4]
    axes.loglog(corners, [min(rates.flops, corner * rates.bandwidth) / TERA for corner in corners], color="#555555")
    axes.axvline(rates.ridge, color="#bbbbbb", linestyle=":")
    axes.set(xlabel="FLOP a byte of HBM traffic", ylabel="TFLOP/s", xlim=(corners[0], corners[-1]))
    subject = str(found.shape) if isinstance(found, Explanation) else found.model.name
    axes.set_title(f"{subject}\n{describe_gpu(found.gpu, rates)}", loc="left", fontsize=10)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize=9)
    return figure
