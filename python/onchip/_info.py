"""What this machine offers; the fields are those of onchip_info in onchip.h."""

import os
from dataclasses import dataclass

from onchip import _core

OLDEST_CAPABILITY = (8, 0)
HOPPER = "sm90"
ARCHS = ("sm80", "sm86", "sm87", "sm89", HOPPER, "sm100", "sm103", "sm110", "sm120", "sm121")


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_major: int
    compute_minor: int
    multiprocessors: int
    supported: bool

    @property
    def arch(self) -> str:
        """Whose kernels it runs."""
        wanted = os.environ.get("ONCHIP_ARCH") or "native"
        return f"sm{self.compute_major}{self.compute_minor}" if wanted == "native" else wanted


@dataclass(frozen=True)
class Info:
    """CUDA versions are 1000 * major + 10 * minor, or 0 when that part cannot be used; then its `problem` says why."""

    cpu_instruction_set: str
    cpu_threads: int
    driver_version: int
    driver_problem: str
    gpus: tuple[Gpu, ...]
    nvrtc_version: int
    nvrtc_path: str
    nvrtc_problem: str
    cache_directory: str


def info() -> Info:
    fields = _core.info()
    fields["gpus"] = tuple(Gpu(*gpu) for gpu in fields["gpus"])
    return Info(**fields)


def has_kernels(capability: tuple[int, int]) -> bool:
    """As `Gpu.supported`, without starting the driver."""
    return capability >= OLDEST_CAPABILITY if os.environ.get("ONCHIP_ARCH") else capability == (9, 0)
