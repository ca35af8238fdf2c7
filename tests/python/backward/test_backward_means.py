"""Keys and values with a mean, which multiplies whatever the rounding of the output leaves in a row's sum of dS."""

import pytest
import torch

import onchip
import reference
from catalogue import each
from checks import assert_same_bits, gradients, relative_error
from means import d_q_by_shards, errors, seeds_for
from problems import Problem, randn

pytestmark = pytest.mark.parametrize("device", ["cpu"])

CAUSAL = Problem(512, batch=1, causal=True)


@pytest.mark.parametrize("mean", [2, 8])
def test_a_mean_in_every_channel(mean, device):
    q, k, v, options = CAUSAL.make(device)
    bias = randn(512, 512, seed=2, device=device)
    found = errors(q, k + mean, v + mean, bias=bias, **options)
    assert found["q"] < 0.003
    assert max(found.values()) < 0.02


@each(
    [
        Problem(300, 500),
        Problem(1, 700, heads=16),
        Problem(300, dim=46, v_dim=72, window=(200, 0)),
        Problem(300, causal=True, peak=4.0),
        Problem(300, softcap=20.0),
        Problem(300, alibi="head", sinks=True),
        Problem(300, dropout=0.1),
        Problem((70, 0, 300), (200, 30, 300), causal=True),
    ]
)
@pytest.mark.parametrize("through_lse", [False, True])
def test_options(problem, through_lse, device):
    q, k, v, options = problem.make(device)
    seeds = seeds_for(q, v)
    if problem.sinks:
        options["sinks"] -= 6  # a larger share would give dQ a true part along K's mean that hides the error
    if through_lse:
        seeds["lse"] = 0.1 * randn(*q.shape[:-1], seed=2, device=device, dtype=torch.float32).mT
    assert errors(q, k + 8, v + 8, seeds, wanted=("q",), **options)["q"] < 0.003


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("unbiased", [[], [0], range(40), range(0, 512, 2)], ids=str)
def test_a_large_bias_in_four_channels_that_some_keys_lack(unbiased, dtype, device):
    q, k, v, options = Problem(512, batch=1, causal=True, dtype=dtype).make(device)
    biased = k.clone()
    biased[..., :4] += 200
    biased[:, unbiased] = k[:, unbiased]
    assert errors(q, biased, v + 8, **options)["q"] < torch.finfo(dtype).eps


def test_keys_that_a_row_does_not_see_leave_its_bits(device):
    q, k, v, options = CAUSAL.make(device)
    k, v = k + 8, v + 8
    keys = torch.arange(512, device=device)
    options["mask"] = ((keys >= 5) & (keys != 200)).expand(512, 512)
    assert errors(q, k, v, **options)["q"] < 0.003
    expected = gradients(onchip.attention, q, k, v, seeds_for(q, v), return_lse=True, **options)["q"]
    for poison in (torch.nan, 1e4):
        for tensor in (k, v):
            tensor[:, ~options["mask"][0] | (keys >= 400)] = poison
        found = gradients(onchip.attention, q, k, v, seeds_for(q, v), return_lse=True, **options)["q"]
        assert_same_bits(found[:, :400], expected[:, :400])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rows_without_a_mean_skip_the_correction(dtype, device):
    q, k, v, _ = Problem(512, batch=1, dtype=dtype).make(device)
    (found,), (plain,) = d_q_by_shards(q, k, v, seeds_for(q, v)["out"], [slice(None)])
    assert (found != plain).any(-1).float().mean() < 0.001


def test_scattered_rows_keep_their_own_masks(device):
    """Rows with no gradient need no correction, so those that get it are not neighbours."""
    q, k, v, _ = Problem(200, batch=1, heads=4, kv_heads=1).make(device)
    k, v, seeds = k + 8, v + 8, seeds_for(q, v)
    seeds["out"][randn(1, 200, 4, seed=3, device=device) < 0.5] = 0
    mask = (torch.arange(200) < torch.tensor([200, 20, 100, 150]).view(1, 4, 1, 1)).expand(1, 4, 200, 200)
    assert errors(q, k, v, seeds, wanted=("q",), mask=mask)["q"] < 0.003
    plain, prepared = (
        gradients(onchip.attention, q, k, v, seeds, return_lse=True, mask=given)["q"]
        for given in (mask, onchip.prepare_mask(mask))
    )
    assert_same_bits(prepared, plain)


@pytest.mark.parametrize("huge_values", [False, True])
def test_only_whole_rows_are_corrected(huge_values, device):
    """The same `out` in float32 is never corrected, and so gives each shard's own gradient."""
    q, k, v, _ = Problem(100, 300).make(device)
    k, v, d_out = k + 8, v + 8, seeds_for(q, v)["out"]
    if huge_values:
        # The last key gets a probability near 1e-8, and yet as much of the output as all others.
        q[..., 0], k[:, -1], v[:, -1] = 16, 8, 1e9
        k[:, -1, :, 0] = 0
        k[..., 1:] += 56  # that key makes dQ large, so only a large mean calls for the correction
        d_out = d_out.abs()
    shards = [slice(0, 299), slice(299, 300), slice(0, 300)]
    (*parts, whole), (*plain_parts, plain_whole) = d_q_by_shards(q, k, v, d_out, shards)
    for part, plain in zip(parts, plain_parts, strict=True):
        assert_same_bits(part, plain)
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), {"out": d_out})["q"]
    assert relative_error(whole, exact) < relative_error(plain_whole, exact) / 2
