"""The figures of a GPU: from its datasheet, from the driver where it is present, or from `onchip probe`."""

import math
import os
import re
from dataclasses import dataclass, replace

from onchip import _core
from onchip._info import info
from onchip._tools.files import FilePath, read_object


@dataclass(frozen=True)
class Gpu:
    """Rates are per second, without structured sparsity."""

    name: str
    flops: float
    fp8_flops: float | None
    bandwidth: float
    memory_gb: float  # as datasheets count: 2^30 bytes each
    l2_bytes: int
    multiprocessors: int
    is_hopper: bool

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gb * 2**30)


@dataclass(frozen=True)
class Rates:
    """The two limits of a roofline."""

    flops: float
    bandwidth: float
    source: str

    @property
    def ridge(self) -> float:
        return self.flops / self.bandwidth


DATASHEETS = {
    "a100": Gpu("A100-SXM4-80GB", 312e12, None, 2.039e12, 80, 40 << 20, 108, is_hopper=False),
    "h100": Gpu("H100", 989e12, 1979e12, 3.35e12, 80, 50 << 20, 132, is_hopper=True),
    "h100-pcie": Gpu("H100 PCIe", 756e12, 1513e12, 2.0e12, 80, 50 << 20, 114, is_hopper=True),
    "h100-nvl": Gpu("H100 NVL", 835e12, 1671e12, 3.9e12, 94, 60 << 20, 132, is_hopper=True),
    "h200": Gpu("H200", 989e12, 1979e12, 4.8e12, 141, 60 << 20, 132, is_hopper=True),
    "h200-nvl": Gpu("H200 NVL", 835e12, 1671e12, 4.8e12, 141, 60 << 20, 132, is_hopper=True),
    "gh200": Gpu("GH200", 989e12, 1979e12, 4.0e12, 96, 60 << 20, 132, is_hopper=True),
    "gh200-144g": Gpu("GH200 144G", 989e12, 1979e12, 4.9e12, 144, 60 << 20, 132, is_hopper=True),
    "h800": Gpu("H800", 989e12, 1979e12, 3.35e12, 80, 50 << 20, 132, is_hopper=True),
    "h800-pcie": Gpu("H800 PCIe", 756e12, 1513e12, 2.0e12, 80, 50 << 20, 114, is_hopper=True),
    "h800-nvl": Gpu("H800 NVL", 835e12, 1671e12, 3.9e12, 94, 60 << 20, 132, is_hopper=True),
    "h20": Gpu("H20", 148e12, 296e12, 4.0e12, 96, 60 << 20, 78, is_hopper=True),
    "h20-3e": Gpu("H20-3e", 148e12, 296e12, 4.8e12, 141, 60 << 20, 78, is_hopper=True),
    "b200": Gpu("B200", 2250e12, 4500e12, 8e12, 180, 126 << 20, 148, is_hopper=False),
}
MIG_SUFFIX = re.compile(r" MIG \S*?(\d+)gb\S*")  # as in "NVIDIA H100 80GB HBM3 MIG 3g.40gb"
MIG_MEMORY_SLICES = 8


def datasheet_of(name: str, sms: int | None = None) -> Gpu | None:
    """For a name that the driver gives. That of a MIG instance does not say how many SMs it has, so it needs `sms`."""
    matches = [gpu for gpu in DATASHEETS.values() if re.search(rf"\b{gpu.name}\b", name)]
    gpu, mig = max(matches, key=lambda gpu: len(gpu.name), default=None), MIG_SUFFIX.search(name)
    if gpu is None or (mig and not sms):
        return None
    if mig:
        share = round(MIG_MEMORY_SLICES * int(mig[1]) / gpu.memory_gb) / MIG_MEMORY_SLICES
        gpu = replace(gpu, name=gpu.name + mig[0], memory_gb=int(mig[1]))
        gpu = replace(gpu, bandwidth=gpu.bandwidth * share, l2_bytes=int(gpu.l2_bytes * share))
    sms = sms or gpu.multiprocessors
    scale = sms / gpu.multiprocessors  # the tensor cores' rates follow the number of SMs
    return replace(gpu, flops=gpu.flops * scale, fp8_flops=gpu.fp8_flops and gpu.fp8_flops * scale, multiprocessors=sms)


def present_gpu(device: str) -> Gpu | None:
    """For "cuda:N". The driver does not give the tensor cores' rate, so a GPU without a datasheet gives None."""
    if device == "cpu":
        return None
    ordinal = int(device.partition(":")[2] or 0)
    listed = info().gpus[ordinal]
    gpu = datasheet_of(listed.name, listed.multiprocessors)
    if gpu is None:
        return None
    memory_bytes, l2_bytes, bandwidth = _core.gpu_memory(ordinal)
    return replace(gpu, memory_gb=memory_bytes / 2**30, l2_bytes=l2_bytes, bandwidth=bandwidth)


def choose_gpu(device: str | None, probe: FilePath | None) -> tuple[Gpu, Gpu | None]:
    """The GPU with its peak rates and, given a probe's file, with the measured ones."""
    if probe is None:
        return _named(device), None
    found, source = read_object(probe), os.fspath(probe)

    def number(key: str, least: float) -> float:
        value = found.get(key)
        if not isinstance(value, int | float) or not least <= value < math.inf:
            raise ValueError(f"{source}: {key} is {value!r}; expected a figure as `onchip probe --json` writes it")
        return float(value)

    flops, bandwidth = number("bf16_flops", 1e9), number("hbm_bytes_per_second", 1e9)
    name = str(found.get("gpu"))
    probed = datasheet_of(name, int(number("multiprocessors", 1)) if "multiprocessors" in found else None)
    gpu = _or_refuse(probed, name) if device is None else _named(device)
    if probed and probed.name != gpu.name:
        raise ValueError(f"{source} was measured on {name}, but the device is {gpu.name}")
    if "l2_bytes" in found:
        gpu = replace(gpu, l2_bytes=int(number("l2_bytes", 1e6)))
    fp8_flops = None if found.get("fp8_flops") is None else number("fp8_flops", 1e9)
    return gpu, replace(gpu, flops=flops, fp8_flops=fp8_flops, bandwidth=bandwidth)


def rates_of(gpu: Gpu, probed: Gpu | None, dtype: str) -> Rates:
    rated, source = (probed, "probe") if probed else (gpu, "datasheet")
    flops = rated.fp8_flops if dtype == "fp8" else rated.flops
    if flops is None:
        raise ValueError(f"dtype is fp8, but the {source} of {gpu.name} has no FP8 rate")
    return Rates(flops, rated.bandwidth, source)


def _named(device: str | None) -> Gpu:
    name = str(device).lower() if device is not None else "cuda" if info().gpus else "h100"
    if name in DATASHEETS:
        return DATASHEETS[name]
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ValueError(f"device is {device!r}; expected one of {', '.join(DATASHEETS)}, cuda or cuda:N")
    present, ordinal = info().gpus, int(match[1] or 0)
    if ordinal >= len(present):
        raise ValueError(f"device is {name}, but there are {len(present)} GPUs; name one of {', '.join(DATASHEETS)}")
    return _or_refuse(present_gpu(name), present[ordinal].name)


def _or_refuse(gpu: Gpu | None, name: str) -> Gpu:
    if gpu:
        return gpu
    raise ValueError(f"onchip has no datasheet for {name}; as the device, name the nearest of {', '.join(DATASHEETS)}")
