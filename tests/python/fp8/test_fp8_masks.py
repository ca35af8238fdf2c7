"""Dense masks in 8 bits."""

import pytest
import torch

import masks
import onchip
import reference
from checks import assert_same_bits, check_eight_bits, relative_error
from problems import Problem

# Keys that the quantiser does not sample, in the second block.
ALL_BUT_FOUR = [*range(17), *range(21, 400)]


@pytest.mark.parametrize("pattern", [masks.scattered, masks.documents, masks.one_key_a_row, masks.all_but_one])
@pytest.mark.parametrize("causal", [False, True])
def test_matches_the_reference(pattern, causal, precision, device):
    q, k, v, options = Problem(150, 411, heads=2, causal=causal).make(device)
    check_eight_bits(q, k, v, precision, mask=pattern((2, 2, 150, 411)).to(device), **options)


@pytest.mark.small
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 1e30, 100, 0])
@pytest.mark.parametrize("hidden", [slice(130), slice(270, None), slice(150, 170), slice(1, None, 2), ALL_BUT_FOUR])
def test_hidden_keys_may_hold_anything(hidden, junk, precision, device):
    q, k, v, _ = Problem(400, batch=1, heads=2).make(device)
    mask = torch.ones(1, 1, 1, 400, dtype=torch.bool, device=device)
    mask[..., hidden] = False
    exact, exact_lse = reference.attention(q, k, v, mask=mask)
    before = onchip.attention(q, k, v, mask=mask, precision=precision)
    k[:, hidden], v[:, hidden] = junk, junk
    out, lse = onchip.attention(q, k, v, mask=mask, precision=precision, return_lse=True)
    assert relative_error(out, exact) <= 1.25 * relative_error(before, exact) < 0.09
    assert (lse - exact_lse).abs().max() < 0.15


def test_rows_without_keys_are_zeros_and_leave_the_others_alone(precision, device):
    q, k, v, _ = Problem(100, 2_500, batch=1, heads=2, kv_heads=1).make(device)
    mask = (torch.arange(100, device=device) % 3 != 0).view(1, 1, 100, 1)
    out, lse = check_eight_bits(q, k, v, precision, mask=mask, max_multiprocessors=1)
    assert_same_bits(out[:, ::3], torch.zeros_like(out[:, ::3]))
    assert (lse[..., ::3] == -torch.inf).all()
