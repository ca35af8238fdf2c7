"""The named lists of cases."""

from collections.abc import Iterable
from dataclasses import replace

from onchip.cli.bench.cases import Case, Measure, dense

GRID_TOKENS = 16384
GRID_WIDTH = 2048  # heads * head_dim
FULL_THEN_CAUSAL = (False, True)


def grid(lengths: tuple[int, ...]) -> list[Case]:
    return [
        dense(round(GRID_TOKENS / length), length, GRID_WIDTH // head_dim, head_dim, causal=causal)
        for head_dim in (64, 128, 256)
        for causal in FULL_THEN_CAUSAL
        for length in lengths
    ]


def grouped(batch: int, length: int) -> Case:
    """A causal layer shaped like Llama 3 8B's."""
    return dense(batch, length, 32, 128, causal=True, kv_heads=8)


def packed(lengths: tuple[int, ...]) -> Case:
    return replace(grouped(len(lengths), max(lengths)), packed=lengths)


def short_queries(batch: int, q_len: int, kv_len: int) -> Case:
    # Not causal, because PyTorch would align that mask with the first key.
    return replace(grouped(batch, kv_len), q_len=q_len, causal=False)


def measuring(measure: Measure, cases: Iterable[Case]) -> list[Case]:
    return [replace(case, measure=measure) for case in cases]


def unusual_shapes() -> list[Case]:
    odd_dims = [
        replace(dense(4, 4096, 16, head_dim, causal=causal), v_head_dim=v_head_dim)
        for head_dim, v_head_dim in ((80, 80), (96, 96), (192, 192), (192, 128))
        for causal in FULL_THEN_CAUSAL
    ]
    halves = [replace(dense(4, 4096, 16, 128, causal=causal), dtype="float16") for causal in FULL_THEN_CAUSAL]
    # Each holds 256 MiB or more of keys and values, so that L2 cannot serve them.
    long_keys = [(8, 1, 8192), (1, 16, 131072), (1, 128, 65536), (2, 512, 32768)]
    return [*odd_dims, *halves, *(short_queries(*sizes) for sizes in long_keys)]


def cpu_cases() -> list[Case]:
    cases = [
        *(dense(1, 2048, 8, 128, causal=causal) for causal in FULL_THEN_CAUSAL),
        dense(8, 197, 12, 64, causal=False),
        dense(1, 1024, 16, 64, causal=True, kv_heads=4),
    ]
    return [replace(case, dtype="float32") for case in cases]


GPU_SUITES = {
    "forward": [*grid((512, 1024, 4096, 16384)), grouped(2, 8192)],
    "ragged": grid((197, 1000, 3001, 7777)),
    "sparse": [
        packed((97, 4100, 811, 33, 2500, 1290, 6000, 420, 133, 1000)),
        packed((32,) * 512),
        *(replace(grouped(1, 16384), window=window) for window in (128, 1024)),
    ],
    "shapes": unusual_shapes(),
    "backward": measuring("backward", [*grid((1024, 4096, 16384)), grouped(2, 8192)]),
    "host": measuring("host", [dense(1, 128, 8, 128, causal=True), short_queries(1, 1, 4096)]),
}
CPU_SUITES = {"cpu": cpu_cases(), "cpu-backward": measuring("backward", cpu_cases())}
SUITES = GPU_SUITES | CPU_SUITES
