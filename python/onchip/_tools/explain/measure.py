"""Runs an explained call as `onchip bench` would."""

from dataclasses import dataclass

from onchip._tools.bench.cases import Case
from onchip._tools.bench.results import OURS
from onchip._tools.devices import supported_gpus
from onchip._tools.errors import CommandError, require
from onchip._tools.explain.call import Explanation, Shape
from onchip._tools.explain.gpus import present_gpu
from onchip._tools.text import amount, duration


@dataclass(frozen=True)
class Measurement:
    seconds: float
    flops_per_second: float
    bytes_per_second: float  # of the least bytes
    share_of_peak: float  # of the roof that bounds the call

    def __str__(self) -> str:
        rates = f"{amount(self.flops_per_second, 'FLOP/s')} and {amount(self.bytes_per_second, 'B/s')}"
        return f"{duration(self.seconds)}: {rates}, {self.share_of_peak:.0%} of peak"


def measure(call: Explanation) -> Measurement:
    seconds = _time(call)
    return Measurement(seconds, call.flops / seconds, call.least_hbm_bytes / seconds, call.floor_seconds / seconds)


def case_of(shape: Shape) -> Case:
    if shape.chunk:
        raise CommandError("--measure cannot run attention in chunks")
    if shape.page_size and (shape.window is not None or (shape.q_len > 1 and not shape.causal)):
        raise CommandError("--measure runs paged attention only with --causal and without a window")
    return Case(
        batch=shape.batch,
        q_len=shape.q_len,
        kv_len=shape.kv_len,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        v_head_dim=shape.v_head_dim,
        dtype="bfloat16" if shape.dtype == "fp8" else shape.dtype,
        causal=shape.causal,
        window=shape.window,
        measure="backward" if shape.backward else "forward",
        fp8=shape.dtype == "fp8",
        page_size=shape.page_size,
        cache_scales="static" if shape.fp8_cache else None,
    )


def _time(call: Explanation) -> float:
    case = case_of(call.shape)
    require("torch", extra="torch", purpose="--measure")
    import torch

    from onchip._tools.bench.measure import lineup
    from onchip._tools.bench.timing import race

    present = {device: present_gpu(torch.device(device).index) for device in supported_gpus()}
    device = next((device for device, gpu in present.items() if gpu and gpu.name == call.gpu.name), None)
    if device is None:
        names = ", ".join(map(torch.cuda.get_device_name, present)) or "none"
        raise CommandError(f"--measure needs the GPU that is explained, {call.gpu.name}; Hopper GPUs here: {names}")
    with torch.cuda.device(device):
        return race({OURS: lineup(case, device)[OURS]()})[OURS]
