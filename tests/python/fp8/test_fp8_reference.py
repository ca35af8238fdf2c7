"""Attention in 8 bits against float64, from inputs that try one part of the computation to inputs that try all.

Each new mix of head dims, mask kind, softcap, ALiBi and sign of the scale costs a GPU compile.
"""

import pytest
import torch

import onchip
import reference
from catalogue import each, each_on_devices
from checks import assert_close, assert_lse, assert_same_bits, check_eight_bits
from problems import Problem, randn

HEAD_DIMS = [
    Problem(40, 300),
    Problem(40, 300, causal=True, small=True),
    Problem(40, 300, dim=64, causal=True, small=True),
    Problem(40, 300, dim=256, causal=True, small=True),
    Problem(40, 300, dim=192, v_dim=128, causal=True),
    Problem(40, 300, dim=80, causal=True, dtype=torch.float16),
    Problem(40, 300, dim=46, heads=3, kv_heads=3, causal=True, small=True),
]
OPTIONS = [
    Problem(100, 17, causal=True),
    Problem(5, 270, heads=6, causal=True),
    Problem(40, 300, window=(37, 11)),
    Problem(40, 300, causal=True, chunk=90),
    Problem(40, 300, causal=True, sinks=True),
    *(Problem(40, 300, batch=1, causal=True, scale=scale) for scale in (0.02, 0.0, -0.1)),
    Problem(40, 300, causal=True, softcap=2.0, peak=2),
    Problem(40, 300, causal=True, alibi="sequence"),
]
PACKED = [
    Problem((50, 80), causal=True, small=True),
    Problem((0, 0, 30, 5, 20), (0, 1, 257, 0, 384), margins=(3, 30), sinks=True),
]
# Blocks have 96 to 192 keys, and are cut from the end.
EDGES_OF_TILES = [
    *(Problem(length, batch=1, causal=True) for length in (2, 95, 97, 128, 129, 161, 193, 384)),
    *(Problem(70, kv_len, batch=1, dim=256) for kv_len in (17, 96, 127, 160, 192, 257)),
    *(Problem(200, 411, dim=dim, causal=True) for dim in (46, 64, 128, 256)),
    Problem(200, 411, dim=192, v_dim=128, causal=True),
    Problem(300, 17, causal=True),
    *(
        Problem(q_len, 270, heads=heads, kv_heads=kv_heads, dim=dim, causal=True)
        for heads, kv_heads, dim in [(2, 2, 128), (8, 1, 256), (14, 2, 64)]
        for q_len in (5, 70)
    ),
    *(Problem(300, 500, batch=1, window=window) for window in [(0, 0), (128, 0), (37, 201), (200, None)]),
    Problem(400, 200, batch=1, window=(50, 20)),
    Problem(300, 500, batch=1, causal=True, chunk=100),
    Problem((190, 1, 97), (193, 300, 97), dim=256, margins=(100, 0), causal=True),
    Problem((3, 0, 9, 1) * 25, (7, 2, 9, 33) * 25, dim=64, causal=True),
]
# Sums are moved aside about every 2,048 keys, and few rows against many keys are split.
LONG_KEYS = [
    Problem(20, 2_049, batch=1, heads=2, kv_heads=1),
    Problem(20, 4_700, batch=1, heads=2, kv_heads=1, causal=True, sinks=True),
    Problem(20, 4_700, batch=1, heads=1, kv_heads=1, dim=256, causal=True),
    Problem(20, 4_700, batch=1, heads=2, kv_heads=1, dim=64, causal=True),
    Problem((9, 11), (4_200, 300), heads=2, kv_heads=1, causal=True),
]
MANY_TILES = [
    Problem(2_500, batch=3, heads=8, causal=True),
    Problem(2_500, batch=2, heads=6, dim=256),
    Problem((700, 2_300, 40, 1_500), heads=8, dim=64, causal=True),
]


def attend(q, k, v, precision, **options):
    return onchip.attention(*onchip.quantize(q, k, v, precision=precision), return_lse=True, **options)


@pytest.mark.small
def test_a_single_key_is_its_own_centre(precision, device):
    """So nothing is rounded: the LSE tries the shift of each query, and the output the centre of V."""
    q, k, v, _ = Problem(70, 1).make(device)
    out, lse = attend(q, k, v, precision)
    exact = reference.attention(q, k, v)
    assert_lse(lse, exact[1], q.dtype)
    assert_close("out", out, exact[0], 0.02)


