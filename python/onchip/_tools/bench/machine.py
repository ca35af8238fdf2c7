"""Describes the device that a benchmark runs on."""

import platform
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from onchip._info import HOPPER, info
from onchip._tools.bench import timing
from onchip._tools.bench.cases import Case
from onchip._tools.bench.results import Machine
from onchip._tools.devices import made_current
from onchip._tools.explain.gpus import present_gpu

READ_BYTES = 2 << 30


def describe(device: str, cases: Iterable[Case]) -> Machine:
    """Measures the read bandwidth only if a case is bound by it."""
    is_gpu, software = device != "cpu", f"PyTorch {torch.__version__}"
    name = torch.cuda.get_device_name(device) if is_gpu else f"{_cpu_name()}, {torch.get_num_threads()} threads"
    if is_gpu and (version := torch.backends.cudnn.version()):
        software += f", cuDNN {version // 10000}.{version // 100 % 100}"
    if is_gpu and (arch := info().gpus[torch.device(device).index or 0].arch) != HOPPER:
        software += f", kernels for {arch}"
    with made_current(device):
        if gpu := present_gpu(device):
            peak = gpu.flops, "datasheet"
        elif is_gpu:
            peak = _matmul_flops(device, 8192, torch.bfloat16), "measured BF16 matmul"
        else:
            peak = _matmul_flops(device, 2048, torch.float32), "measured float32 matmul"
        read = read_bandwidth(device) if any(case.is_bound_by_memory for case in cases) else None
    return Machine(name, is_gpu, software, *peak, read)


def read_bandwidth(device: str, size: int = READ_BYTES) -> float:
    """Bytes a second. The fastest of several reductions counts, since a slow one would inflate onchip's share."""
    floats = torch.randn(size // 4, device=device)
    halves = floats.chunk(2)
    readers: dict[str, timing.Call] = {"sum": floats.sum, "max": floats.max, "dot": partial(torch.dot, *halves)}
    for width in (1 << 10, 1 << 13, 1 << 16):
        readers[f"rows of {width}"] = partial(torch.sum, floats.view(-1, width), 1)
    rows = floats.view(-1, 1 << 12)
    readers["matrix by vector"] = partial(torch.mv, rows, rows[0])
    return size / min(timing.race_on(device)(readers, 3).values())


def _cpu_name() -> str:
    match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def _matmul_flops(device: str, side: int, dtype: torch.dtype) -> float:
    a, b, product = torch.randn(3, side, side, device=device, dtype=dtype)
    seconds = timing.race_on(device)({"matmul": lambda: torch.mm(a, b, out=product)}, timing.ROUNDS)
    return 2 * side**3 / seconds["matmul"]
