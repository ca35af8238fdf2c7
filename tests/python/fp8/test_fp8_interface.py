"""Quantised operands and plain E4M3: the ways to pass them, and the mistakes that they invite."""

import ml_dtypes
import numpy as np
import pytest
import torch

import onchip
from catalogue import each
from checks import assert_same_bits, relative_error
from layouts import LAYOUTS
from masks import scattered
from problems import Problem

DENSE, PACKED = Problem(20, 200, causal=True), Problem((30, 70), (100, 131), causal=True)


E4M3 = torch.float8_e4m3fn
UNIT = {"q_descale": 1, "k_descale": 1, "v_descale": 1}


def in_two_steps(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, precision="fp8", **options):
    operands = onchip.quantize(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, precision=precision)
    return onchip.attention(*operands, **options)


@each([DENSE, PACKED])
def test_precision_does_both_steps(problem, precision, device):
    q, k, v, options = problem.make(device)
    out = onchip.attention(q, k, v, precision=precision, **options)
    assert_same_bits(out, in_two_steps(q, k, v, precision=precision, **options))
    assert not out.equal(onchip.attention(q, k, v, **options))


def test_int8_is_closer_than_fp8(device):
    q, k, v, options = DENSE.make(device)
    exact = onchip.attention(q, k, v, **options).double()
    fp8, int8 = (relative_error(in_two_steps(q, k, v, precision=name, **options), exact) for name in ("fp8", "int8"))
    assert int8 < fp8


def test_operands_take_their_own_precision_and_either_form_of_mask(precision, device):
    q, k, v, options = DENSE.make(device)
    mask = scattered((20, 200)).to(device)
    out = onchip.attention(q, k, v, mask=mask, precision=precision, **options)
    operands = onchip.quantize(q, k, v, precision=precision)
    assert_same_bits(onchip.attention(*operands, mask=onchip.prepare_mask(mask), precision=precision, **options), out)
    assert relative_error(out, onchip.attention(q, k, v, mask=mask, **options).double()) < 0.1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, precision, device):
    *tensors, options = DENSE.make(device)
    options["precision"] = precision
    laid_out = [LAYOUTS[layout](tensor) for tensor in tensors]
    expected = in_two_steps(*tensors, **options)
    assert_same_bits(in_two_steps(*laid_out, **options), expected)
    assert_same_bits(onchip.attention(*laid_out, **options), expected)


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
def test_numpy(problem, precision):
    *tensors, options = problem.make("cpu")
    options["precision"] = precision
    arrays = [tensor.float().numpy().astype(ml_dtypes.bfloat16) for tensor in tensors]
    out = in_two_steps(*arrays, **{name: x.numpy() if torch.is_tensor(x) else x for name, x in options.items()})
    assert out.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(out.astype(np.float32), in_two_steps(*tensors, **options).float().numpy())


@each([DENSE, PACKED])
def test_descales_may_be_numbers_or_tensors_that_broadcast(problem, device):
    q, k, v, options = problem.make(device)
    stored = [x.to(E4M3) for x in (q, k, v)]
    out = onchip.attention(*stored, q_descale=0.5, k_descale=2, v_descale=4.0, **options)
    assert out.dtype == torch.bfloat16
    assert relative_error(out, 4 * onchip.attention(*(x.bfloat16() for x in stored), **options).double()) < 2**-4
    heads = k.shape[-2]
    shapes = {"q_descale": ((2, heads), 0.5), "k_descale": ((heads,), 2.0), "v_descale": ((2, 1), 4.0)}
    descales = {name: q.new_full(shape, value) for name, (shape, value) in shapes.items()}
    wide = onchip.attention(*stored, out=torch.full(q.shape, torch.nan, device=device), **descales, **options)
    assert_same_bits(wide.bfloat16(), out)


def test_e4m3_rows_need_not_be_aligned(device):
    stored = [x.to(E4M3)[..., 1:41] for x in DENSE.make(device)[:3]]
    exact = onchip.attention(*(x.bfloat16() for x in stored)).double()
    assert relative_error(onchip.attention(*stored, **UNIT), exact) < 2**-4