@each_on_devices([Problem(40, 300)], gpu_only=[Problem(200, 411, causal=True), Problem(300, 200, window=(50, 20))])
def test_equal_scores_count_the_keys(problem, precision, device):
    """Rounding would hide one key too many or too few among random scores, but not here."""
    q, k, v, options = problem.make(device)
    _, lse = check_eight_bits(torch.zeros_like(q), k, v, precision, **options)
    assert_lse(lse, reference.attention(torch.zeros_like(q), k, v, **options)[1], q.dtype)


@pytest.mark.parametrize("dim", [128, pytest.param(256, marks=pytest.mark.gpu)])
def test_each_query_fetches_the_value_of_its_own_key(dim, precision, device):
    """A wrong token here is a key out of place in a block of V, and a wrong channel a column."""
    _, k, v, _ = Problem(411, batch=1, heads=2, dim=dim).make(device)
    out, _ = attend(4 * k, k, v, precision)
    assert_close("out", out, v, v.abs() / 12 + 0.03)


@each_on_devices([*HEAD_DIMS, *OPTIONS, *PACKED], gpu_only=EDGES_OF_TILES)
def test_matches_the_reference(problem, precision, device):
    q, k, v, options = problem.make(device)
    check_eight_bits(q, k, v, precision, **options)


@pytest.mark.parametrize("varied", ["q", "k", "v"])
def test_scales_follow_rows_and_blocks(varied, precision, device):
    q, k, v, options = Problem(500 if device == "cuda" else 40, 700, heads=2, causal=True).make(device)
    tensors = {"q": q, "k": k, "v": v}
    tokens = torch.arange(tensors[varied].shape[1], device=device)[:, None, None]
    phases = torch.arange(4, device=device).view(2, 1, 2, 1)
    tensors[varied].mul_(2 ** (1.5 * torch.sin(tokens / (3 if varied == "q" else 90) + 2 * phases) - 1))
    check_eight_bits(q, k, v, precision, **options)


@each([Problem(40, 300, causal=True), Problem((20, 70, 3), (200, 300, 1), causal=True, sinks=True)])
def test_centres_follow_sequences_and_heads(problem, precision, device):
    q, k, v, options = problem.make(device)
    bounds = options["cu_seqlens_k"].tolist() if "cu_seqlens_k" in options else None
    for seed, tensor in enumerate((k, v)):
        for index, sequence in enumerate(tensor if bounds is None else tensor.tensor_split(bounds[1:-1])):
            sequence += randn(*tensor.shape[-2:], seed=10 * seed + index, device=device)
    check_eight_bits(q, k, v, precision, **options)


@pytest.mark.parametrize("multiprocessors", [pytest.param(1, marks=pytest.mark.gpu), None])
@each_on_devices(LONG_KEYS[:1], gpu_only=LONG_KEYS[1:])
def test_long_keys(problem, multiprocessors, precision, device):
    q, k, v, options = problem.make(device)
    check_eight_bits(q, k, v, precision, max_multiprocessors=multiprocessors, **options)


@pytest.mark.parametrize("slope", [1, -1])
def test_scores_that_climb_or_fall_across_many_blocks(slope, precision, device):
    """A new maximum must reach the sums that were moved aside too."""
    q, k, v, _ = Problem(20, 5_000, batch=1, heads=1, kv_heads=1).make(device)
    ramp = torch.linspace(-1, 1, 5_000, device=device)[:, None]
    q[..., 0], k[..., 0] = 5 * slope, 5 * ramp
    v += ramp[..., None]
    check_eight_bits(q, k, v, precision, max_multiprocessors=1)


@pytest.mark.gpu
@each(MANY_TILES)
def test_more_tiles_than_multiprocessors(problem, precision):
    q, k, v, options = problem.make("cuda")
    out, lse = check_eight_bits(q, k, v, precision, **options)
    again = onchip.attention(q, k, v, precision=precision, return_lse=True, **options)
    assert_same_bits(again[0], out, "out")
    assert_same_bits(again[1], lse, "lse")
