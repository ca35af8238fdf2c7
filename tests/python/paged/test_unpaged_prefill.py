"""Prefill that is long enough to copy its keys out of an FP8 cache, or out of small pages, first."""

import pytest
import torch

import onchip
from catalogue import each
from checks import assert_attention, assert_same_bits
from paged import BAD_CONTENTS, Paged, as_integers, check_graph_replays
from problems import offsets
from processes import run_python

pytestmark = pytest.mark.gpu

# With 16 heads a KV head, 64 queries repay a copy from FP8. The first and the last three sequences stay in the cache.
MIXED = {"q_len": (1, 100, 64, 70, 63, 0, 4), "kv_lens": (130, 777, 64, 3_001, 200, 50, 90), "group": 16}
SMALL_PAGES = {"q_len": (1, 300, 20), "kv_lens": (130, 777, 200), "group": 32, "kv_heads": 1}


@each(
    [
        Paged((70, 130), 64, group=16, kv_heads=1, fp8="head", small=True),
        Paged((300, 0, 1_111, 20), 300, fp8="sequence"),
        Paged((2_000, 333), 256, page_size=None, fp8="token", causal=False),
        Paged((20_000,), 64, group=16, kv_heads=1, fp8="unscaled", sinks=True),
        Paged((20_000, 9_000, 5), (64, 30, 1), group=16, kv_heads=1, fp8="head", sinks=True),
        Paged((70, 0, 3) * 25, (64, 64, 1) * 25, group=16, kv_heads=1, fp8="sequence"),
        *(Paged(**MIXED, fp8=scales, small=scales == "token") for scales in ("sequence", "token")),
        Paged(**MIXED, fp8="token", page_size=3, window=(90, 0)),
        Paged(**MIXED, fp8="head", chunk=200),
        Paged(**MIXED, fp8="token", dim=80, dtype=torch.float16),
        Paged(**MIXED, fp8="head", dim=512),
        *(Paged(**SMALL_PAGES, page_size=size) for size in (1, 3)),
        Paged(**SMALL_PAGES, page_size=1, dim=72, v_dim=40),
    ]
)
def test_matches_the_reference(problem):
    problem.make("cuda").check()


@pytest.mark.parametrize("most_keys", [1, 400, 1_100])
def test_what_does_not_fit_the_copy_is_read_from_the_cache(most_keys):
    Paged(**MIXED, fp8="token").make("cuda").check(max_seqlen_k=most_keys)


def test_a_wrong_hint_does_not_shrink_the_copy_of_a_batch_that_is_not_packed():
    Paged((2_000, 333), 256, fp8="head").make("cuda").check(max_seqlen_k=1)


def test_keys_and_values_side_by_side_with_heads_first():
    call = Paged(**MIXED, fp8="head").make("cuda")
    rows = torch.cat([as_integers(cache) for cache in call[1:3]], -1).transpose(1, 2).contiguous().transpose(1, 2)
    k_cache, v_cache = rows.view(call.k_cache.dtype).chunk(2, -1)
    call._replace(k_cache=k_cache, v_cache=v_cache).check()


def test_a_layer_with_a_window_loads_its_kernels_with_its_first_step(tmp_path):
    script = """
import os, pathlib, torch, onchip
def step(tokens, window):
    q = torch.zeros(tokens, 16, 64, dtype=torch.bfloat16, device="cuda")
    k, v = torch.zeros(2, 1, 128, 1, 64, device="cuda").to(torch.float8_e4m3fn)
    offsets = torch.tensor([0, tokens], device="cuda")
    onchip.paged_attention(q, k, v, None, offsets[1:], cu_seqlens_q=offsets, k_scale=0.5, v_scale=0.5, window=window)
    return sorted(path.name for path in pathlib.Path(os.environ["ONCHIP_CACHE_DIR"]).rglob("*"))
step(1, None)
assert step(1, (100, 0)) == step(128, (100, 0))
"""
    run_python("-c", script, ONCHIP_CACHE_DIR=str(tmp_path))


def test_block_scales():
    call = Paged((700,), 64, group=16, fp8="unscaled").make("cuda")
    generator = torch.Generator("cuda").manual_seed(0)
    exponents = torch.randint(124, 128, (2, *call.k_cache.shape[:3], 4), generator=generator, device="cuda")
    gains = (exponents - 127).exp2().repeat_interleave(32, -1)
    k, v = ((cache.float() * gain)[call.slots()[1:]][None] for cache, gain in zip(call[1:3], gains, strict=True))
    for scales in (exponents.byte().view(torch.float8_e8m0fnu), (exponents - 127).exp2()):
        out = onchip.paged_attention(*call[:5], k_scale=scales[0], v_scale=scales[1])
        assert_attention(out, call.q, k.bfloat16(), v.bfloat16(), causal=True)


def test_pages_before_the_window_may_be_freed():
    call = Paged((1_000,), 100, group=16, fp8="head", window=(70, 0)).make("cuda")
    freed = call.page_table[0, : (1_000 - 100 - 70) // 16]
    for cache in (call.k_cache, call.v_cache):
        as_integers(cache)[freed] = -1
    freed.fill_(-1)
    call.check()


def test_tokens_outside_every_sequence_are_zero():
    call = Paged((70, 50, 190), (9, 1, 200), group=16, fp8="head").make("cuda")
    call.options["cu_seqlens_q"] = offsets((1, 20, 100), "cuda", first=3)
    call.q[:3], call.q[124:] = torch.nan, torch.nan
    call.check()


@pytest.mark.parametrize("q_len", [64, (64, 64, 1, 2)], ids=str)
@pytest.mark.parametrize("fault", BAD_CONTENTS)
def test_bad_contents_give_nan_and_spare_the_other_sequences(fault, q_len):
    call = Paged((64, 90, 129, 200), q_len, group=16, fp8="token").make("cuda")
    expected, _ = call.run()
    BAD_CONTENTS[fault][0](call)
    out, _ = call.run()
    own = slice(64, 128) if isinstance(q_len, tuple) else 1
    assert out[own].isnan().all()
    out[own] = expected[own]
    assert_same_bits(out, expected)


def test_a_graph_captured_at_length_1_replays_at_any():
    check_graph_replays(Paged((8_000,) * 5, (1, 1, 1, 1, 96), group=16, fp8="head").make("cuda"), packed=True)


def test_the_copy_takes_at_most_256_mib():
    call = Paged((300,), (256,), kv_heads=8, fp8="head").make("cuda")
    call = call._replace(page_table=torch.nn.functional.pad(call.page_table, (0, 100_000), value=-1))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = call.run()
    assert 256 << 20 < torch.cuda.max_memory_allocated() - before < 300 << 20
    call.assert_results(*results)
