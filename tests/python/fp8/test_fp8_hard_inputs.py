"""Inputs on which attention in 8 bits is apt to lose its accuracy."""

import math

import pytest
import torch

import onchip
import reference
from catalogue import BAD_OFFSETS
from checks import assert_close, assert_same_bits, check_eight_bits, relative_error
from onchip._torch.precision import has_fp8
from problems import Problem

MANY_KEYS = 131_072
CPU_DIM = 64  # the CPU has no accumulator that a head dim could strain, so it saves the time
OUTLIER_RMSE = {"fp8": 9.1e-3, "int8": 6e-3}


def attend(q, k, v, precision, **options):
    return onchip.attention(q, k, v, precision=precision, **options)


def uniform(*shape, device):
    return torch.rand(shape, generator=torch.Generator(device).manual_seed(0), device=device)


def many_keys(device, dim=128):
    """Zeros for four queries and for their keys."""
    dim = dim if device == "cuda" else CPU_DIM
    return (torch.zeros(1, length, 1, dim, dtype=torch.bfloat16, device=device) for length in (4, MANY_KEYS))


@pytest.mark.parametrize(("q_len", "kv_len", "batch"), [(5, 0, 2), (0, 5, 2), (5, 5, 0)])
def test_nothing_to_attend(q_len, kv_len, batch, precision, device):
    q, k, v, _ = Problem(q_len, kv_len, batch=batch).make(device)
    out, lse = onchip.attention(*onchip.quantize(q, k, v, precision=precision), return_lse=True)
    assert out.shape == q.shape
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("zeroed", ["q", "k", "v", "qkv"])
@pytest.mark.parametrize("tokens", [slice(50, 450), slice(None)], ids=["some", "all"])
def test_blocks_of_zeros(zeroed, tokens, precision, device):
    q, k, v, _ = Problem(70, 500, batch=1, heads=1, kv_heads=1).make(device)
    for name in zeroed:
        {"q": q, "k": k, "v": v}[name][:, tokens] = 0
    check_eight_bits(q, k, v, precision)


def test_one_huge_value_in_q_spares_the_other_rows(precision, device):
    q, k, v, _ = Problem(100, 600, batch=1).make(device)
    expected = attend(q, k, v, precision)
    q[0, 7, 1, 3] = 1e4
    out = attend(q, k, v, precision)
    assert out.isfinite().all()
    expected[0, 7, 1] = out[0, 7, 1]
    assert_close("out", out, expected, 0.02)


def test_one_huge_value_in_k(precision, device):
    """Even rows put all their weight on that key, and odd rows none."""
    q, k, v, _ = Problem(100, 600, batch=1).make(device)
    k[:, 300, :, 3] = 1e4
    q[:, 0::2, :, 3], q[:, 1::2, :, 3] = 1, -1
    out, exact = attend(q, k, v, precision), reference.attention(q, k, v)[0]
    assert relative_error(out[:, 0::2], exact[:, 0::2]) < 0.05
    assert relative_error(out[:, 1::2], exact[:, 1::2]) < 0.12


@pytest.mark.parametrize("exponent", [2, 4, 8, 30, 60])
def test_huge_scores_pick_their_key(exponent, precision, device):
    """Each query is one of the keys. The last exponent takes its score close to the end of float32."""
    _, k, v, _ = Problem(600, batch=1, heads=2, kv_heads=2).make(device)
    k *= 2.0**exponent
    assert relative_error(attend(k[:, ::5], k, v, precision), v[:, ::5].double()) < 0.04


def test_one_huge_value_in_v(precision, device):
    q, k, v, _ = Problem(100, 600, batch=1).make(device)
    v[:, 300, :, 0] = 1e4
    out, exact = attend(q, k, v, precision), reference.attention(q, k, v)[0]
    assert relative_error(out[..., 0], exact[..., 0]) < 0.12
    assert relative_error(out[..., 1:], exact[..., 1:]) < 0.12


