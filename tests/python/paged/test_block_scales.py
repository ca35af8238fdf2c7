"""Caches with a scale for each block of channels, and latents that keep their rotary channels apart."""

import pytest
import torch
from torch.nn.functional import pad

import onchip
import reference
from checks import assert_attention, assert_same_bits
from paged import E4M3, as_integers
from problems import randn

TOKENS, PAGE_SIZE = 75, 16
TABLE, LENGTHS = torch.tensor([[4, 0, 5, 2, 3]], dtype=torch.int32), torch.tensor([TOKENS], dtype=torch.int32)


def tokens(heads, dim, seed, count=TOKENS):
    """Channels of very different sizes, so that a scale of the wrong block shows."""
    gains = 2 ** (3 * torch.sin(torch.arange(dim) / 13 + seed))
    return gains * randn(1, count, heads, dim, seed=seed, device="cpu", dtype=torch.float32)


def nans(*sides, dtype):
    return torch.full((6, PAGE_SIZE, *sides[:-1], sides[-1] * dtype.itemsize), 255, dtype=torch.uint8).view(dtype)


def in_order(cache):
    return as_integers(cache)[TABLE].view(cache.dtype).flatten(1, 2)[:, :TOKENS].double()


def widened(cache, scales, channels):
    return in_order(cache) * in_order(scales).repeat_interleave(channels, -1)[..., : cache.shape[-1]]


def assert_quantized(cache, scales, values, channels):
    blocks = pad(values, (0, -values.shape[-1] % channels)).unflatten(-1, (-1, channels))
    expected = blocks.abs().amax(-1) / 448
    if scales.dtype != torch.float32:
        expected = expected.double().log2().ceil().exp2().float()
    assert_same_bits(in_order(scales).float(), expected, "scales")
    codes = (blocks / expected[..., None]).flatten(-2)[..., : values.shape[-1]].to(E4M3)
    assert_same_bits(in_order(cache).float(), codes.float(), "codes")


