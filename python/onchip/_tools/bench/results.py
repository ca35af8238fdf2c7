"""What a benchmark found. Needs no PyTorch, so that a saved run can be read anywhere."""

from dataclasses import dataclass, field

from onchip._tools.bench.cases import Case

OURS = "onchip"
# Variants of onchip's call that some cases also time.
DETERMINISTIC = "deterministic"
QUANTIZING = "quantizing"  # one call with `precision`, which quantises too
QUANTIZER = "quantizer"  # onchip.quantize alone
INT8 = "int8"  # on quantised operands, beside FP8
INT8_QUANTIZING = "int8 quantizing"
PLAIN_E4M3 = "e4m3"  # through onchip.compat.fa3
UNQUANTIZED = "unquantized"
UNSHARED = "unshared"  # without share_prefixes
CONTIGUOUS = "contiguous"  # the same keys, without paging
CHAIN = "chain"  # the same drafts without their tree mask
PLAIN_PAGES = "plain pages"  # the same keys in 16 bits, in pages of 16
APART = "apart"  # a call for each part of a mixed batch
BUILT_IN = "built-in"  # the option that does what a function does
SINGLE = "single"  # the whole sequence of a ring in one call
RANK = "rank "  # followed by its number: that rank's share of a ring

DEFAULT_SDPA = "sdpa"
GPU_PEERS = ("cudnn", "flash", "efficient", "flex", "fa3", "fa4", "flashmla")
CPU_PEERS = ("fused",)
PEERS = (*GPU_PEERS, *CPU_PEERS, DEFAULT_SDPA)

TITLES = {
    DETERMINISTIC: "det.",
    QUANTIZING: "with quant.",
    QUANTIZER: "quantiser",
    INT8: "INT8",
    INT8_QUANTIZING: "INT8 with quant.",
    PLAIN_E4M3: "E4M3",
    UNQUANTIZED: "16-bit",
    "cudnn": "cuDNN",
    "fa3": "FA3",
    "fa4": "FA4",
    "flashmla": "FlashMLA",
    DEFAULT_SDPA: "PyTorch",
    "fused": "PyTorch",
}

# How far results may differ: several times BF16's rounding error, and twice FP8's.
MAX_DIFFERENCE, MAX_FP8_DIFFERENCE = 0.03, 0.1


def title_of(entrant: str) -> str:
    return TITLES.get(entrant, entrant)


@dataclass(frozen=True)
class Machine:
    name: str
    is_gpu: bool
    software: str
    peak_flops: float
    peak_source: str
    read_bandwidth: float | None = None  # bytes a second; measured only for cases that memory bounds

    @property
    def unit(self) -> str:
        return "TFLOP/s" if self.is_gpu else "GFLOP/s"

    def in_unit(self, flops_per_second: float) -> float:
        return flops_per_second / (1e12 if self.is_gpu else 1e9)


@dataclass(frozen=True)
class Plan:
    """The planner's choices for a case, keyed by the names that are printed."""

    choices: dict[str, str]
    wastes: dict[str, float]  # shares of the work


@dataclass
class Result:
    """One case; each mapping is by entrant."""

    case: Case
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why it could not run
    differences: dict[str, float] = field(default_factory=dict)  # the relative distance from onchip's result
    plan: Plan | None = None  # only in surveys and sweeps on a GPU

    @property
    def disagreeing(self) -> list[str]:
        limit = MAX_FP8_DIFFERENCE if self.case.precision or self.case.cache_scales else MAX_DIFFERENCE
        return [name for name, difference in self.differences.items() if not difference <= limit]

    @property
    def failed(self) -> bool:
        return any(name not in PEERS for name in self.skipped) or bool(self.disagreeing)


@dataclass
class Report:
    machine: Machine
    suites: dict[str, list[Result]] = field(default_factory=dict)


def entrants_of(results: list[Result]) -> list[str]:
    """onchip first, then the peers in a fixed order."""
    present = dict.fromkeys(name for result in results for name in (*result.seconds, *result.skipped))
    order = dict.fromkeys([OURS, *(name for name in present if name not in PEERS), *PEERS])
    return [name for name in order if name in present]
