import pytest
import torch

import catalogue
import onchip
from catalogue import each
from checks import assert_same_bits, check_forward, dropout_mask
from problems import Problem

SHAPE = (2, 256, 4, 128)


@each(catalogue.DROPOUT)
def test_matches_the_reference_with_the_cpu_mask(problem, device):
    q, k, v, options = problem.make(device)
    check_forward(q, k, v, **options)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_drops_the_asked_share(rate, device):
    keep = dropout_mask(SHAPE, SHAPE, device=device, dropout=rate, dropout_seed=1)
    assert 1 - keep.double().mean().item() == pytest.approx(rate, abs=0.004)


def test_keeps_the_expected_value(device):
    q, k, v, _ = Problem(512).make(device)
    out = onchip.attention(q.zero_(), k, v.fill_(1), dropout=0.1, dropout_seed=1)
    assert out.double().mean().item() == pytest.approx(1, abs=0.002)


def test_elements_are_independent(device):
    keep, *others = (
        dropout_mask(SHAPE, SHAPE, device=device, dropout=0.5, dropout_seed=seed) for seed in (1, 2, 1 + 2**32)
    )
    others += [keep.roll(shift, side) for side in range(4) for shift in (1, 2, 8, 16, 64) if shift < SHAPE[side]]
    others.append(keep.transpose(1, 3))
    agreement = torch.stack([(keep == other).double().mean() for other in others])
    torch.testing.assert_close(agreement, torch.full_like(agreement, 0.5), atol=0.006, rtol=0)


def test_packed_sequences_get_different_masks(device):
    q, k, _, options = Problem((128, 128)).make(device)
    keep = dropout_mask(q.shape, k.shape, device=device, dropout=0.5, dropout_seed=1, **options)[..., :128]
    assert (keep[:128] == keep[128:]).double().mean().item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("seed", [7, 2**63 + 5])
def test_a_seed_tensor_equals_its_number(seed, device):
    q, k, v, _ = Problem().make(device)
    tensor = torch.tensor([seed if seed < 2**63 else seed - 2**64], device=device)
    results = (onchip.attention(q, k, v, dropout=0.25, dropout_seed=form) for form in (seed, tensor))
    assert_same_bits(*results)


def test_follows_pytorchs_generator(device):
    q, k, v, _ = Problem().make(device)
    torch.manual_seed(3)
    first, second = (onchip.attention(q, k, v, dropout=0.25) for _ in range(2))
    torch.manual_seed(3)
    onchip.attention(q, k, v)  # draws nothing
    assert_same_bits(onchip.attention(q, k, v, dropout=0.25), first)
    assert not first.equal(second)
