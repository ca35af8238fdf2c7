"""Plain E4M3 tensors with descales, through FlashAttention-3's interface."""

import math
from unittest.mock import Mock

import pytest
import torch

import onchip
import reference
from checks import assert_attention, assert_same_bits
from onchip._torch.precision import has_fp8
from onchip.compat.fa3 import flash_attn_func, flash_attn_varlen_func
from problems import offsets, randn

E4M3 = torch.float8_e4m3fn
LONG = 131_072


def quantized(tensor, kv_heads):
    """Gives the E4M3 tensor, its descales and the values that they stand for."""
    groups = tensor.float().unflatten(2, (kv_heads, -1))
    descale = groups.abs().amax((1, 3, 4), keepdim=True).clamp(min=1e-6) / 448
    stored = (groups / descale).to(E4M3)
    return stored.flatten(2, 3), descale.flatten(1), (stored.double() * descale).flatten(2, 3)


def operands(q, k, v):
    stored, descales, values = zip(*(quantized(tensor, k.shape[2]) for tensor in (q, k, v)), strict=True)
    return stored, dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)), values


def rounds_p(out):
    return out.is_cuda and has_fp8(out) and out.shape[-1] <= 256 and out.shape[-1] % 2 == 0


def assert_close(out, values, **options):
    """In FP8 a GPU rounds each probability by up to 2^-4, half a step of E4M3, and random values do not add that up."""
    exact, _ = reference.attention(*values, **options)
    assert out.dtype == torch.bfloat16
    assert ((out - exact).norm(dim=(1, 3)) <= (2**-7 + 2**-4 * rounds_p(out)) * exact.norm(dim=(1, 3))).all()


@pytest.mark.parametrize("dim", [128, 272, 33])  # FP8 takes no wide or odd heads, which run in 16 bits
def test_each_sequence_and_kv_head_has_its_descales(dim, device):
    sizes = torch.tensor([[1e-3, 1.0], [30.0, 0.2]], device=device)[:, None, :, None]
    q = randn(2, 40, 4, dim, seed=0, device=device) / sizes.repeat_interleave(2, dim=2)
    k, v = randn(2, 2, 70, 2, dim, seed=1, device=device) * sizes
    stored, descales, values = operands(q, k, v)
    assert_close(flash_attn_func(*stored, causal=True, **descales), values, causal=True)
    packing = (offsets([40, 40], device), offsets([70, 70], device), 40, 70)
    out = flash_attn_varlen_func(*(tensor.flatten(0, 1) for tensor in stored), *packing, **descales)
    assert_close(out.unflatten(0, (2, 40)), values)
    used = torch.tensor([50, 50], dtype=torch.int32, device=device)
    out = flash_attn_varlen_func(*(tensor.flatten(0, 1) for tensor in stored), *packing, seqused_k=used, **descales)
    assert_close(out.unflatten(0, (2, 40)), (values[0], values[1][:, :50], values[2][:, :50]))


@pytest.mark.hopper
def test_a_call_is_the_librarys_alone(device):
    stored, descales, _ = operands(*randn(3, 2, 40, 2, 128, seed=0, device=device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = flash_attn_func(*stored, **descales)
    operators = {event.name for event in profile.events() if "aten::" in event.name and "empty" not in event.name}
    assert operators <= {"aten::fill_"}  # the tests fill new memory with NaN
    assert_same_bits(out, onchip.attention(*stored, **descales))


@pytest.mark.parametrize("wanted", [False, True])
def test_the_lse_which_costs_time_is_computed_only_where_it_is_wanted(wanted, device, monkeypatch):
    stored, descales, _ = operands(*randn(3, 2, 40, 2, 128, seed=0, device=device))
    attention = Mock(wraps=onchip.attention)
    monkeypatch.setattr(onchip, "attention", attention)
    flash_attn_func(*stored, **descales, return_attn_probs=wanted)
    assert attention.call_args.kwargs.get("return_lse", False) == (wanted or not has_fp8(stored[0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dim", [128, 288], ids=["in FP8", "in 16 bits"])
def test_compiled(dim, device):
    stored, descales, _ = operands(*randn(3, 2, 40, 2, dim, seed=0, device=device))
    del descales["q_descale"]
    compiled = torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*stored, **descales), flash_attn_func(*stored, **descales))


def test_descales_may_be_absent_or_of_stride_0(device):
    stored = randn(3, 2, 40, 2, 128, seed=0, device=device).to(E4M3)
    half = torch.tensor(0.5, device=device).expand(2, 2)
    for descale, scale in ((None, 1 / math.sqrt(128)), (half, 0.5 / math.sqrt(128))):
        out = flash_attn_func(*stored, k_descale=descale)
        assert_close(out, stored.double(), scale=scale)
        if not rounds_p(out):
            assert_attention(out, *stored.bfloat16(), scale=scale)


def long_inputs(device):
    dim = 128 if device == "cuda" else 16
    return torch.zeros(1, 4, 1, dim, device=device), torch.zeros(1, LONG, 1, dim, device=device)


def test_a_flat_softmax_over_many_keys_gives_the_mean(device):
    q, k = long_inputs(device)
    v = 1 + torch.rand(k.shape, generator=torch.Generator().manual_seed(0)).to(device)
    stored, descales, _ = operands(q, k, v)
    out = flash_attn_func(*stored, num_splits=1, **descales)
    torch.testing.assert_close(out.float(), v.mean(1, keepdim=True).expand(out.shape), rtol=0.01, atol=0)


@pytest.mark.parametrize("place", [0, -1])
def test_small_probabilities_are_not_flushed(place, device):
    q, k = long_inputs(device)
    v = torch.ones_like(k)
    q[..., 0], k[:, place, :, 0], v[:, place] = 1, 13, 0
    stored, descales, _ = operands(q, k, v)
    out = flash_attn_func(*stored, softmax_scale=1.0, **descales).float()
    torch.testing.assert_close(out, torch.full_like(out, (LONG - 1) / (LONG - 1 + math.exp(13))), rtol=0.05, atol=0)


@pytest.mark.parametrize("trouble", ["zeros", "outlier", "offset"])
def test_uneven_values(trouble, device):
    q, k, v = randn(3, 1, 200, 1, 128, seed=0, device=device)
    if trouble == "zeros":
        q[:, :128] = k[:, :128] = v[:, :128] = 0
    elif trouble == "outlier":
        k[0, 7, 0, 3] = v[0, 150, 0, 5] = 1e4
    else:
        k[..., 3] += 100
    stored, descales, values = operands(q, k, v)
    assert_close(flash_attn_func(*stored, **descales), values)


def test_refusals():
    stored, descales, _ = operands(*randn(3, 2, 8, 2, 16, seed=0))
    with pytest.raises(ValueError, match="k_descale"):
        flash_attn_func(*stored, k_descale=torch.ones(2))
    with pytest.raises(ValueError, match="one type"):
        flash_attn_func(stored[0], stored[1].bfloat16(), stored[2])
    expected = flash_attn_func(*stored, **descales)
    out = flash_attn_func(stored[0].requires_grad_(), *stored[1:], **descales)
    assert out.equal(expected)
    with pytest.raises(NotImplementedError, match="no gradients"):
        out.sum().backward()
