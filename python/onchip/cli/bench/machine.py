"""Describes the device that a benchmark runs on."""

import platform
import re
from pathlib import Path

import torch

from onchip.cli.bench import timing
from onchip.cli.bench.results import Machine

# Dense BF16 and FP16 TFLOP/s. The first name that a GPU's name contains counts.
DATASHEET_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}


def describe(device: str) -> Machine:
    software = f"PyTorch {torch.__version__}"
    if device == "cpu":
        name = f"{_cpu_name()}, {torch.get_num_threads()} threads"
        return Machine(name, False, software, _matmul_flops(device, 2048, torch.float32), "measured float32 matmul")
    name = torch.cuda.get_device_name(device)
    if version := torch.backends.cudnn.version():
        software += f", cuDNN {version // 10000}.{version // 100 % 100}"
    for model, tflops in DATASHEET_TFLOPS.items():
        if model in name:
            return Machine(name, True, software, tflops * 1e12, "datasheet")
    return Machine(name, True, software, _matmul_flops(device, 8192, torch.bfloat16), "measured BF16 matmul")


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return match[1] if match else platform.machine()


def _matmul_flops(device: str, side: int, dtype: torch.dtype) -> float:
    a, b, product = torch.randn(3, side, side, device=device, dtype=dtype)
    race = timing.race_on_cpu if device == "cpu" else timing.race
    return 2 * side**3 / race({"matmul": lambda: torch.mm(a, b, out=product)})["matmul"]
