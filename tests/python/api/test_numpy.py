import ml_dtypes
import numpy as np
import pytest
import torch

import onchip
from problems import Problem
from processes import run_python


def as_array(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return tensor.float().numpy().astype(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


@pytest.fixture
def qkv():
    return np.random.default_rng(0).standard_normal((3, 2, 40, 2, 16), dtype=np.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_arrays_give_what_tensors_give(dtype):
    problem = Problem((30, 70), dim=24, v_dim=8, dtype=dtype, causal=True, alibi="head", sinks=True, dropout=0.25)
    *inputs, options = problem.make("cpu")
    arrays = {name: as_array(value) for name, value in options.items()}
    results = onchip.attention(*map(as_array, inputs), return_lse=True, **arrays)
    for actual, expected in zip(results, onchip.attention(*inputs, return_lse=True, **options), strict=True):
        assert type(actual) is np.ndarray
        np.testing.assert_array_equal(actual, as_array(expected), strict=True)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def field_of_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda array: np.flip(np.flip(array).copy()), id="negative_strides"),
        pytest.param(lambda array: np.broadcast_to(array, array.shape), id="read_only"),
        pytest.param(lambda array: array.astype(">f4"), id="byte_swapped"),
        np.asfortranarray,
        misaligned,
        field_of_records,
    ],
)
def test_layouts(view, qkv):
    np.testing.assert_array_equal(onchip.attention(*map(view, qkv)), onchip.attention(*qkv), strict=True)


def test_out(qkv):
    out = np.flip(np.full_like(qkv[0], np.nan))
    assert onchip.attention(*qkv, out=out) is out
    np.testing.assert_array_equal(out, onchip.attention(*qkv))
    with pytest.raises(ValueError, match="out is misaligned"):
        onchip.attention(*qkv, out=field_of_records(out))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        onchip.attention(*qkv, out=out)


def test_side_inputs_in_numpys_default_types(qkv):
    loose = {"sinks": np.array([0.5, 2]), "alibi_slopes": np.array([0.25, 0.5], ml_dtypes.bfloat16)}
    strict = {name: array.astype(np.float32) for name, array in loose.items()}
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        loose[name] = np.array([0, 9, 40])
        strict[name] = loose[name].astype(np.int32)
    np.testing.assert_array_equal(onchip.attention(*qkv[:, 0], **loose), onchip.attention(*qkv[:, 0], **strict))
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        onchip.attention(*qkv[:, 0], **loose | {"cu_seqlens_k": np.array([0, 9, 2**32 + 40])})


def test_dropout_follows_numpys_generator(qkv):
    np.random.seed(0)
    first, second = (onchip.attention(*qkv, dropout=0.5) for _ in range(2))
    np.random.seed(0)
    np.testing.assert_array_equal(onchip.attention(*qkv, dropout=0.5), first)
    assert (first != second).any()


def test_float64_and_mixed_kinds_are_refused(qkv):
    q, k, v = qkv
    with pytest.raises(TypeError, match="q has type float64"):
        onchip.attention(*qkv.astype(np.float64))
    with pytest.raises(TypeError, match="k is a Tensor; expected a NumPy array"):
        onchip.attention(q, torch.from_numpy(k), v)
    with pytest.raises(TypeError, match="v is a ndarray; expected a PyTorch tensor"):
        onchip.attention(torch.from_numpy(q), torch.from_numpy(k), v)


def test_pytorch_is_never_imported():
    script = """
import sys, numpy, onchip, onchip._info, onchip._precompile
q = numpy.ones((1, 4, 1, 8), numpy.float32)
out, lse = onchip.attention(q, q, q, return_lse=True)
onchip.merge([out], [lse])
try:
    onchip.attention([1], q, q)
except TypeError:
    print("torch" in sys.modules)
"""
    assert run_python("-c", script).strip() == "False"
