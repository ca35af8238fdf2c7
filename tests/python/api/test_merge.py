import itertools

import numpy as np
import pytest
import torch

import onchip
import reference
from checks import assert_attention, assert_lse, assert_same_bits
from problems import Problem, amid_nan, random_parts


def test_blocks_of_keys_join_to_the_whole(device):
    q, k, v, _ = Problem(150, 700).make(device)
    blocks = [slice(*bounds) for bounds in itertools.pairwise([0, 1, 300, 300, 700])]
    parts = [onchip.attention(q, k[:, block], v[:, block], return_lse=True) for block in blocks]
    out, lse = onchip.merge(*zip(*parts, strict=True))
    assert_attention(out, q, k, v)
    assert_lse(lse, reference.attention(q, k, v)[1], q.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.small), 32, 33, 63, 64, 100])
def test_any_number_of_parts_is_rounded_once(count, dtype, device):
    outs, lses = random_parts(count, device, dtype=dtype)
    out, lse = onchip.merge(outs, lses)
    exact_out, exact_lse = reference.merge(outs, lses)
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), exact_out, atol=2e-5, rtol=torch.finfo(dtype).eps / 2)
    torch.testing.assert_close(lse.double(), exact_lse, atol=2e-5, rtol=0)


@pytest.mark.parametrize("shape", [(37, 3, 46), (1, 1, 1, 1), (2, 5, 2, 256), (0, 5, 2, 8), (0, 2, 8)], ids=str)
def test_shapes_strides_and_mixed_types(shape, device):
    outs, lses = random_parts(3, device, shape)
    parts = [amid_nan(outs[0], heads=1, channels=1), outs[1].half(), outs[2].float()]
    out, lse = onchip.merge(parts, [lses[0].contiguous(), lses[1], lses[2]])
    assert out.dtype == torch.float32
    for actual, exact in zip((out, lse), reference.merge(parts, lses), strict=True):
        torch.testing.assert_close(actual.double(), exact, atol=2e-5, rtol=0)


def test_parts_without_keys_count_for_nothing(device):
    outs, lses = random_parts(2, device)
    lses[0], outs[0] = -torch.inf, 0
    lses[1, ..., :5], outs[1, :, :5] = -torch.inf, 0
    out, lse = onchip.merge(outs, lses)
    assert_same_bits(out, outs[1])
    torch.testing.assert_close(lse, lses[1])


def test_huge_lses_do_not_overflow_and_nan_shows(device):
    outs, lses = random_parts(3, device, dtype=torch.float32)
    lses[:, 0] += 1e4
    lses[:, 1] -= 1e4
    lses[1, 0, 0, 0] = torch.nan
    out, _ = onchip.merge(outs, lses)
    torch.testing.assert_close(out.double(), reference.merge(outs, lses)[0], atol=5e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize("count", [2, 40])
def test_numpy(count):
    outs, lses = random_parts(count, "cpu", dtype=torch.float16)
    for actual, expected in zip(onchip.merge(outs.numpy(), lses.numpy()), onchip.merge(outs, lses), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy(), strict=True)


def test_mismatched_parts_are_refused(device):
    outs, lses = random_parts(2, device)
    with pytest.raises(ValueError, match="outs has 0 parts"):
        onchip.merge([], [])
    with pytest.raises(ValueError, match="outs has 2 parts and lses has 1"):
        onchip.merge(outs, lses[:1])
    with pytest.raises(ValueError, match=r"outs\[1\]"):
        onchip.merge([outs[0], outs[1, :, :5]], lses)
    with pytest.raises(ValueError, match=r"lses\[0\]"):
        onchip.merge(outs, lses.mT)
    with pytest.raises(TypeError, match=r"lses\[1\]"):
        onchip.merge(outs, [lses[0], None])
