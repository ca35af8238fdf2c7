"""Masks and biases of the kinds that break attention libraries."""

import pytest
import torch

import onchip
from checks import assert_same_bits, check_backward, check_forward, with_peak_bytes
from masks import as_bias, full_shape, random_bias, scattered
from problems import Problem, randn

KINDS = pytest.mark.parametrize("kind", ["mask", "bias"])


def hiding(kind, mask):
    return {"mask": mask} if kind == "mask" else {"bias": as_bias(mask) + random_bias(mask.shape, mask.device)}


@KINDS
@pytest.mark.parametrize(
    "rows", [slice(5, None, 7), pytest.param(slice(0, 256), marks=pytest.mark.small), slice(None)], ids=str
)
def test_rows_that_keep_nothing(rows, kind, device):
    q, k, v, _ = Problem(270, 150, batch=1, heads=2, kv_heads=1).make(device)
    mask = scattered(full_shape(q, k)).to(device)
    mask[:, :, rows] = False
    out, lse = check_forward(q, k, v, **hiding(kind, mask))
    assert (out[:, rows] == 0).all()
    assert (lse[..., rows] == -torch.inf).all()
    found = check_backward(q, k, v, **hiding(kind, mask))
    assert (found["q"][:, rows] == 0).all()
    if kind == "bias":
        assert (found["bias"][~mask] == 0).all()


@KINDS
@pytest.mark.parametrize("keys", [slice(0, 400), slice(130, 530), slice(120, None)], ids=str)
def test_whole_tiles_of_keys_are_hidden(keys, kind, device):
    q, k, v, _ = Problem(70, 600, batch=1, heads=2, kv_heads=1).make(device)
    mask = torch.ones(full_shape(q, k), dtype=torch.bool, device=device)
    mask[:, 0, :, keys] = False
    mask[:, 1, ::2, keys] = False  # the other rows keep these tiles in use
    check_forward(q, k, v, **hiding(kind, mask))
    check_backward(q, k, v, **hiding(kind, mask))


@KINDS
def test_keys_that_no_row_sees_get_zero_gradients(kind, device):
    q, k, v, _ = Problem(70, 600, batch=1, heads=2, kv_heads=1).make(device)
    seen = (torch.arange(600, device=device) - 330).abs() > 230
    found = check_backward(q, k, v, **hiding(kind, seen[None, None, None]))
    assert (found["k"][:, ~seen] == 0).all()
    assert (found["v"][:, ~seen] == 0).all()


def test_a_mask_hides_any_bias(device):
    q, k, v, _ = Problem(70, 150, batch=1).make(device)
    mask = scattered(full_shape(q, k)).to(device)
    bias = random_bias(mask.shape, device)
    expected = onchip.attention(q, k, v, mask=mask, bias=bias)
    for hidden in (torch.nan, torch.inf):
        assert_same_bits(onchip.attention(q, k, v, mask=mask, bias=bias.masked_fill(~mask, hidden)), expected)


def test_any_byte_but_zero_is_true(device):
    q, k, v, _ = Problem(70, 150, batch=1).make(device)
    mask = scattered(full_shape(q, k)).to(device)
    odd_bytes = (mask * 2 ** (torch.arange(150, device=device) % 8)).to(torch.uint8).view(torch.bool)
    assert_same_bits(onchip.attention(q, k, v, mask=odd_bytes), onchip.attention(q, k, v, mask=mask))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_lowest_finite_bias(dtype, device):
    """Models hide keys with it. Times log2(e) it overflows, yet a row that holds nothing else is the mean of V."""
    q, k, v, _ = Problem(70, 300, batch=1, heads=2, kv_heads=1).make(device)
    mask = scattered(full_shape(q, k)).to(device)
    mask[:, 0, :, :260] = False
    padded = torch.arange(70, device=device) < 9
    bias = as_bias(mask & ~padded[:, None], torch.finfo(dtype).min, dtype)
    check_forward(q, k, v, bias=bias)
    # Padded rows take no part in a loss.
    d_out = randn(*q.shape, seed=1, device=device).masked_fill(padded[:, None, None], 0)
    check_backward(q, k, v, bias=bias, d_out=d_out)


@KINDS
def test_an_expanded_operand_is_not_copied(kind, device):
    """A copy would take 4 GiB or more, for a band that the window keeps narrow."""
    length = 2**16
    q, k, v = randn(3, 1, length, 1, 8 if device == "cpu" else 128, seed=0, device=device)
    (name, row), *_ = hiding(kind, scattered((1, 1, 1, length)).to(device)).items()
    expected = onchip.attention(q, k, v, window=(3, 3), **{name: row})
    expanded = {name: row.expand(1, 1, length, length)}
    out, peak = with_peak_bytes(lambda: onchip.attention(q, k, v, window=(3, 3), **expanded))
    assert_same_bits(out, expected)
    assert peak <= out.nbytes + 2**21


@KINDS
def test_a_row_stride_of_2_to_the_25(kind, device):
    """Offsets pass 2^31 elements. Only the pages that hold the rows are ever touched."""
    q, k, v, _ = Problem(66, 150, batch=1).make(device)
    (name, compact), *_ = hiding(kind, scattered((1, 1, 66, 150)).to(device)).items()
    spread = torch.empty_strided(compact.shape, (0, 0, 2**25, 1), dtype=compact.dtype, device=device).copy_(compact)
    check_forward(q, k, v, **{name: spread})
    check_backward(q, k, v, **{name: spread})


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_sides(batch, q_len, kv_len, device):
    q, k, v, _ = Problem(q_len, kv_len, batch=batch).make(device)
    shape = full_shape(q, k)
    bias = random_bias((1, 4, 1, kv_len), device).requires_grad_()
    out = onchip.attention(q, k, v, mask=scattered(shape).to(device), bias=bias)
    out.sum().backward()
    assert out.shape == q.shape
    assert (out == 0).all()
    assert (bias.grad == 0).all()


@pytest.mark.parametrize(
    ("name", "operand"),
    [
        ("mask", torch.ones(2, 4, 10, 11, dtype=torch.bool)),
        ("mask", torch.ones(2, 2, 10, 12, dtype=torch.bool)),
        ("mask", torch.ones(2, 4, 10, 12)),
        ("bias", torch.ones(3, 4, 10, 12)),
        ("bias", torch.ones(2, 4, 10, 12, dtype=torch.bool)),
    ],
)
def test_an_operand_that_does_not_fit_is_refused_by_name(name, operand, device):
    q, k, v, _ = Problem(10, 12).make(device)
    with pytest.raises(ValueError, match=name):
        onchip.attention(q, k, v, **{name: operand.to(device)})
