"""Quantised operands: the ways to pass them, and the mistakes that they invite."""

import ml_dtypes
import numpy as np
import pytest
import torch

import onchip
from catalogue import each
from checks import assert_same_bits
from layouts import LAYOUTS
from problems import Problem

DENSE, PACKED = Problem(20, 200, causal=True), Problem((30, 70), (100, 131), causal=True)


def in_two_steps(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    operands = onchip.quantize(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return onchip.attention(*operands, **options)


@each([DENSE, PACKED])
def test_precision_does_both_steps(problem, device):
    q, k, v, options = problem.make(device)
    out = onchip.attention(q, k, v, precision="fp8", **options)
    assert_same_bits(out, in_two_steps(q, k, v, **options))
    assert not out.equal(onchip.attention(q, k, v, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, device):
    *tensors, options = DENSE.make(device)
    laid_out = [LAYOUTS[layout](tensor) for tensor in tensors]
    expected = in_two_steps(*tensors, **options)
    assert_same_bits(in_two_steps(*laid_out, **options), expected)
    assert_same_bits(onchip.attention(*laid_out, precision="fp8", **options), expected)


def test_operands_are_copies_that_serve_many_calls(device):
    q, k, v, options = PACKED.make(device)
    expected = in_two_steps(q, k, v, **options)
    operands = onchip.quantize(q, k, v, cu_seqlens_q=options["cu_seqlens_q"], cu_seqlens_k=options["cu_seqlens_k"])
    assert [(operand.shape, operand.dtype) for operand in operands] == [(x.shape, x.dtype) for x in (q, k, v)]
    for tensor in (q, k, v):
        tensor.fill_(torch.nan)
    assert_same_bits(onchip.attention(*operands, causal=True), expected)
    wide = onchip.attention(*operands, out=torch.full(q.shape, torch.nan, device=device), **options)
    assert_same_bits(wide.to(q.dtype), expected)


def test_autocast_applies_as_in_attention(device):
    q, k, v, options = DENSE.make(device)
    with torch.autocast(device, torch.bfloat16):
        out = in_two_steps(q.float(), k.float(), v.float(), **options)
    assert_same_bits(out, in_two_steps(q, k, v, **options))


@each([DENSE, PACKED])
def test_numpy(problem):
    *tensors, options = problem.make("cpu")
    arrays = [tensor.float().numpy().astype(ml_dtypes.bfloat16) for tensor in tensors]
    out = in_two_steps(*arrays, **{name: x.numpy() if torch.is_tensor(x) else x for name, x in options.items()})
    assert out.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(out.astype(np.float32), in_two_steps(*tensors, **options).float().numpy())


def fp8(q, **options):
    return onchip.attention(q, q, q, precision="fp8", **options)


# A call on q [2, 10, 4, 128] and the operands made from three of it; the error; words that it must hold.
MISTAKES = {
    "plain k": (lambda q, made: onchip.attention(made[0], q, made[2]), TypeError, "k is a Tensor.*quantize"),
    "plain q": (lambda q, made: onchip.attention(q, *made[1:]), TypeError, "k is a QuantizedOperand"),
    "order": (lambda q, made: onchip.attention(made[0], made[2], made[1]), ValueError, "k is a quantised v"),
    "two calls": (
        lambda q, made: onchip.attention(*made[:2], onchip.quantize(q, q, q)[2]),
        ValueError,
        "v and q come from different calls",
    ),
    "late offsets": (lambda q, made: onchip.attention(*made, cu_seqlens_q=q), ValueError, "cu_seqlens_q.*quantize"),
    "twice": (lambda q, made: onchip.quantize(*made), TypeError, "q is a QuantizedOperand"),
    "E4M3": (lambda q, made: onchip.attention(*[q.to(torch.float8_e4m3fn)] * 3), TypeError, "quantize.*compat.fa3"),
    "precision": (lambda q, made: onchip.attention(q, q, q, precision="fp4"), ValueError, "precision is 'fp4'"),
    "shapes": (lambda q, made: onchip.quantize(q, q[:, :7], q), ValueError, "v.*10"),
    "dropout": (lambda q, made: onchip.attention(*made, dropout=0.1), ValueError, "dropout"),
    "mask": (lambda q, made: fp8(q, mask=q[0, :, 0, :10] > 0), ValueError, "mask"),
    "bias": (lambda q, made: onchip.attention(*made, bias=q[0, :, 0, :10]), ValueError, "bias"),
    "gradient": (lambda q, made: fp8(q.requires_grad_()), NotImplementedError, "FP8.*no gradients"),
    "gradient of quantize": (
        lambda q, made: onchip.quantize(q.requires_grad_(), q, q),
        NotImplementedError,
        "quantize has no gradients",
    ),
    "gradient of sinks": (
        lambda q, made: onchip.attention(*made, sinks=q.new_zeros(4, requires_grad=True)),
        NotImplementedError,
        "FP8.*no gradients",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_named(mistake, device):
    call, error, words = MISTAKES[mistake]
    q = Problem(10).make(device)[0].clone()
    made = onchip.quantize(q, q, q)
    with pytest.raises(error, match=words):
        call(q, made)


def test_no_grad_lets_parameters_through(device):
    q = Problem(10).make(device)[0].clone()
    expected = fp8(q)
    with torch.no_grad():
        assert_same_bits(fp8(q.requires_grad_()), expected)


@pytest.mark.gpu
def test_a_graph_follows_new_values_and_offsets():
    q, k, v, options = PACKED.make("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = in_two_steps(q, k, v, **options), onchip.attention(q, k, v, precision="fp8", **options)
    for boundary in (10, 99):
        v.mul_(3)
        options["cu_seqlens_q"][1] = options["cu_seqlens_k"][1] = boundary
        graph.replay()
        for out in outs:
            assert_same_bits(out, in_two_steps(q, k, v, **options))
