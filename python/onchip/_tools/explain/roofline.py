"""The roofline model: whether a GPU's FLOP/s or its bandwidth bounds some work."""

from dataclasses import dataclass
from typing import Literal

from onchip._tools.explain.gpus import Gpu, Rates
from onchip._tools.text import amount, figure


@dataclass(frozen=True)
class Roofline:
    flops: float
    least_hbm_bytes: float  # each input and result once
    hbm_bytes: float  # including what the plan reads more than once
    intensity: float  # flops / least_hbm_bytes
    ridge: float  # the intensity at which both limits meet
    bound: Literal["memory", "compute"]
    floor_seconds: float


def roofline(flops: float, least_bytes: float, hbm_bytes: float, rates: Rates) -> Roofline:
    intensity = flops / least_bytes
    bound: Literal["memory", "compute"] = "memory" if intensity < rates.ridge else "compute"
    floor_seconds = max(flops / rates.flops, least_bytes / rates.bandwidth)
    return Roofline(flops, least_bytes, hbm_bytes, intensity, rates.ridge, bound, floor_seconds)


def describe_gpu(gpu: Gpu, rates: Rates) -> str:
    roofs = f"{amount(rates.flops, 'FLOP/s')} and {amount(rates.bandwidth, 'B/s')} ({rates.source})"
    return f"{gpu.name}, {gpu.memory_gb:.3g} GB: {roofs}, a ridge of {figure(rates.ridge)} FLOP a byte"


def describe_bound(work: Roofline) -> str:
    side = "under" if work.bound == "memory" else "over"
    return f"{figure(work.intensity)} FLOP a byte, {side} the ridge: bound by {work.bound}"