@pytest.mark.parametrize("scale_type", ["float8_e8m0fnu", "float32"])
@pytest.mark.parametrize(("dim", "v_dim", "channels"), [(128, 128, 32), (80, 48, 32), (576, 512, 32), (448, 70, 64)])
def test_append_then_attend(scale_type, dim, v_dim, channels):
    q, k, v = tokens(6, dim, 0, count=5) / 16, tokens(2, dim, 1), tokens(2, v_dim, 2)
    caches = [nans(2, side, dtype=E4M3) for side in (dim, v_dim)]
    k_scale, v_scale = (nans(2, -(-side // channels), dtype=getattr(torch, scale_type)) for side in (dim, v_dim))
    onchip.append_kv(k, v, *caches, TABLE, LENGTHS, k_scale=k_scale, v_scale=v_scale)
    assert_quantized(caches[0], k_scale, k, channels)
    assert_quantized(caches[1], v_scale, v, channels)
    assert (as_integers(k_scale)[1] == -1).all(), "a page that no sequence owns"

    out = onchip.paged_attention(q, *caches, TABLE, LENGTHS, k_scale=k_scale, v_scale=v_scale)
    assert_attention(out, q, widened(caches[0], k_scale, channels), widened(caches[1], v_scale, channels), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "v_dim", "channels", "scale_type"),
    [(128, 128, 32, "float8_e8m0fnu"), (80, 48, 16, "float32"), (576, 512, 32, "float8_e8m0fnu")],
)
def test_append_then_attend_on_a_gpu(dim, v_dim, channels, scale_type):
    q, k, v = (x.bfloat16() for x in (tokens(6, dim, 0, count=30) / 16, tokens(2, dim, 1), tokens(2, v_dim, 2)))
    caches = [nans(2, side, dtype=E4M3).to("cuda") for side in (dim, v_dim)]
    scales = [nans(2, -(-side // channels), dtype=getattr(torch, scale_type)).to("cuda") for side in (dim, v_dim)]
    cache = (*caches, TABLE.to("cuda"), LENGTHS.to("cuda"))
    onchip.append_kv(k.to("cuda"), v.to("cuda"), *cache, k_scale=scales[0], v_scale=scales[1])
    out = onchip.paged_attention(q.to("cuda"), *cache, k_scale=scales[0], v_scale=scales[1])

    stored = [(codes.cpu(), own_scales.cpu()) for codes, own_scales in zip(caches, scales, strict=True)]
    for pair, given in zip(stored, (k, v), strict=True):
        assert_quantized(*pair, given.float(), channels)
    assert_attention(out.cpu(), q, *(widened(*pair, channels) for pair in stored), causal=True)


@pytest.mark.gpu
def test_rotary_channels_apart_from_keys_that_are_not_latents():
    q, k, v = (randn(1, TOKENS, 2, dim, seed=seed, device="cuda") for seed, dim in enumerate((192, 192, 128)))
    parts = [part.contiguous() for part in k.split(128, -1)]
    out = onchip.paged_attention(q, parts[0], v, None, LENGTHS.to("cuda"), k_rope_cache=parts[1])
    assert_attention(out, q, k, v, causal=True)


def test_a_latent_in_mxfp8():
    q, latent = tokens(16, 576, 0, count=2) / 16, tokens(1, 576, 1)
    cache, scales = nans(1, 576, dtype=E4M3), nans(1, 18, dtype=torch.float8_e8m0fnu)
    onchip.append_kv(latent, None, cache, None, TABLE, LENGTHS, k_scale=scales)
    out = onchip.paged_attention(q, cache, cache[..., :512], TABLE, LENGTHS, k_scale=scales, v_scale=scales[..., :16])
    k = widened(cache, scales, 32)
    assert_attention(out, q, k, k[..., :512], causal=True)


def deepseek_step(q, latent, stored, rotary, indices):
    cache = stored[..., :512].view(E4M3)
    parts = {
        "k_scale": stored[..., 512:528].view(torch.float32),
        "k_rope_cache": stored[..., 528:].view(torch.bfloat16),
    }
    q = onchip.append_kv(latent, None, cache, None, TABLE, LENGTHS, q=q, rotary_offset=512, **rotary, **parts)
    return q, onchip.paged_attention(
        q, cache, cache, TABLE, LENGTHS, v_scale=parts["k_scale"], indices=indices, **parts
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_deepseeks_token_of_656_bytes(dtype, compiled):
    q, latent = (tokens(4, 576, 0) / 16).to(dtype), tokens(1, 576, 1).to(dtype)
    angles = randn(TOKENS, 32, seed=2, device="cpu", dtype=torch.float32)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": True}
    indices = tokens(1, TOKENS, 3).argsort()[..., :30]
    stored = nans(1, 656, dtype=torch.uint8)
    step = torch.compile(deepseek_step, backend="aot_eager", fullgraph=True) if compiled else deepseek_step
    rotated_q, out = step(q, latent, stored, rotary, indices)

    cache, scales = stored[..., :512].view(E4M3), stored[..., 512:528].view(torch.float32)
    assert_quantized(cache, scales, latent[..., :512].float(), 128)
    rope = in_order(stored[..., 528:].view(torch.bfloat16))
    for found, given in ((rope, latent), (rotated_q[..., 512:].double(), q)):
        exact = reference.rotated(given[..., 512:], torch.arange(TOKENS), **rotary)
        torch.testing.assert_close(found, exact, rtol=2**-8, atol=1e-5)
    assert_same_bits(rotated_q[..., :512], q[..., :512], "q")
    v = widened(cache, scales, 128)
    mask = torch.zeros(1, TOKENS, 1, TOKENS, dtype=torch.bool).scatter_(-1, indices, True).transpose(1, 2)
    assert_attention(out, rotated_q, torch.cat([v, rope], -1), v, mask=mask, causal=True)


@pytest.mark.parametrize(("dim", "rope_dim"), [(512, 64), (37, 6)])
def test_a_latent_and_its_rotary_channels_in_two_pools(dim, rope_dim):
    q, latent = tokens(3, dim + rope_dim, 0, count=4) / 16, tokens(1, dim + rope_dim, 1)
    cache, rope = nans(1, dim, dtype=torch.float32), nans(1, rope_dim, dtype=torch.float32)
    arrays = [tensor.numpy() for tensor in (latent, cache, TABLE, LENGTHS, rope)]
    onchip.append_kv(arrays[0], None, arrays[1], None, *arrays[2:4], k_rope_cache=arrays[4])
    out = onchip.paged_attention(q, cache, cache, TABLE, LENGTHS, k_rope_cache=rope)
    assert_attention(out, q, latent, latent[..., :dim], causal=True)


@pytest.mark.parametrize("scale_type", ["float8_e8m0fnu", "float32"])
def test_zeros_stay_and_infinity_spoils_only_its_block(scale_type):
    k = torch.ones(1, TOKENS, 1, 128)
    k[..., :32], k[..., 40], k[..., 70], k[..., 96:] = 0, torch.inf, torch.nan, 2.0**-125
    cache, scales = nans(1, 128, dtype=E4M3), nans(1, 4, dtype=getattr(torch, scale_type))
    onchip.append_kv(k, None, cache, None, TABLE, LENGTHS, k_scale=scales)
    found = widened(cache, scales, 32)
    k[..., 32:64] = torch.nan
    torch.testing.assert_close(found, k.double(), rtol=1e-3, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k_scale": nans(1, 3, dtype=torch.float32)}, "3 blocks for 128 channels"),
        ({"k_scale": nans(1, 4, dtype=torch.bfloat16)}, "float32 or float8_e8m0"),
        ({"k_scale": nans(2, 4, dtype=torch.float32)}, "block scales are"),
        ({"k_scale": 2.0, "v_scale": 2.0}, "v_scale is given without v_cache"),
        ({"k_scale": 2.0, "k_rope_cache": nans(1, 64, dtype=torch.float32)}, "with the channels of k_rope_cache"),
        ({}, "k_scale and v_scale are not given"),
    ],
)
def test_refusals(options, message):
    cache = nans(1, 128, dtype=E4M3)
    with pytest.raises(ValueError, match=message):
        onchip.append_kv(tokens(1, 128, 0), None, cache, None, TABLE, LENGTHS, **options)
    assert (as_integers(cache) == -1).all()
