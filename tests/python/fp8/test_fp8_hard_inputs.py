"""Inputs on which FP8 attention is apt to lose its accuracy."""

import math

import pytest
import torch

import onchip
import reference
from catalogue import BAD_OFFSETS
from checks import assert_close, assert_same_bits, check_fp8, relative_error
from problems import Problem

MANY_KEYS = 131_072
CPU_DIM = 64  # the CPU has no accumulator that a head dim could strain, so it saves the time


def fp8_attention(q, k, v, **options):
    return onchip.attention(q, k, v, precision="fp8", **options)


def uniform(*shape, device):
    return torch.rand(shape, generator=torch.Generator(device).manual_seed(0), device=device)


def many_keys(device, dim=128):
    """Zeros for four queries and for their keys."""
    dim = dim if device == "cuda" else CPU_DIM
    return (torch.zeros(1, length, 1, dim, dtype=torch.bfloat16, device=device) for length in (4, MANY_KEYS))


@pytest.mark.parametrize(("q_len", "kv_len", "batch"), [(5, 0, 2), (0, 5, 2), (5, 5, 0)])
def test_nothing_to_attend(q_len, kv_len, batch, device):
    q, k, v, _ = Problem(q_len, kv_len, batch=batch).make(device)
    out, lse = onchip.attention(*onchip.quantize(q, k, v), return_lse=True)
    assert out.shape == q.shape
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("zeroed", ["q", "k", "v", "qkv"])
@pytest.mark.parametrize("tokens", [slice(50, 450), slice(None)], ids=["some", "all"])
def test_blocks_of_zeros(zeroed, tokens, device):
    q, k, v, _ = Problem(70, 500, batch=1, heads=1, kv_heads=1).make(device)
    for name in zeroed:
        {"q": q, "k": k, "v": v}[name][:, tokens] = 0
    check_fp8(q, k, v)


def test_one_huge_value_in_q_spares_the_other_rows(device):
    q, k, v, _ = Problem(100, 600, batch=1).make(device)
    expected = fp8_attention(q, k, v)
    q[0, 7, 1, 3] = 1e4
    out = fp8_attention(q, k, v)
    assert out.isfinite().all()
    expected[0, 7, 1] = out[0, 7, 1]
    assert_close("out", out, expected, 0.02)


def test_one_huge_value_in_k(device):
    """Even rows put all their weight on that key, and odd rows none."""
    q, k, v, _ = Problem(100, 600, batch=1).make(device)
    k[:, 300, :, 3] = 1e4
    q[:, 0::2, :, 3], q[:, 1::2, :, 3] = 1, -1
    out, exact = fp8_attention(q, k, v), reference.attention(q, k, v)[0]
    assert relative_error(out[:, 0::2], exact[:, 0::2]) < 0.05
    assert relative_error(out[:, 1::2], exact[:, 1::2]) < 0.12


def test_one_huge_value_in_v(device):
    q, k, v, _ = Problem(100, 600, batch=1).make(device)
    v[:, 300, :, 0] = 1e4
    out, exact = fp8_attention(q, k, v), reference.attention(q, k, v)[0]
    assert relative_error(out[..., 0], exact[..., 0]) < 0.12
    assert relative_error(out[..., 1:], exact[..., 1:]) < 0.12


def test_a_constant_offset_in_a_channel_of_k_costs_nothing(device):
    q, k, v, options = Problem(100, 600, batch=1, causal=True).make(device)
    k[..., 5] += 300
    out, lse = fp8_attention(q, k, v, return_lse=True, **options)
    exact = reference.attention(q, k, v, **options)
    assert relative_error(out, exact[0]) < 0.07
    assert_close("lse", lse.mT[..., None], exact[1].mT[..., None], 0.05)


def test_a_constant_offset_in_v_costs_nothing(device):
    q, k, v, _ = Problem(100, 600, batch=1, dtype=torch.float16).make(device)
    v += 30
    out = fp8_attention(q, k, v, out=torch.full(q.shape, torch.nan, device=device))
    assert relative_error(out - 30, reference.attention(q, k, v)[0] - 30) < 0.07


@pytest.mark.parametrize("exponent", [-20, 20])
def test_magnitudes_do_not_matter(exponent, device):
    q, k, v, _ = Problem(100, 300, batch=1).make(device)
    check_fp8(q * 2.0**exponent, k * 2.0**-exponent, v * 2.0**exponent)


