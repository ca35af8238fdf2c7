"""Launches the probe kernels, and turns the times that they record into rates."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from onchip import _core
from onchip._tools.probe.findings import Findings, Products, Strided, WorkingSet

WORD_BYTES, LINE_WORDS, VECTOR_BYTES = 4, 32, 16
STEP_WORDS = 16 << 10  # what one thread block of READ_GLOBAL reads in a step
# Working sets, in steps of all SMs (about 8 MiB). The first few fit in L2, and the last measures HBM.
GLOBAL_STEPS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 256)
SHARED_WORDS = (1 << 10, 4 << 10, 16 << 10, 32 << 10)
HBM_STRIDES = (1, 2, 4, 8, 16)
BANK_STRIDES = (1, 2, 4, 8, 16, 32, 33)
# Runs of a few milliseconds, like the bursts of `onchip bench`.
READ_STEPS, CHASE_ROUNDS, SHARED_ROUNDS, PRODUCT_ROUNDS = 1024, 4096, 2048, 1024
RUNS = 5


class Kind(IntEnum):
    """As onchip_probe_kind."""

    READ_GLOBAL = 0
    CHASE_GLOBAL = 1
    READ_SHARED = 2
    CHASE_SHARED = 3
    MULTIPLY_BF16 = 4
    MULTIPLY_FP8 = 5


PRODUCTS = {"bf16": (Kind.MULTIPLY_BF16, torch.bfloat16), "fp8": (Kind.MULTIPLY_FP8, torch.float8_e4m3fn)}


class Run(NamedTuple):
    seconds: float  # from the first block's start to the last one's end
    work: int
    clock_hertz: float
    checksum: int

    @property
    def rate(self) -> float:
        return self.work / self.seconds


def launch(kind: Kind, data: Tensor, blocks: int, rounds: int, stride: int = 1) -> Run:
    records = data.new_empty(blocks, 5, dtype=torch.int64)
    _core.probe(kind.value, data, rounds, stride, records, torch.cuda.current_stream(data.device).cuda_stream)
    work, cycles, firsts, lasts, checksums = records.T.tolist()
    busy_seconds = max(sum(lasts) - sum(firsts), 1) / 1e9
    return Run((max(lasts) - min(firsts)) / 1e9, sum(work), sum(cycles) / busy_seconds, sum(checksums))


def link_at_random(data: Tensor, stride: int) -> None:
    """Links every stride-th word into one random cycle for pointer chasing, which no prefetcher can predict."""
    order = torch.randperm(len(data) // stride, device=data.device) * stride
    data[order] = order.roll(-1).int()


def probe(device: str) -> Findings:
    gpu = torch.cuda.get_device_properties(device)
    blocks = gpu.multi_processor_count
    data = torch.randint(1 << 31, (GLOBAL_STEPS[-1] * blocks * STEP_WORDS,), dtype=torch.int32, device=device)

    def median(kind: Kind, words: Tensor, rounds: int, stride: int = 1, blocks: int = blocks) -> Run:
        return sorted(launch(kind, words, blocks, rounds, stride) for _ in range(RUNS))[RUNS // 2]

    def working_set(words: Tensor, read: Kind, rounds: int, chase: Kind, stride: int) -> WorkingSet:
        rate = median(read, words, rounds).rate
        link_at_random(words, stride)
        chased = median(chase, words, CHASE_ROUNDS, stride, blocks=1)
        return WorkingSet(len(words) * WORD_BYTES, rate, 1 / chased.rate, chased.clock_hertz / chased.rate)

    def in_global(steps: int) -> WorkingSet:
        words = data[: steps * blocks * STEP_WORDS]
        return working_set(words, Kind.READ_GLOBAL, math.ceil(READ_STEPS / steps), Kind.CHASE_GLOBAL, LINE_WORDS)

    def products(kind: Kind, dtype: torch.dtype) -> Products:
        # Zeros would draw less power, and so run at a higher clock than real data.
        values = torch.randn(SHARED_WORDS[-1] * WORD_BYTES // dtype.itemsize, device=device).to(dtype)
        run = median(kind, values.view(torch.int32), PRODUCT_ROUNDS)
        return Products(run.rate, run.clock_hertz)

    shared = data[: SHARED_WORDS[-1]]
    return Findings(
        gpu=gpu.name,
        multiprocessors=blocks,
        l2_bytes=gpu.L2_cache_size,
        hbm_strides=[Strided(n * VECTOR_BYTES, median(Kind.READ_GLOBAL, data, 4, n).rate) for n in HBM_STRIDES],
        global_memory=[in_global(steps) for steps in GLOBAL_STEPS],
        shared_memory=[
            working_set(shared[:words], Kind.READ_SHARED, SHARED_ROUNDS, Kind.CHASE_SHARED, 1) for words in SHARED_WORDS
        ],
        bank_strides=[
            Strided(n * WORD_BYTES, median(Kind.READ_SHARED, shared, SHARED_ROUNDS // 4, n).rate) for n in BANK_STRIDES
        ],
        products={name: products(*how) for name, how in PRODUCTS.items()},
    )
