"""What a probe found, in bytes, FLOPs and seconds."""

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class WorkingSet:
    bytes: int
    bytes_per_second: float  # of all SMs together
    latency_seconds: float  # of one thread on an idle GPU
    latency_cycles: float


@dataclass(frozen=True)
class Strided:
    stride_bytes: int  # between neighbouring lanes
    bytes_per_second: float  # counts only the bytes that the threads ask for


@dataclass(frozen=True)
class Products:
    flops: float  # per second
    clock_hertz: float  # which the power limit may have lowered


@dataclass(frozen=True)
class Findings:
    gpu: str
    multiprocessors: int
    l2_bytes: int
    shared_memory: list[WorkingSet]  # sizes are those in each SM
    global_memory: list[WorkingSet]  # from well inside L2 to far beyond it
    hbm_strides: list[Strided]
    bank_strides: list[Strided]
    products: dict[str, Products]  # by "bf16" and "fp8"

    @property
    def levels(self) -> dict[str, WorkingSet]:
        return {"shared memory": self.shared_memory[-1], "L2": self.global_memory[0], "HBM": self.global_memory[-1]}

    def to_json(self) -> str:
        """The fields, and at the top level the three rates that `onchip explain` reads."""
        rates = {
            "hbm_bytes_per_second": self.levels["HBM"].bytes_per_second,
            **{f"{dtype}_flops": products.flops for dtype, products in self.products.items()},
        }
        return json.dumps(rates | asdict(self), indent=1) + "\n"
