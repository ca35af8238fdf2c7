"""What a benchmark found. Needs no PyTorch, so that a saved run can be read anywhere."""

from dataclasses import dataclass, field

from onchip.cli.bench.cases import Case

OURS = "onchip"
DETERMINISTIC = "deterministic"
DEFAULT_SDPA = "sdpa"
GPU_PEERS = ("cudnn", "flash", "efficient")
CPU_PEERS = ("fused",)

# Several times what BF16 rounding explains.
MAX_DIFFERENCE = 0.03


def title_of(entrant: str) -> str:
    return {"cudnn": "cuDNN", DEFAULT_SDPA: "PyTorch", "fused": "PyTorch"}.get(entrant, entrant)


@dataclass(frozen=True)
class Machine:
    name: str
    is_gpu: bool
    software: str
    peak_flops: float
    peak_source: str

    @property
    def unit(self) -> str:
        return "TFLOP/s" if self.is_gpu else "GFLOP/s"

    def in_unit(self, flops_per_second: float) -> float:
        return flops_per_second / (1e12 if self.is_gpu else 1e9)


@dataclass
class Result:
    """One case; each mapping is by entrant."""

    case: Case
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why it could not run
    differences: dict[str, float] = field(default_factory=dict)  # of its result from ours, relative

    @property
    def entrants(self) -> list[str]:
        return [*self.seconds, *self.skipped]

    @property
    def disagreeing(self) -> list[str]:
        return [name for name, difference in self.differences.items() if not difference <= MAX_DIFFERENCE]

    @property
    def failed(self) -> bool:
        return OURS in self.skipped or DETERMINISTIC in self.skipped or bool(self.disagreeing)

    def flops_per_second(self, entrant: str) -> float | None:
        return self.case.flops / self.seconds[entrant] if entrant in self.seconds else None


@dataclass
class Report:
    machine: Machine
    suites: dict[str, list[Result]] = field(default_factory=dict)


def entrants_of(results: list[Result]) -> list[str]:
    """Ours first, then the peers in a fixed order."""
    present = {name for result in results for name in result.entrants}
    return [name for name in (OURS, DETERMINISTIC, *GPU_PEERS, *CPU_PEERS, DEFAULT_SDPA) if name in present]
