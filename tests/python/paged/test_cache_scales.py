"""An FP8 cache requires scales, which may be plain numbers."""

import ml_dtypes
import numpy as np
import pytest
import torch

import onchip
from checks import assert_same_bits
from onchip.compat import fa2, fa3

E4M3 = torch.float8_e4m3fn


def one_token(value, device):
    """Gives a new token that holds `value`, and an empty cache for it."""
    new = torch.full((1, 1, 1, 16), value, dtype=torch.bfloat16, device=device)
    k_cache, v_cache = (torch.zeros(1, 4, 1, 16, device=device).to(E4M3) for _ in range(2))
    return new, (k_cache, v_cache, None, torch.ones(1, dtype=torch.int32, device=device))


def step(new, cache, **scales):
    onchip.append_kv(new, new, *cache, **scales)
    return onchip.paged_attention(torch.zeros_like(new), *cache, **scales)


def test_both_calls_refuse_a_cache_without_scales(device):
    new, cache = one_token(1024, device)
    with pytest.raises(ValueError, match=r"k_scale=1\.0, v_scale=1\.0"):
        onchip.append_kv(new, new, *cache)
    with pytest.raises(ValueError, match=r"k_scale=1\.0, v_scale=1\.0"):
        onchip.paged_attention(new, *cache)
    with pytest.raises(ValueError, match="v_scale is missing"):
        onchip.append_kv(new, new, *cache, k_scale=1.0)
    assert not cache[0].float().any()


@pytest.mark.parametrize(("k_scale", "v_scale", "kept"), [(1.0, 1, 448), (1.0, 4.0, 1024), (np.float32(8), 4, 1024)])
def test_scales_may_be_numbers(k_scale, v_scale, kept, device):
    new, cache = one_token(1024, device)
    assert_same_bits(step(new, cache, k_scale=k_scale, v_scale=v_scale), torch.full_like(new, kept))
    assert (cache[0].float()[0, 0] == min(1024 / k_scale, 448)).all()


@pytest.mark.parametrize(("scale", "kept"), [(1.0, 448), (4.0, 1024)])
def test_numbers_serve_numpy(scale, kept):
    new = np.full((1, 1, 1, 16), 1024, np.float32)
    cache = (*np.zeros((2, 1, 4, 1, 16), ml_dtypes.float8_e4m3fn), None, np.ones(1, np.int32))
    onchip.append_kv(new, new, *cache, k_scale=scale, v_scale=scale)
    assert (onchip.paged_attention(0 * new, *cache, k_scale=scale, v_scale=scale) == kept).all()


@pytest.mark.parametrize("scale", [0, -1.0, float("nan"), float("inf"), 1e39, 1e-46])
def test_numbers_out_of_range_are_refused(scale, device):
    with pytest.raises(ValueError, match="v_scale is"):
        step(*one_token(1, device), k_scale=1.0, v_scale=scale)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_numbers_compile_and_may_change(device):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for scale, kept in [(1.0, 448), (2.0, 896), (4.0, 1024), (1.0, 448)]:
        new, cache = one_token(1024, device)
        assert_same_bits(compiled(new, cache, k_scale=scale, v_scale=scale), torch.full_like(new, kept))


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1.0, 4.0])
def test_a_cuda_graph_captures_numbers(scale):
    new, cache = one_token(2, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(new, cache, k_scale=scale, v_scale=scale)
    new.fill_(64)
    graph.replay()
    assert_same_bits(out, new)


def test_flash_attention_needs_descales_only_to_quantise(device):
    new, (k_cache, v_cache, _, _) = one_token(1024, device)
    q = torch.zeros_like(new)
    for interface in (fa2, fa3):
        with pytest.raises(ValueError, match="k_descale and v_descale"):
            interface.flash_attn_with_kvcache(q, k_cache, v_cache, new, new, cache_seqlens=0)
    four = torch.full((1, 1), 4.0, device=device)
    out = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, new, new, cache_seqlens=0, k_descale=four, v_descale=four)
    assert_same_bits(out, new)
    stored = (new / 8).to(E4M3)
    assert_same_bits(fa3.flash_attn_with_kvcache(q, k_cache, v_cache, stored, stored, cache_seqlens=0), new / 8)
