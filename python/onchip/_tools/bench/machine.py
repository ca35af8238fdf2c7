"""Describes the device that a benchmark runs on."""

import platform
import re
from functools import partial
from pathlib import Path

import torch

from onchip._tools.bench import timing
from onchip._tools.bench.results import Machine
from onchip._tools.explain.gpus import datasheet_of

READ_BYTES = 2 << 30


def describe(device: str) -> Machine:
    software = f"PyTorch {torch.__version__}"
    if device == "cpu":
        name = f"{_cpu_name()}, {torch.get_num_threads()} threads"
        return Machine(name, False, software, _matmul_flops(device, 2048, torch.float32), "measured float32 matmul")
    name = torch.cuda.get_device_name(device)
    if version := torch.backends.cudnn.version():
        software += f", cuDNN {version // 10000}.{version // 100 % 100}"
    if sheet := datasheet_of(name, torch.cuda.get_device_properties(device).multi_processor_count):
        return Machine(name, True, software, sheet.flops, "datasheet")
    return Machine(name, True, software, _matmul_flops(device, 8192, torch.bfloat16), "measured BF16 matmul")


def read_bandwidth(device: str, size: int = READ_BYTES) -> float:
    """Bytes a second of the fastest of several ways to read a buffer, since a slow one would flatter us."""
    floats = torch.randn(size // 4, device=device)
    halves = floats.chunk(2)
    readers: dict[str, timing.Call] = {"sum": floats.sum, "max": floats.max, "dot": partial(torch.dot, *halves)}
    for width in (1 << 10, 1 << 13, 1 << 16):
        readers[f"rows of {width}"] = partial(torch.sum, floats.view(-1, width), 1)
    rows = floats.view(-1, 1 << 12)
    readers["matrix by vector"] = partial(torch.mv, rows, rows[0])
    return size / min(timing.race_on(device)(readers, 3).values())


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return match[1] if match else platform.machine()


def _matmul_flops(device: str, side: int, dtype: torch.dtype) -> float:
    a, b, product = torch.randn(3, side, side, device=device, dtype=dtype)
    seconds = timing.race_on(device)({"matmul": lambda: torch.mm(a, b, out=product)}, timing.ROUNDS)
    return 2 * side**3 / seconds["matmul"]
