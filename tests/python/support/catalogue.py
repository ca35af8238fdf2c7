"""The problems that both passes must get right on both backends.

Each new mix of type, head dims, mask kind, softcap, ALiBi, dropout and sign of the scale costs a GPU compile, so new
problems should reuse a mix where they can.
"""

import random

import pytest
import torch

from problems import Problem

HEAD_DIMS = [
    Problem(333, 411, dim=8, causal=True),
    Problem(333, 411, dim=32),
    Problem(333, 411, dim=40, causal=True),
    Problem(333, 411, dim=46, heads=3, kv_heads=3, small=True),
    Problem(333, 411, dim=64),
    Problem(333, 411, dim=64, causal=True, small=True),
    Problem(333, 411, dim=80, causal=True),
    Problem(333, 411, dim=96),
    Problem(333, 411),
    Problem(333, 411, causal=True, small=True),
    Problem(333, 411, dim=160, causal=True),
    Problem(333, 411, dim=192),
    Problem(333, 411, dim=192, v_dim=128, causal=True),
    Problem(333, 411, dim=256),
    Problem(333, 411, dim=256, causal=True, small=True),
    Problem(333, 411, dim=64, v_dim=256, causal=True),
    Problem(333, 411, dim=255, v_dim=1, heads=3, kv_heads=1),
    Problem(333, 411, dtype=torch.float16),
    Problem(333, 411, dtype=torch.float16, dim=64, causal=True),
]

GROUPS = [
    Problem(q_len, 270, heads=heads, kv_heads=kv_heads, dim=dim, causal=True)
    for heads, kv_heads, dim in [(2, 2, 128), (6, 2, 128), (8, 2, 256), (14, 2, 64), (16, 2, 128), (71, 1, 64)]
    for q_len in (1, 5, 150)
]

LENGTHS = [
    *(Problem(length, causal=causal) for length in (1, 2, 63, 64, 65, 128, 129, 197, 257) for causal in (False, True)),
    *(
        Problem(q_len, kv_len, causal=causal, small=causal)
        for q_len, kv_len in [(1, 500), (500, 1), (17, 700), (700, 17), (384, 128), (128, 384)]
        for causal in (False, True)
    ),
    Problem(3001, batch=1, heads=1, kv_heads=1, causal=True),
]

MASKS = [
    *(
        Problem(500, 600, batch=1, window=window)
        for window in [(0, 0), (1, 0), (127, 0), (128, 0), (0, 128), (37, 201), (200, None), (None, 70), (2**40, 3)]
    ),
    Problem(600, 300, window=(50, 20), small=True),
    Problem(500, 600, window=(100, 100), causal=True),
    Problem(700, batch=1, dim=64, window=(300, 0)),
    Problem(500, batch=1, dim=256, window=(90, 33)),
    *(Problem(500, 600, batch=1, chunk=chunk) for chunk in (1, 7, 128, 200)),
    Problem(600, 300, chunk=100),
    Problem(500, 600, chunk=256, causal=True),
    Problem(500, 600, chunk=300, window=(70, 10)),
    Problem(700, batch=1, dim=64, chunk=250, causal=True),
]

SCORES = [
    Problem(300, 400, scale=0.3),
    Problem(300, 400, scale=1e-3, causal=True),
    Problem(300, 400, scale=-0.1, causal=True),
    Problem(300, 400, peak=6, causal=True),
    Problem(300, 400, peak=4, softcap=5.0),
    Problem(300, 400, softcap=50.0),
    Problem(300, 400, peak=4, softcap=3.0, dim=256, causal=True),
    Problem(300, 400, alibi="head"),
    Problem(400, 300, alibi="sequence"),
    Problem(300, 400, alibi="sequence", dim=64, causal=True),
    Problem(300, 400, sinks=True),
    Problem(400, 300, sinks=True, causal=True, small=True),
    Problem(300, heads=8, kv_heads=1, dim=64, sinks=True, window=(127, 0)),
    Problem(300, 400, peak=3, softcap=4.0, alibi="sequence", sinks=True, window=(150, 20), scale=0.1),
]

_RAGGED_Q, _RAGGED_K = (97, 0, 300, 1, 33, 128, 0, 140), (97, 50, 411, 260, 0, 128, 0, 20)

PACKED = [
    Problem(_RAGGED_Q, causal=True, small=True),
    Problem(_RAGGED_Q, _RAGGED_K),
    Problem(_RAGGED_Q, _RAGGED_K, causal=True, margins=(5, 150), small=True),
    Problem(_RAGGED_Q, _RAGGED_K, window=(60, 10), margins=(131, 0)),
    Problem(_RAGGED_Q, _RAGGED_K, chunk=50),
    Problem(_RAGGED_Q, _RAGGED_K, dim=46, heads=3, kv_heads=3, margins=(1, 1)),
    Problem(_RAGGED_Q, _RAGGED_K, dim=192, v_dim=128, causal=True),
    Problem(_RAGGED_Q, _RAGGED_K, dim=256, heads=7, kv_heads=1, causal=True),
    Problem(_RAGGED_Q, _RAGGED_K, dim=64, alibi="sequence", causal=True),
    Problem(_RAGGED_Q, _RAGGED_K, sinks=True, causal=True, margins=(2, 9)),
    Problem(_RAGGED_Q, _RAGGED_K, peak=3, softcap=4.0, alibi="head", sinks=True, window=(150, 20)),
    Problem((700,), causal=True),
    Problem((32,) * 70, heads=8, causal=True),
    Problem(tuple(index * 37 % 150 for index in range(45)), dim=64),
    Problem(tuple(index * 7 % 11 for index in range(1100)), heads=2, kv_heads=1, dim=64, causal=True),
]

