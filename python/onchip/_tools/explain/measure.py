"""Runs an explained call as `onchip bench` would."""

from dataclasses import dataclass, fields, replace

from onchip._tools.bench.cases import Case, Scales
from onchip._tools.bench.results import OURS
from onchip._tools.devices import made_current, supported_gpus
from onchip._tools.explain.call import Explanation, Shape
from onchip._tools.explain.gpus import present_gpu
from onchip._tools.extras import require
from onchip._tools.text import amount, duration


@dataclass(frozen=True)
class Measurement:
    seconds: float
    flops_per_second: float
    bytes_per_second: float  # counting each input and result once
    share_of_peak: float  # of the FLOP/s or the bandwidth, whichever bounds the call

    def __str__(self) -> str:
        rates = f"{amount(self.flops_per_second, 'FLOP/s')} and {amount(self.bytes_per_second, 'B/s')}"
        return f"{duration(self.seconds)}: {rates}, {self.share_of_peak:.0%} of peak"


def measure(call: Explanation) -> Measurement:
    seconds = _time(call)
    return Measurement(seconds, call.flops / seconds, call.least_hbm_bytes / seconds, call.floor_seconds / seconds)


def case_of(shape: Shape) -> Case:
    if shape.chunk:
        raise ValueError("--measure cannot run attention in chunks")
    if shape.page_size and (shape.window is not None or (shape.q_len > 1 and not shape.causal)):
        raise ValueError("--measure runs paged attention only with --causal and without a window")
    if shape.top_k or shape.absorbed:
        _check_latent(shape)
    shared = {field.name: getattr(shape, field.name) for field in fields(Case) if hasattr(shape, field.name)}
    case = Case(**shared, measure="backward" if shape.backward else "forward", fp8=shape.dtype == "fp8")
    scales: Scales = "latent" if shape.absorbed else "static"
    return replace(case, dtype=shape.io_dtype, cache_scales=scales if shape.fp8_cache else None)


def _check_latent(shape: Shape) -> None:
    if not shape.absorbed or shape.kv_heads > 1 or shape.backward or shape.window is not None:
        raise ValueError("--measure runs --absorbed and --top-k only as forward MLA, with one KV head and no window")
    seen_by_all = shape.kv_len - (shape.q_len - 1) * shape.causal
    if shape.top_k > max(seen_by_all, 0):
        raise ValueError(f"--measure needs {shape.top_k} keys that every query sees, and there are {seen_by_all}")


def _time(call: Explanation) -> float:
    case = case_of(call.shape)
    require("torch", extra="torch", purpose="--measure")
    from onchip._tools.bench.measure import lineup
    from onchip._tools.bench.timing import race

    present = {gpu.name: device for device in reversed(supported_gpus()) if (gpu := present_gpu(device))}
    if call.gpu.name not in present:
        names = ", ".join(present) or "none"
        raise RuntimeError(f"--measure needs the GPU that is explained, {call.gpu.name}; the GPUs here: {names}")
    with made_current(device := present[call.gpu.name]):
        return race({OURS: lineup(case, device)[OURS]()})[OURS]
