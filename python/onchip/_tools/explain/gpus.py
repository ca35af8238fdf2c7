"""The datasheet's figures of each GPU, and those that `onchip probe` measured."""

import math
import os
import re
from dataclasses import dataclass, replace

from onchip._info import info
from onchip._tools.files import FilePath, read_object


@dataclass(frozen=True)
class Gpu:
    """Rates are per second, and dense."""

    name: str
    flops: float
    fp8_flops: float | None
    bandwidth: float
    memory_gb: int  # as datasheets count: 2^30 bytes each
    l2_bytes: int
    multiprocessors: int
    is_hopper: bool

    @property
    def memory_bytes(self) -> int:
        return self.memory_gb << 30


@dataclass(frozen=True)
class Rates:
    """The two roofs."""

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
    "h100-nvl": Gpu("H100 NVL", 835e12, 1671e12, 3.9e12, 94, 50 << 20, 132, is_hopper=True),
    "h200": Gpu("H200", 989e12, 1979e12, 4.8e12, 141, 50 << 20, 132, is_hopper=True),
    "h200-nvl": Gpu("H200 NVL", 835e12, 1671e12, 4.8e12, 141, 50 << 20, 132, is_hopper=True),
    "b200": Gpu("B200", 2250e12, 4500e12, 8e12, 180, 126 << 20, 148, is_hopper=False),
}


def datasheet_of(name: str) -> Gpu | None:
    """For a name that the driver gives."""
    matches = [gpu for gpu in DATASHEETS.values() if re.search(rf"\b{gpu.name}\b", name)]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def choose_gpu(device: str | None, probe: FilePath | None) -> tuple[Gpu, Gpu | None]:
    """Its datasheet and, with a probe's file, the same with the measured rates."""
    if probe is None:
        return _named(device), None
    found, source = read_object(probe), os.fspath(probe)

    def rate(key: str) -> float:
        value = found.get(key)
        if not isinstance(value, int | float) or not 1e9 <= value < math.inf:
            raise ValueError(f"{source}: {key} is {value!r}; expected a rate, as `onchip probe --json` writes it")
        return float(value)

    flops, bandwidth = rate("bf16_flops"), rate("hbm_bytes_per_second")
    name = str(found.get("gpu"))
    gpu = _known(name) if device is None else _named(device)
    if datasheet_of(name) not in (gpu, None):
        raise ValueError(f"{source} was measured on {name}, but the device is {gpu.name}")
    fp8_flops = None if found.get("fp8_flops") is None else rate("fp8_flops")
    return gpu, replace(gpu, flops=flops, fp8_flops=fp8_flops, bandwidth=bandwidth)


def rates_of(gpu: Gpu, probed: Gpu | None, dtype: str) -> Rates:
    rated, source = (probed, "probe") if probed else (gpu, "datasheet")
    flops = rated.fp8_flops if dtype == "fp8" else rated.flops
    if flops is None:
        raise ValueError(f"dtype is fp8, but the {source} of {gpu.name} has no FP8 rate")
    return Rates(flops, rated.bandwidth, source)


def _named(device: str | None) -> Gpu:
    if device is None:
        present = info().gpus
        return _known(present[0].name) if present else DATASHEETS["h100"]
    name = str(device).lower()
    if name in DATASHEETS:
        return DATASHEETS[name]
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ValueError(f"device is {device!r}; expected one of {', '.join(DATASHEETS)}, cuda or cuda:N")
    present, ordinal = info().gpus, int(match[1] or 0)
    if ordinal >= len(present):
        raise ValueError(f"device is {name}, but there are {len(present)} GPUs; name one of {', '.join(DATASHEETS)}")
    return _known(present[ordinal].name)


def _known(name: str) -> Gpu:
    if gpu := datasheet_of(name):
        return gpu
    raise ValueError(f"onchip has no datasheet for {name}; as the device, name the nearest of {', '.join(DATASHEETS)}")
