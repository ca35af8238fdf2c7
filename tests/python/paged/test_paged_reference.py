"""Paged attention against float64, from the simplest decode to mixed batches.

On a GPU, sequences of up to 32 rows (query tokens times group) are decoded, and longer ones prefilled. Each new mix of
types, head dims, mask kind, softcap and ALiBi costs a compile of both kernels.
"""

import random

import pytest
import torch

from catalogue import each, each_on_devices
from layouts import READABLE_ON_GPU
from paged import Paged
from problems import amid_nan

# One batch for both kernels: decodes, speculative tokens, a prefill from the start, a later chunk, and idle sequences.
MIXED = {"q_len": (1, 3, 40, 0, 1, 11, 1), "kv_lens": (130, 77, 40, 50, 1, 233, 0)}

DECODE = [
    Paged((1,), group=1, kv_heads=1),
    Paged((17,), small=True),
    Paged(small=True),
    Paged((0, 1, 15, 16, 0, 64, 65, 127, 128, 257, 0)),
    Paged((1, 2_500, 0, 2, 700), kv_heads=1),
]
PAGE_SIZES = [Paged(page_size=size, small=size == 3) for size in (1, 3, 24, 256, None)]
GROUPS = [Paged(group=group, kv_heads=kv_heads) for group, kv_heads in [(1, 5), (3, 2), (8, 2), (16, 2), (64, 1)]]
SPECULATIVE = [
    *(
        Paged((2, 66, 129, 200), q_len, group=group)
        for q_len, group in [(2, 4), (4, 4), (8, 4), (9, 4), (5, 3), (32, 1)]
    ),
    Paged((5, 66, 129, 200), (5, 1, 8, 2), small=True),
    Paged((5, 66, 129, 200), 3, causal=False),
]
PREFILL = [
    Paged((200,), 200, group=1),
    Paged((40, 200), 40, group=2, causal=False),
    Paged((50, 0), 100, group=3),
]
MIXED_BATCHES = [
    Paged(**MIXED, small=True),
    Paged(**MIXED, page_size=3, group=3),
    Paged(**MIXED, dim=80, dtype=torch.float16),
    Paged(**MIXED, dim=192, v_dim=128),
]
OPTIONS = [
    Paged(**MIXED, sinks=True),
    Paged(**MIXED, window=(70, 0), sinks=True),
    Paged(**MIXED, window=(20, 2), causal=False),
    Paged(**MIXED, chunk=48),
    Paged(**MIXED, softcap=3.0),
    Paged(**MIXED, alibi=True),
]
FP8 = [
    *(Paged(fp8=scales, small=scales == "token") for scales in ("unscaled", "head", "sequence", "token")),
    Paged(**MIXED, fp8="sequence"),
    Paged(**MIXED, fp8="token", page_size=3, sinks=True),
    Paged(**MIXED, fp8="token", dim=80, dtype=torch.float16),
]


def _lengths(count, longest):
    generator = random.Random(count)
    return tuple(generator.randint(1, longest) * (generator.random() < 0.8) for _ in range(count))


EDGES_OF_TILES = [
    Paged((64,), kv_heads=1),
    Paged((256,)),
    Paged((3_000,), kv_heads=1),
    Paged(_lengths(300, 20), kv_heads=1, dim=64),
    *(Paged((100, 411), 100, page_size=size, group=2, small=size == 16) for size in (16, 1, 3, 24, 256, None)),
    Paged(**MIXED, dim=64),
    Paged(**MIXED, dim=256),
    Paged(**MIXED, window=(0, 0)),
    Paged((1, 2_500, 0, 700), kv_heads=1, fp8="token"),
    *(Paged(**MIXED, fp8=scales) for scales in ("head", "token")),
    Paged(**MIXED, fp8="head", dim=256),
    Paged(**MIXED, fp8="token", dim=64, softcap=3.0, alibi=True),
]
LARGE = [
    Paged((131_072,), kv_heads=2),
    Paged(_lengths(61, 4_000), kv_heads=8, sinks=True),
    Paged((*_lengths(700, 30), 50_000, *_lengths(400, 3))),
    Paged(_lengths(40, 6_000), 2, page_size=1, group=8, kv_heads=1),
    Paged(_lengths(40, 6_000), kv_heads=3, fp8="token"),
    Paged(_lengths(40, 6_000), window=(1_000, 0)),
    Paged((3_000, 9_000, *_lengths(150, 2_000)), (3_000, 700, *_lengths(150, 12))),
]


@each_on_devices(
    [*DECODE, *PAGE_SIZES, *GROUPS, *SPECULATIVE, *PREFILL, *MIXED_BATCHES, *OPTIONS, *FP8], EDGES_OF_TILES
)
def test_matches_the_reference(problem, device):
    problem.make(device).check()


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@each(LARGE)
def test_large_batches(problem, deterministic):
    problem.make("cuda").check(deterministic=deterministic)


@pytest.mark.gpu
@pytest.mark.parametrize("multiprocessors", [1, 3, 50])
def test_few_multiprocessors(multiprocessors):
    Paged((700, 0, 1, 3_000, 130, 500), (1, 1, 1, 2, 130, 1)).make("cuda").check(max_multiprocessors=multiprocessors)


@pytest.mark.parametrize("hints", [(1, 1), (40, 233), (10**6, 10**6)], ids=str)
def test_wrong_hints_cost_only_speed(hints, device):
    Paged(**MIXED).make(device).check(max_seqlen_q=hints[0], max_seqlen_k=hints[1])


@pytest.mark.parametrize("scale", [0.02, 0.0, -0.1])
def test_scale(scale, device):
    Paged(**MIXED).make(device).check(scale=scale)


@pytest.mark.parametrize("layout", [*READABLE_ON_GPU, "side_by_side"])
def test_layouts_of_the_caches(layout, device):
    call = Paged(**MIXED).make(device)
    if layout == "side_by_side":
        caches = torch.stack([call.k_cache, call.v_cache], dim=1).unbind(1)
    else:
        caches = [READABLE_ON_GPU[layout](cache) for cache in (call.k_cache, call.v_cache)]
    call._replace(k_cache=caches[0], v_cache=caches[1]).check()


def test_layouts_of_all_the_rest(device):
    call = Paged(**MIXED, fp8="token").make(device)
    scales = {name: call.options[name].mT.contiguous().mT for name in ("k_scale", "v_scale")}
    call = call._replace(
        q=amid_nan(call.q, channels=1),
        page_table=call.page_table.T.contiguous().T,
        kv_lens=call.kv_lens.repeat_interleave(2)[::2],
        options=call.options | scales,
    )
    out = amid_nan(torch.full(call.q.shape, torch.nan, device=device), heads=1, channels=3)
    assert call.check(out=out)[0] is out
