"""The GPU keeps K's mean out of dQ's error by a centre, which it estimates from a sample of each head's keys."""

import pytest
import torch

import onchip
from catalogue import each
from checks import assert_same_bits, gradients, relative_error
from means import d_q_by_shards, errors, seeds_for
from problems import Problem, randn

pytestmark = pytest.mark.gpu

CAUSAL = Problem(512, batch=1, causal=True)
MOST_ERROR = 0.05  # without a centre it is 0.3 to 1.6


def d_q_of(q, k, v, **options):
    return gradients(onchip.attention, q, k, v, seeds_for(q, v), return_lse=True, **options)["q"]


@each(
    [
        CAUSAL,
        Problem(301, 500, small=True),
        Problem(1, 700, heads=16),
        Problem(7, causal=True, small=True),
        Problem(301, dim=64, causal=True),
        Problem(301, dim=46, v_dim=72, window=(200, 0)),
        Problem(301, dim=64, window=(200, 0)),
        Problem(301, dim=192, v_dim=128, causal=True, small=True),
        Problem(301, dim=256, causal=True, small=True),
        Problem(301, dim=512, causal=True, small=True),
        Problem(301, dim=384, sinks=True),
        Problem(301, dtype=torch.float16),
        Problem(301, alibi="head", sinks=True),
        Problem(301, dim=256, sinks=True),
        Problem(301, dropout=0.1),
        Problem((70, 0, 301), (200, 30, 301), causal=True),
        Problem((70, 0, 301), (200, 30, 301), dim=256, causal=True),
    ]
)
@pytest.mark.parametrize("through_lse", [False, True])
def test_a_mean_of_8(problem, through_lse):
    q, k, v, options = problem.make("cuda")
    seeds = seeds_for(q, v)
    if problem.sinks:
        options["sinks"] -= 6  # a larger share would give dQ a true part along K's mean that hides the error
    if through_lse:
        seeds["lse"] = 0.1 * randn(*q.shape[:-1], seed=2, device="cuda", dtype=torch.float32).mT
    error = errors(q, k + 8, v + 8, seeds, wanted=("q",), **options)["q"]
    print(f"{problem}: dQ is {error:.1%} off")
    assert error < MOST_ERROR


@pytest.mark.parametrize("dim", [128, 256])
def test_each_head_has_its_own_centre(dim):
    q, k, v, options = Problem(301, dim=dim, heads=6, kv_heads=3, causal=True).make("cuda")
    means = 8 * randn(2, 1, 3, dim, seed=3, device="cuda")
    means[0, :, 1] = 0
    assert errors(q, k + means, v + 8, wanted=("q",), **options)["q"] < MOST_ERROR


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("poison", [torch.nan, 0, 1e4])
def test_padding_does_not_move_the_centre(kind, poison):
    q, k, v, _ = CAUSAL.make("cuda")
    k, v = k + 8, v + 8
    kept = torch.arange(512, device="cuda") < 200
    hidden = kept if kind == "mask" else torch.where(kept, 0, -torch.inf).to(q.dtype)
    options = {kind: hidden.expand(512, 512), "deterministic": True}
    assert errors(q, k, v, wanted=("q",), **options)["q"] < MOST_ERROR
    expected = d_q_of(q, k, v, **options)
    k[:, ~kept] = poison
    assert_same_bits(d_q_of(q, k, v, **options), expected)


@pytest.mark.parametrize("later", [slice(500, None), slice(256, None)], ids=["few", "half"])
def test_huge_later_keys_do_not_spoil_earlier_rows(later):
    q, k, v, options = CAUSAL.make("cuda")
    expected = d_q_of(q, k, v, **options)
    k[:, later] = 1e4
    assert relative_error(d_q_of(q, k, v, **options)[:, :256], expected[:, :256]) < 0.01


def test_centring_cannot_overflow_float16():
    q, k, v, _ = Problem(300, dtype=torch.float16).make("cuda")
    k, kept = k + 64, torch.arange(300, device="cuda") < 290
    k[:, ~kept] = torch.finfo(k.dtype).min
    assert errors(q, k, v, wanted=("q",), mask=kept.expand(300, 300))["q"] < 0.01


@pytest.mark.parametrize("dim", [128, 192, 256])
def test_centred_gradients_are_deterministic(dim):
    q, k, v, options = Problem(1500, dim=dim, causal=True).make("cuda")
    first, *others = (d_q_of(q, k + 8, v + 8, deterministic=True, **options) for _ in range(4))
    for other in others:
        assert_same_bits(other, first)


def test_a_shard_of_the_keys_gets_its_own_share():
    """Its dS may have any sum, so a centre would take a true part out."""
    q, k, v, _ = Problem(100, 300).make("cuda")
    shards, d_out = [slice(0, 200), slice(200, 300)], seeds_for(q, v)["out"]
    found, _ = d_q_by_shards(q, k + 8, v, d_out, shards)
    _, expected = d_q_by_shards(q.cpu(), k.cpu() + 8, v.cpu(), d_out.cpu(), shards)
    for part, own in zip(found, expected, strict=True):
        assert relative_error(part.cpu(), own) < 0.02
