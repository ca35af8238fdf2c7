"""Rows whose LSE is too large for float32 to give their weights back."""

import pytest
import torch

import onchip
import reference
from catalogue import each
from checks import assert_close, check_forward, gradients, relative_error
from problems import Problem, randn


def seeds_for(q, v):
    return {"out": randn(*q.shape[:-1], v.shape[-1], seed=1, device=q.device, dtype=q.dtype)}


def found_and_exact(q, k, v, wanted, **options):
    seeds = seeds_for(q, v)
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), seeds, wanted, **options)
    return gradients(onchip.attention, q, k, v, seeds, wanted, return_lse=True, **options), exact


@pytest.mark.parametrize("factor", [256, 32_768])
@each(
    [
        Problem(150, 333, small=True),
        Problem(150, 333, dim=64, causal=True),
        Problem(150, 333, dim=256, v_dim=64),
        Problem(150, 333, dim=512, causal=True),
        Problem(150, 333, dim=448, sinks=True),
        Problem(150, 333, dim=46, window=(90, 0), dtype=torch.float16),
        Problem(150, 333, scale=-0.1),
        Problem(150, 333, alibi="head", sinks=True),
        Problem((70, 5, 0, 90), (200, 40, 3, 90), margins=(3, 2), causal=True),
    ]
)
def test_a_diverging_run(problem, factor, device):
    q, k, v, options = problem.make(device)
    factor = min(factor, 4_096) if q.dtype == torch.float16 else factor
    found, exact = found_and_exact(q * factor, k * factor, v, ("q", "k", "v"), **options)
    assert relative_error(found["v"], exact["v"]) < 0.02
    assert all(gradient.isfinite().all() for gradient in found.values())


def test_equal_keys_share_a_huge_score(device):
    q, k, v, _ = Problem(100, 300).make(device)
    k[:, 100:] = k[:, :100].repeat(1, 2, 1, 1)
    found, exact = found_and_exact(q * 32_768, k * 32_768, v, ("v",))
    assert relative_error(found["v"], exact["v"]) < 0.02


@pytest.mark.small
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", [{}, {"causal": True}, {"softcap": 2.0}, {"dim": 256}], ids=str)
def test_a_loss_on_rows_that_hold_only_the_lowest_bias(kind, dtype, device):
    """The bias swallows their scores. So their weights are equal, but still have the softmax's derivative."""
    q, k, v, options = Problem(150, 300, **kind).make(device)
    padded = (torch.arange(150, device=device) < 70)[:, None]
    bias = torch.where(padded, torch.finfo(dtype).min, randn(150, 300, seed=2, device=device, dtype=dtype))
    seeds = seeds_for(q, v)
    found = gradients(onchip.attention, q, k, v, seeds, ("q", "k", "v", "bias"), bias=bias, return_lse=True, **options)

    # The same weights and derivatives from a bias that cancels the scores, to which float64 is equal.
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double().repeat_interleave(2, dim=2)) * q.shape[-1] ** -0.5
    scores = 2 * torch.tanh(scores / 2) if "softcap" in kind else scores
    inputs = (tensor.double() for tensor in (q, k, v))
    exact = gradients(reference.attention, *inputs, seeds, found, bias=torch.where(padded, -scores, bias), **options)
    exact["bias"] = exact["bias"].sum((0, 1))
    assert {name: error for name in found if not (error := relative_error(found[name], exact[name])) < 0.01} == {}


@pytest.mark.parametrize("level", [-1e5, 1e5])
def test_a_large_bias_that_leaves_the_scores_some_bits(level, device):
    q, k, v, _ = Problem(150, 300).make(device)
    found, exact = found_and_exact(q, k, v, ("q", "k", "v"), bias=torch.full((150, 300), level, device=device))
    assert max(relative_error(found[name], exact[name]) for name in found) < 0.01


@pytest.mark.parametrize("softcap", [1e-30, 1e15, 3e38])
def test_any_softcap(softcap, device):
    q, k, v, _ = Problem(70, 300).make(device)
    out, _ = check_forward(q, k, v, softcap=softcap)
    if softcap > 1:
        assert_close("out", out, onchip.attention(q, k, v), 0.01)