def test_a_constant_offset_in_a_channel_of_k_costs_nothing(precision, device):
    q, k, v, options = Problem(100, 600, batch=1, causal=True).make(device)
    k[..., 5] += 300
    out, lse = attend(q, k, v, precision, return_lse=True, **options)
    exact = reference.attention(q, k, v, **options)
    assert relative_error(out, exact[0]) < 0.07
    assert_close("lse", lse.mT[..., None], exact[1].mT[..., None], 0.05)


def test_a_constant_offset_in_v_costs_nothing(precision, device):
    q, k, v, _ = Problem(100, 600, batch=1, dtype=torch.float16).make(device)
    v += 30
    out = attend(q, k, v, precision, out=torch.full(q.shape, torch.nan, device=device))
    assert relative_error(out - 30, reference.attention(q, k, v)[0] - 30) < 0.07


@pytest.mark.parametrize("exponent", [-20, 20])
def test_magnitudes_do_not_matter(exponent, precision, device):
    q, k, v, _ = Problem(100, 300, batch=1).make(device)
    check_eight_bits(q * 2.0**exponent, k * 2.0**-exponent, v * 2.0**exponent, precision)


@pytest.mark.parametrize(("k_exponent", "v_exponent"), [(-32, -44), (32, 66)])
def test_the_ends_of_the_scales_range_cost_no_accuracy(k_exponent, v_exponent, precision, device):
    q, k, v, _ = Problem(100, 300, batch=1).make(device)
    exact = reference.attention(q, k, v)[0]
    out = attend(q * 2.0**-k_exponent, k * 2.0**k_exponent, v * 2.0**v_exponent, precision)
    usual = relative_error(attend(q, k, v, precision), exact)
    assert relative_error(out * 2.0**-v_exponent, exact) < 1.1 * usual


def test_a_value_past_that_range_spoils_only_the_rows_that_see_it(precision, device):
    q, k, v, _ = Problem(300, batch=1).make(device)
    v[:, 200, :, 0] = 6e20
    out = attend(q, k, v, precision, causal=True)
    assert out[:, :200].isfinite().all()
    if has_fp8(v):
        assert out[:, 200:, :, 0].isnan().all()
    else:  # V stays in BF16
        assert relative_error(out[:, 200:], reference.attention(q, k, v, causal=True)[0][:, 200:]) < 0.03


@pytest.mark.small
@pytest.mark.parametrize("spoilt", [0, 1])
def test_nan_stays_in_its_sequence(spoilt, precision, device):
    q, k, v, options = Problem((50, 80), causal=True).make(device)
    expected = attend(q, k, v, precision, **options)
    bad, good = (slice(50), slice(50, None))[spoilt], (slice(50), slice(50, None))[1 - spoilt]
    k[bad], v[bad] = torch.nan, torch.nan
    out = attend(q, k, v, precision, **options)
    assert_same_bits(out[good], expected[good])
    assert out[bad].isnan().all()


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("bad", BAD_OFFSETS)
def test_bad_offsets_stay_inside_the_tensors(bad, precision):
    q, k, v, options = Problem((100, 100, 100), causal=True).make("cuda")
    offsets = torch.tensor(bad, dtype=torch.int32, device="cuda")
    guarded = torch.zeros(3, *q.shape, dtype=q.dtype, device="cuda")
    attend(q, k, v, precision, out=guarded[1], **options | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets})
    assert (guarded[0::2] == 0).all()


