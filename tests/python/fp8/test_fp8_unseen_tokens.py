"""In 8 bits, neighbouring tokens share scales and centres. Those that a row does not see must not spoil it."""

import pytest
import torch

import onchip
import reference
from checks import assert_same_bits, check_eight_bits, relative_error
from problems import Problem, randn

REACH = 128  # unseen tokens further away than this leave a row's bits alone

CHANGES = {
    "redrawn": lambda x: randn(*x.shape, seed=9, device=x.device),
    "plus 10": lambda x: x + 10,
    "plus 100": lambda x: x + 100,
    "zeros": torch.zeros_like,
    "times 1e6": lambda x: x * 1e6,
    "times 1e30": lambda x: x * 1e30,
    "growing": lambda x: x * 2.0 ** (torch.arange(x.shape[1], device=x.device) % 40)[:, None, None],
    "NaN": lambda x: x * torch.nan,
    "infinite": lambda x: x * torch.inf,
}
EACH_CHANGE = pytest.mark.parametrize("change", CHANGES)
EACH_TENSOR = pytest.mark.parametrize("name", ["k", "v"])


def assert_unharmed(problem, precision, device, name, change, tokens, rows, near, far, offset=0):
    """`rows` do not see `tokens`; `near` are those that share a block with them, and `far` those out of their reach."""
    q, k, v, options = problem.make(device)
    k[..., 5] += offset
    exact = reference.attention(q, k, v, **options)[0]
    before = onchip.attention(q, k, v, precision=precision, return_lse=True, **options)
    changed = {"k": k, "v": v}[name]
    changed[:, tokens] = CHANGES[change](changed[:, tokens])
    after = onchip.attention(*onchip.quantize(q, k, v, precision=precision), return_lse=True, **options)
    for part in (rows, near):
        errors = [relative_error(out[:, part], exact[:, part]) for out, _ in (before, after)]
        assert errors[1] <= 1.25 * errors[0] < 0.09
    assert_same_bits(after[0][:, far], before[0][:, far], "out")
    assert_same_bits(after[1][..., far], before[1][..., far], "lse")


def small(length, device, **options):
    heads = 8 if device == "cuda" else 2
    return Problem(length, batch=1, heads=heads, kv_heads=heads, **options)


@EACH_CHANGE
@EACH_TENSOR
@pytest.mark.parametrize("cut", [50, 300])
def test_later_tokens(cut, name, change, precision, device):
    rows, near, far = slice(cut), slice(cut - 30, cut), slice(max(cut - REACH, 0))
    assert_unharmed(small(450, device, causal=True), precision, device, name, change, slice(cut, None), rows, near, far)


@EACH_CHANGE
@EACH_TENSOR
def test_tokens_before_the_window(name, change, precision, device):
    rows, near, far = slice(180, None), slice(180, 210), slice(180 + REACH, None)
    assert_unharmed(small(450, device, window=(60, 0)), precision, device, name, change, slice(120), rows, near, far)


@EACH_TENSOR
def test_tokens_of_another_chunk(name, precision, device):
    rows, near, far = slice(200, None), slice(200, 230), slice(400, None)
    assert_unharmed(small(450, device, chunk=200), precision, device, name, "plus 100", slice(200), rows, near, far)


@pytest.mark.parametrize("change", ["plus 10", "zeros", "times 1e6"])
def test_keys_with_an_offset_keep_their_centre(change, precision, device):
    problem = small(450, device, causal=True)
    assert_unharmed(
        problem, precision, device, "k", change, slice(300, None), slice(300), slice(270, 300), slice(172), offset=300
    )


@pytest.mark.gpu
@EACH_TENSOR
@pytest.mark.parametrize("change", ["plus 10", "growing", "NaN"])
@pytest.mark.parametrize("kind", [{}, {"dim": 64}, {"dim": 256}, {"softcap": 2.0}, {"alibi": "head"}], ids=str)
def test_later_tokens_in_long_rows(kind, change, name, precision):
    """Long rows take the tallest tile, which visits blocks that some of its warps do not see."""
    problem = small(4_500, "cuda", causal=True, **kind)
    rows, near, far = slice(4_190), slice(4_150, 4_190), slice(4_190 - REACH)
    assert_unharmed(problem, precision, "cuda", name, change, slice(4_190, None), rows, near, far)


@pytest.mark.small
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "softcap": 2.0, "sinks": True}], ids=str)
def test_unlike_tokens_that_rows_do_see(options, precision, device):
    q, k, v, options = Problem(200, 300, batch=1, **options).make(device)
    k[:, 1:] += 2 * randn(2, 128, seed=3, device=device)
    k[:, 0] *= 0.1
    k[:, 140] *= 1e-5
    v[:, 3::7] *= 1e-4
    check_eight_bits(q, k, v, precision, **options)


@EACH_TENSOR
def test_a_nan_reaches_the_rows_that_see_it(name, precision, device):
    q, k, v, options = Problem(200, batch=1, causal=True).make(device)
    {"k": k, "v": v}[name][:, 150, :, 3] = torch.nan
    out = onchip.attention(q, k, v, precision=precision, **options)
    assert out[:, :150].isfinite().all()
    assert out[:, 150:].isnan().all()