def test_e4m3_in_numpy_and_under_vmap():
    stored = [x.to(E4M3) for x in DENSE.make("cpu")[:3]]
    descales = {"q_descale": torch.tensor([[0.5], [2.0]]), "k_descale": 1, "v_descale": 3}
    expected = onchip.attention(*stored, **descales)
    arrays = [x.float().numpy().astype(ml_dtypes.float8_e4m3fn) for x in stored]
    out = onchip.attention(*arrays, **descales | {"q_descale": np.array([[0.5], [2.0]])})
    assert out.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(out.astype(np.float32), expected.float().numpy())
    mapped = torch.vmap(lambda of_q: onchip.attention(*stored, **descales | {"q_descale": of_q}))
    assert_same_bits(mapped(torch.stack([torch.ones(2, 1), descales["q_descale"]]))[1], expected)


def e4m3(q, **options):
    return onchip.attention(*[q.to(E4M3)] * 3, **UNIT | options)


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
    "E4M3 alone": (lambda q, made: onchip.attention(*[q.to(E4M3)] * 3), ValueError, "q_descale is missing"),
    "two descales": (lambda q, made: e4m3(q, v_descale=None), ValueError, "v_descale is missing"),
    "descale of 0": (lambda q, made: e4m3(q, k_descale=0), ValueError, "k_descale is 0"),
    "descale's shape": (lambda q, made: e4m3(q, k_descale=q.new_ones(3)), ValueError, "k_descale.*kv_heads"),
    "descale of 16 bits": (lambda q, made: onchip.attention(q, q, q, **UNIT), ValueError, "only float8_e4m3 has"),
    "E4M3 with a precision": (lambda q, made: e4m3(q, precision="fp8"), ValueError, "give no precision"),
    "E4M3 with a mask": (lambda q, made: e4m3(q, mask=q[0, :, 0, :10] > 0), ValueError, "takes no mask"),
    "wide E4M3": (lambda q, made: e4m3(q.repeat(1, 1, 1, 3)), ValueError, "at most 256"),
    "gradient of E4M3": (lambda q, made: e4m3(q.requires_grad_()), NotImplementedError, "8-bit.*no gradients"),
    "other precision": (lambda q, made: onchip.attention(*made, precision="int8"), ValueError, "quantised to FP8"),
    "no precision": (lambda q, made: onchip.quantize(q, q, q, precision=None), ValueError, "precision is None"),
    "precision": (lambda q, made: onchip.attention(q, q, q, precision="fp4"), ValueError, "precision is 'fp4'"),
    "shapes": (lambda q, made: onchip.quantize(q, q[:, :7], q), ValueError, "v.*10"),
    "dropout": (lambda q, made: onchip.attention(*made, dropout=0.1), ValueError, "dropout"),
    "bias": (lambda q, made: onchip.attention(*made, bias=q[0, :, 0, :10]), ValueError, "bias"),
    "gradient": (lambda q, made: fp8(q.requires_grad_()), NotImplementedError, "8-bit.*no gradients"),
    "gradient of quantize": (
        lambda q, made: onchip.quantize(q.requires_grad_(), q, q),
        NotImplementedError,
        "quantize has no gradients",
    ),
    "gradient of sinks": (
        lambda q, made: onchip.attention(*made, sinks=q.new_zeros(4, requires_grad=True)),
        NotImplementedError,
        "8-bit.*no gradients",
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
def test_a_graph_follows_new_values_and_offsets(precision):
    q, k, v, options = PACKED.make("cuda")
    options["precision"] = precision
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = in_two_steps(q, k, v, **options), onchip.attention(q, k, v, **options)
    for boundary in (10, 99):
        v.mul_(3)
        options["cu_seqlens_q"][1] = options["cu_seqlens_k"][1] = boundary
        graph.replay()
        for out in outs:
            assert_same_bits(out, in_two_steps(q, k, v, **options))
