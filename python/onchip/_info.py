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
        return os.environ.get("ONCHIP_ARCH") or f"sm{self.compute_major}{self.compute_minor}"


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
