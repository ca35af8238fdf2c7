"""Appends latents to a cache, plain or as DeepSeek V3.2's FP8 token, and attends to them."""

import pytest
import torch

import onchip
import reference
from checks import assert_attention, assert_same_bits
from paged import E4M3, as_integers
from problems import randn

PAGE_SIZE = 16


def pages(tokens, device):
    """Shuffled, and the first belongs to nobody."""
    count = -(-tokens // PAGE_SIZE)
    table = 1 + torch.randperm(count, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return table[None].to(device), torch.tensor([tokens], dtype=torch.int32, device=device)


def in_order(cache, table, lengths):
    return as_integers(cache)[table].view(cache.dtype).flatten(1, 2)[:, : lengths.item()]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dim", "offset", "pairs", "apart"),
    [(576, 512, 32, 0), (576, 512, 32, 64), (320, 256, 32, 0), (512, 448, 32, 0), (512, 0, 64, 0), (128, 40, 21, 16)],
)
def test_only_the_rotary_channels_turn(dim, offset, pairs, apart, interleaved, device):
    q, latent = (randn(1, 37, heads, dim, seed=heads, device=device) for heads in (9, 1))
    angles = randn(37, pairs, seed=2, device=device, dtype=torch.float32)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    paging = pages(37, device)
    pools = [q.new_full((4, PAGE_SIZE, 1, width), torch.nan) for width in (dim - apart, apart) if width]
    options = {"k_rope_cache": pools[1]} if apart else {}
    rotated_q = onchip.append_kv(latent, None, pools[0], None, *paging, q=q, rotary_offset=offset, **rotary, **options)

    cache, turned = torch.cat(pools, -1), slice(offset, offset + 2 * pairs)
    assert cache.isnan().sum() == (4 * PAGE_SIZE - 37) * dim
    for found, given in ((in_order(cache, *paging), latent), (rotated_q, q)):
        exact = reference.rotated(given[..., turned], torch.arange(37, device=device), **rotary)
        torch.testing.assert_close(found[..., turned].double(), exact, rtol=2**-8, atol=1e-5)
        found[..., turned] = given[..., turned]
        assert_same_bits(found, given)


def fp8_cache(latent, v_dim, paging):
    """The keywords of both calls, as views of the engine's bytes, which start as NaN."""
    rope_at = v_dim + 16
    shape = (paging[0].numel() + 1, PAGE_SIZE, 1, rope_at + 2 * (latent.shape[-1] - v_dim))
    stored = torch.full(shape, 255, dtype=torch.uint8, device=latent.device)
    parts = {"k_cache": stored[..., :v_dim].view(E4M3), "page_table": paging[0], "kv_lens": paging[1]}
    parts["k_scale"] = stored[..., v_dim:rope_at].view(torch.float32)[..., : v_dim // 128]
    return parts | ({"k_rope_cache": stored[..., rope_at:].view(latent.dtype)} if shape[-1] > rope_at else {})


@pytest.mark.parametrize("top_k", [None, 300])
@pytest.mark.parametrize(
    ("dim", "v_dim", "heads", "dtype"),
    [(576, 512, 128, torch.bfloat16), (512, 512, 7, torch.bfloat16), (320, 256, 32, torch.float16)],
)
def test_fp8_tokens(dim, v_dim, heads, dtype, top_k, device):
    tokens = 3_001 if device == "cuda" else 333
    # Blocks and tokens of different sizes, so that a wrong scale shows.
    gains = 2 ** torch.sin(torch.arange(dim) // 128 * 2 + torch.arange(tokens)[:, None, None]).to(device)
    latent = (gains * randn(1, tokens, 1, dim, seed=0, device=device)).to(dtype)
    paging = pages(tokens, device)
    parts = fp8_cache(latent, v_dim, paging)
    onchip.append_kv(latent, None, v_cache=None, **parts)

    codes, scales = (in_order(parts[name], *paging).float() for name in ("k_cache", "k_scale"))
    blocks = latent[..., :v_dim].float().unflatten(-1, (-1, 128))
    assert_same_bits(scales, (blocks.abs().amax(-1).double() / 448).float(), "scales")
    assert_same_bits(codes, (blocks / scales[..., None]).flatten(-2).to(E4M3).float(), "codes")

    q = randn(1, 3, heads, dim, seed=1, device=device, dtype=dtype)
    v = codes.double() * scales.repeat_interleave(128, -1)
    indices = mask = None
    if top_k:
        indices = randn(1, 3, 1, tokens, seed=2, device=device).argsort()[..., :top_k]
        mask = indices.new_zeros(1, 1, 3, tokens, dtype=torch.bool).scatter_(-1, indices.transpose(1, 2), True)
    attend = {"v_cache": parts["k_cache"], "v_scale": parts["k_scale"], "indices": indices}
    for sms in (None, 1):
        out = onchip.paged_attention(q, **parts, **attend, max_multiprocessors=sms)
        assert_attention(out, q, torch.cat([v, latent[..., v_dim:]], -1), v, mask=mask, causal=True)