@pytest.mark.parametrize("dim", [128, pytest.param(256, marks=pytest.mark.gpu)])
def test_flat_scores_over_many_keys_in_one_split(dim, precision, device):
    q, k = many_keys(device, dim)
    v = (1 + uniform(*k.shape, device=device)).to(k.dtype)
    mean = v.mean(1, keepdim=True, dtype=torch.float32).expand(q.shape)
    out = attend(q, k, v, precision, max_multiprocessors=1)
    print(f"flat test, dim {q.shape[-1]}: off by at most {((out - mean) / mean).abs().max():.2%}")
    assert_close("out", out, mean, mean / 100)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_flat_scores_over_values_that_centring_does_not_cancel(dim, precision):
    """The earlier half of the keys has all the weight, and the later half the opposite values."""
    q, k = many_keys("cuda", dim)
    v = (1 + uniform(*k.shape, device="cuda")).to(k.dtype)
    q[..., 0], k[:, MANY_KEYS // 2 :, :, 0] = 1, -30 * q.shape[-1] ** 0.5
    v[:, MANY_KEYS // 2 :] *= -1
    mean = v[:, : MANY_KEYS // 2].mean(1, keepdim=True, dtype=torch.float32).expand(q.shape)
    # Within a run of 2,048 keys the tensor cores drop up to 2% of a sum whose terms all have one sign.
    assert_close("out", attend(q, k, v, precision, max_multiprocessors=1), mean, mean / 50)


@pytest.mark.parametrize("tail", ["constant", "varied"])
@pytest.mark.parametrize("peak", [0, MANY_KEYS - 1], ids=["first", "last"])
def test_small_probabilities_are_not_flushed(peak, tail, precision, device):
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
    out = attend(q, k, v, precision, scale=1.0, max_multiprocessors=1)
    assert_close("out", out, torch.full(out.shape, expected, device=device), expected / 20)


@pytest.mark.parametrize("step", [-3, -1, 1, 3])
def test_values_that_shrink_or_grow_block_by_block(step, precision, device):
    """P is stored times V's scale, so it would vanish from the row's sum along with the values."""
    q, k, v, options = Problem(20, 1_920, batch=1, heads=1, kv_heads=1, causal=True).make(device)
    v *= 2.0 ** (step * (torch.arange(1_920, device=device) // 192 - 5))[:, None, None]
    check_eight_bits(q, k, v, precision, max_multiprocessors=1, **options)


@pytest.mark.parametrize("kv_len", [1_920, 1_921])
def test_a_sink_token_does_not_flush_the_keys_after_it(kv_len, precision, device):
    """Each of them weighs 2^-14 as much as the sink, whose value is zero, and together they make the output."""
    q, k, v, options = Problem(20, kv_len, batch=1, heads=1, kv_heads=1, causal=True, scale=1.0, peak=0.02).make(device)
    q[..., 0], k[..., 0], k[:, 0, :, 0], v[:, 0] = 1, 0, 14 * math.log(2), 0
    v[:, 1:] += 1
    out = attend(q, k, v, precision, max_multiprocessors=1, **options)
    assert relative_error(out, reference.attention(q, k, v, **options)[0]) < (0.1 if precision == "int8" else 0.25)


@pytest.mark.parametrize("name", ["q", "k"])
def test_a_nan_in_a_long_row_is_not_lost(name, precision, device):
    q, k, v, _ = Problem(200, 1_000, batch=1, heads=1, kv_heads=1).make(device)
    {"q": q, "k": k}[name][:, 150, :, 7] = torch.nan
    spoilt = attend(q, k, v, precision, max_multiprocessors=1).isnan()
    assert spoilt[:, 150].all()
    assert spoilt.sum() == (128 if name == "q" else spoilt.numel())


def test_outliers(precision, device):
    """Single heads range from 8e-3 to 11e-3, so the CPU, with time for part of one, only shows that rotation works."""
    heads, queries, allowed = (32, 8_192, OUTLIER_RMSE[precision]) if device == "cuda" else (1, 512, 12e-3)
    shape, drawn = (3, 1, 8_192, heads, 128), {"generator": torch.Generator(device).manual_seed(0), "device": device}
    outliers = 10 * torch.randn(shape, **drawn) * (torch.rand(shape, **drawn) < 0.001)
    q, k, v = (torch.randn(shape, **drawn) + outliers).to(torch.bfloat16)
    q = q[:, :queries]
    exact = torch.cat([reference.attention(rows, k, v)[0] for rows in q.split(256, dim=1)], dim=1)
    error = (attend(q, k, v, precision) - exact).square().mean().sqrt().item()
    print(f"outlier test, {precision}: RMSE {error:.2e}")
    assert error <= allowed
    if precision == "int8":  # nearly all its error is that of V's rounding
        of_v = onchip.attention(q, k, (8 * v).to(torch.float8_e4m3fn).to(v.dtype) / 8)
        floor = (of_v - exact).square().mean().sqrt().item()
        print(f"outlier test, only V in E4M3: RMSE {floor:.2e}")
        assert error <= 1.1 * floor