# Too few tiles to fill a GPU, so the keys are split.
LONG_KEYS = [
    Problem(1, 20_000, batch=1, heads=1, kv_heads=1),
    Problem(3, 5_001, batch=1, heads=8, kv_heads=1, causal=True, sinks=True, small=True),
    Problem(130, 9_000, batch=1, heads=2, kv_heads=1, causal=True, peak=4),
    Problem(16, 9_000, dim=64),
    Problem(16, 9_000, batch=1, dim=256, causal=True),
    Problem(16, 9_000, batch=1, dim=46, heads=3, kv_heads=3),
    Problem(16, 9_000, batch=1, window=(5_000, 0)),
    Problem(16, 9_010, batch=1, chunk=4_500),
    Problem(7, 9_000, batch=1, alibi="head"),
    Problem((1, 4, 0, 2, 3), (9_000, 100, 3_000, 0, 4_097), causal=True, margins=(2, 3)),
]

# Several tiles for each of an H100's 132 persistent blocks; too slow to check on a CPU.
MANY_TILES = [
    Problem(400, batch=13, heads=12, kv_heads=12, dim=64),
    Problem(400, batch=13, heads=12, kv_heads=4, dim=64, causal=True),
    Problem(260, batch=10, heads=16, kv_heads=16),
    Problem(390, batch=8, heads=16, kv_heads=16, causal=True),
    Problem(390, 100, batch=8, heads=16, kv_heads=16, causal=True),
    Problem(260, 90, batch=10, heads=16, kv_heads=8, dim=256, causal=True),
    Problem(tuple(index * 53 % 290 for index in range(40)), heads=8, kv_heads=8, window=(100, 0)),
]

DROPOUT = [
    Problem(300, 400, dropout=0.25),
    Problem(5, 3_000, batch=1, heads=8, kv_heads=1, dropout=0.5),
    Problem(300, 400, dropout=0.25, dim=64, heads=6, causal=True, sinks=True),
    Problem((97, 0, 300, 1, 33), (97, 50, 411, 260, 0), dropout=0.25, dim=64, causal=True, margins=(3, 4)),
    Problem(300, 400, dropout=0.25, dim=256, window=(100, 30), softcap=4.0, alibi="head"),
]

# For three sequences in 300 tokens.
BAD_OFFSETS = [[0, 200, 100, 300], [0, 100, 200, 100_000], [-500, 100, 200, 300], [0, 2**31 - 1, -(2**31), 300]]


def _random_problem(seed):
    rng = random.Random(seed)

    def length():
        return rng.choice(
            [rng.randint(1, 20), rng.randint(1, 600), max(1, 64 * rng.randint(0, 6) + rng.randint(-1, 1))]
        )

    window = {"window": (rng.randint(0, 300), rng.choice([0, rng.randint(0, 300)]))}
    chunk = {"chunk": rng.randint(1, 300), "causal": rng.random() < 0.5}
    variant = rng.choice(
        [{"dim": dim, **mask} for dim in (64, 128, 256) for mask in ({}, {"causal": True}, window)] + [chunk]
    )
    kv_heads = rng.randint(1, 2)
    shape = {"heads": kv_heads * rng.choice([1, 2, 3, 5]), "kv_heads": kv_heads}
    if seed % 2 == 0:
        return Problem(length(), length(), batch=rng.randint(1, 3), sinks=rng.random() < 0.3, **shape, **variant)
    sequences = rng.randint(1, 6)
    q_lens, kv_lens = ((*(length() * (rng.random() < 0.8) for _ in range(sequences)), length()) for _ in "qk")
    return Problem(q_lens, kv_lens, margins=(rng.randint(0, 9), rng.randint(0, 9)), **shape, **variant)


RANDOM = [_random_problem(seed) for seed in range(40)]


def each(problems):
    """Runs a test once for each problem."""
    cases = [pytest.param(one, id=str(one), marks=[pytest.mark.small] if one.small else []) for one in problems]
    return pytest.mark.parametrize("problem", cases)


def each_on_devices(problems, gpu_only):
    """As `each` with the `device` fixture. The CPU is spared `gpu_only`, which are large or aim at a GPU's tiles."""
    runs = [*((one, "cpu") for one in problems), *((one, "cuda") for one in (*problems, *gpu_only))]
    cases = []
    for one, device in runs:
        marks = [
            mark for mark, applies in ((pytest.mark.gpu, device == "cuda"), (pytest.mark.small, one.small)) if applies
        ]
        cases.append(pytest.param(one, device, id=f"{device}-{one}", marks=marks))
    return pytest.mark.parametrize(("problem", "device"), cases)