@pytest.mark.small
@pytest.mark.parametrize("spoilt", [0, 1])
def test_nan_stays_in_its_sequence(spoilt, device):
    q, k, v, options = Problem((50, 80), causal=True).make(device)
    expected = fp8_attention(q, k, v, **options)
    bad, good = (slice(50), slice(50, None))[spoilt], (slice(50), slice(50, None))[1 - spoilt]
    k[bad], v[bad] = torch.nan, torch.nan
    out = fp8_attention(q, k, v, **options)
    assert_same_bits(out[good], expected[good])
    assert out[bad].isnan().all()


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("bad", BAD_OFFSETS)
def test_bad_offsets_stay_inside_the_tensors(bad):
    q, k, v, options = Problem((100, 100, 100), causal=True).make("cuda")
    offsets = torch.tensor(bad, dtype=torch.int32, device="cuda")
    guarded = torch.zeros(3, *q.shape, dtype=q.dtype, device="cuda")
    fp8_attention(q, k, v, out=guarded[1], **options | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets})
    assert (guarded[0::2] == 0).all()


@pytest.mark.parametrize("dim", [128, pytest.param(256, marks=pytest.mark.gpu)])
def test_flat_scores_over_many_keys_in_one_split(dim, device):
    q, k = many_keys(device, dim)
    v = (1 + uniform(*k.shape, device=device)).to(k.dtype)
    mean = v.mean(1, keepdim=True, dtype=torch.float32).expand(q.shape)
    out = fp8_attention(q, k, v, max_multiprocessors=1)
    print(f"flat test, dim {q.shape[-1]}: off by at most {((out - mean) / mean).abs().max():.2%}")
    assert_close("out", out, mean, mean / 100)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_flat_scores_over_values_that_centring_does_not_cancel(dim):
    """The earlier half of the keys has all the weight, and the later half the opposite values."""
    q, k = many_keys("cuda", dim)
    v = (1 + uniform(*k.shape, device="cuda")).to(k.dtype)
    q[..., 0], k[:, MANY_KEYS // 2 :, :, 0] = 1, -30 * q.shape[-1] ** 0.5
    v[:, MANY_KEYS // 2 :] *= -1
    mean = v[:, : MANY_KEYS // 2].mean(1, keepdim=True, dtype=torch.float32).expand(q.shape)
    # Within a run of 2,048 keys the tensor cores drop up to 2% of a sum whose terms all have one sign.
    assert_close("out", fp8_attention(q, k, v, max_multiprocessors=1), mean, mean / 50)


@pytest.mark.parametrize("tail", ["constant", "varied"])
@pytest.mark.parametrize("peak", [0, MANY_KEYS - 1], ids=["first", "last"])
def test_small_probabilities_are_not_flushed(peak, tail, device):
    """A constant tail is carried by the centre of V. One whose values go with its scores needs its weights."""
    q, k = many_keys(device)
    v = torch.ones_like(k)
    q[..., 0] = 1
    if tail == "varied":
        k[..., 0] = 1 - 2 * uniform(*k.shape[:-1], device=device)
        v *= k[..., :1].sign()
    k[:, peak, :, 0], v[:, peak] = 13, 0
    expected = (k[0, :, 0, 0].double().softmax(0) @ v[0, :, 0, 0].double()).item()
    if tail == "constant":
        assert expected == pytest.approx((MANY_KEYS - 1) / (MANY_KEYS - 1 + math.exp(13)))
    out = fp8_attention(q, k, v, scale=1.0, max_multiprocessors=1)
    assert_close("out", out, torch.full(out.shape, expected, device=device), expected / 20)


def test_outliers(device):
    """Single heads range from 8e-3 to 11e-3, so the CPU, with time for part of one, only shows that rotation works."""
    heads, queries, allowed = (32, 8_192, 9.1e-3) if device == "cuda" else (1, 512, 12e-3)
    shape, drawn = (3, 1, 8_192, heads, 128), {"generator": torch.Generator(device).manual_seed(0), "device": device}
    outliers = 10 * torch.randn(shape, **drawn) * (torch.rand(shape, **drawn) < 0.001)
    q, k, v = (torch.randn(shape, **drawn) + outliers).to(torch.bfloat16)
    q = q[:, :queries]
    exact = torch.cat([reference.attention(rows, k, v)[0] for rows in q.split(256, dim=1)], dim=1)
    error = (fp8_attention(q, k, v) - exact).square().mean().sqrt().item()
    print(f"outlier test: RMSE {error:.2e}")
    assert error <= allowed
