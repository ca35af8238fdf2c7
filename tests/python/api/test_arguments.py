"""Conversions of arguments, and errors that name the argument at fault."""

import pytest
import torch

import onchip
from checks import assert_same_bits
from problems import Problem, offsets


def zeros(like, *shape, dtype=None):
    return like.new_zeros(shape, dtype=dtype)


# What to change in a valid call with q [2, 10, 4, 128] and k, v [2, 12, 2, 128]; the error; words that it must hold.
MISTAKES = {
    "rank 2": (lambda q: {"q": q[0, 0]}, ValueError, "q"),
    "rank 0": (lambda q: {"v": q[0, 0, 0, 0]}, ValueError, "v"),
    "rank 5": (lambda q: {"q": q[None]}, ValueError, "(q|out) has 5 dimensions"),
    "batch": (lambda q: {"k": zeros(q, 3, 12, 2, 128)}, ValueError, "k.*3"),
    "lengths": (lambda q: {"v": zeros(q, 2, 13, 2, 128)}, ValueError, "v.*13"),
    "dims": (lambda q: {"k": zeros(q, 2, 12, 2, 64)}, ValueError, "k.*64"),
    "groups": (lambda q: {"q": zeros(q, 2, 10, 5, 128)}, ValueError, "5"),
    "wide": (lambda q: {"v": zeros(q, 2, 12, 2, 584)}, ValueError, "v.*584.*576"),
    "types": (lambda q: {"k": zeros(q, 2, 12, 2, 128, dtype=torch.float16)}, ValueError, "k.*float16"),
    "float64": (lambda q: {"q": q.double()}, TypeError, "q has type float64"),
    "list": (lambda q: {"q": [1.0]}, TypeError, "q is a list"),
    "None": (lambda q: {"k": None}, TypeError, "k is a NoneType"),
    "v None": (lambda q: {"v": None}, TypeError, "v is a NoneType"),
    "meta": (lambda q: {"k": zeros(q, 2, 12, 2, 128).to("meta")}, NotImplementedError, "k is on device meta"),
    "out shape": (lambda q: {"out": zeros(q, 2, 11, 4, 128)}, ValueError, "out.*11"),
    "out type": (lambda q: {"out": q.half()}, ValueError, "out.*float16"),
    "out expanded": (lambda q: {"out": zeros(q, 1).expand(q.shape)}, ValueError, "out"),
    "out tuple": (lambda q: {"out": (q,)}, TypeError, "out is a tuple"),
    "scale NaN": (lambda q: {"scale": float("nan")}, ValueError, "scale is nan"),
    "scale inf": (lambda q: {"scale": float("inf")}, ValueError, "scale.*inf"),
    "scale text": (lambda q: {"scale": "1"}, TypeError, "scale is '1'"),
    "scale learnt": (lambda q: {"scale": torch.ones((), requires_grad=True)}, TypeError, "scale.*no gradient"),
    "window number": (lambda q: {"window": 128}, TypeError, "window is 128"),
    "window -1": (lambda q: {"window": (-1, 0)}, ValueError, r"window\[0\] is -1"),
    "window float": (lambda q: {"window": (1, 0.5)}, TypeError, r"window\[1\] is 0.5"),
    "chunk": (lambda q: {"chunk": -4}, ValueError, "chunk is -4"),
    "softcap": (lambda q: {"softcap": -2.0}, ValueError, "softcap.*-2"),
    "dropout": (lambda q: {"dropout": 1.0}, ValueError, "dropout.*1"),
    "seed size": (lambda q: {"dropout_seed": 2**64}, ValueError, "dropout_seed"),
    "seed float": (lambda q: {"dropout_seed": 0.5}, TypeError, "dropout_seed is 0.5"),
    "sinks shape": (lambda q: {"sinks": zeros(q, 3)}, ValueError, "sinks.*3"),
    "sinks list": (lambda q: {"sinks": [0.0] * 4}, TypeError, "sinks is a list"),
    "slopes shape": (lambda q: {"alibi_slopes": zeros(q, 3, 4)}, ValueError, "alibi_slopes.*3"),
    "one cu_seqlens": (lambda q: {"cu_seqlens_q": offsets([10], q.device)}, ValueError, "cu_seqlens"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_named(mistake, device):
    change, error, words = MISTAKES[mistake]
    q, k, v, _ = Problem(10, 12).make(device)
    with pytest.raises(error, match=words):
        onchip.attention(**{"q": q, "k": k, "v": v} | change(q))


@pytest.mark.gpu
def test_the_gpu_never_falls_back_to_the_cpu():
    q, k, v, _ = Problem(10).make("cuda")
    with pytest.raises(ValueError, match=r"k.*(CPU|cpu)"):
        onchip.attention(q, k.cpu(), v)
    with pytest.raises(NotImplementedError, match="float32"):
        onchip.attention(q.float(), k.float(), v.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_side_inputs_are_converted(dtype, device):
    q, k, v, options = Problem((30, 70), dim=64, causal=True, alibi="head", sinks=True).make(device)
    loose = {name: options[name].to(dtype) for name in ("sinks", "alibi_slopes")}
    strict = {name: tensor.float() for name, tensor in loose.items()}
    loose |= {name: options[name].long() for name in ("cu_seqlens_q", "cu_seqlens_k")}
    assert_same_bits(onchip.attention(q, k, v, **options | loose), onchip.attention(q, k, v, **options | strict))


def test_wide_offsets_do_not_wrap_into_range():
    q, k, v, options = Problem((30, 70)).make("cpu")
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        onchip.attention(q, k, v, **options | {"cu_seqlens_q": torch.tensor([0, 30, 2**32 + 100])})


def test_a_lazily_negated_view_is_not_misread():
    q = torch.ones(1, 4, 1, 8, dtype=torch.complex64).conj().imag
    with pytest.raises(ValueError, match="resolve_neg"):
        onchip.attention(q, q, q)


def test_tensors_are_read_without_dlpack_too(device):
    class FromOlderPyTorch(torch.Tensor):
        __dlpack_c_exchange_api__ = None
        __torch_function__ = torch._C._disabled_torch_function_impl

    q, k, v, _ = Problem(10, 12).make(device)
    older = (tensor.as_subclass(FromOlderPyTorch) for tensor in (q, k, v))
    assert_same_bits(onchip.attention(*older), onchip.attention(q, k, v))


def test_meta_tensors_give_shapes():
    q, k, v, _ = Problem(10, 12, v_dim=32).make("meta")
    out, lse = onchip.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((2, 10, 4, 32), (2, 4, 10), True)
