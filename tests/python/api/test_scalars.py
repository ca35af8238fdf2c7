"""Every flag and number of the public calls refuses a value that it would misread. The signatures give the list."""

import inspect
import typing
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import onchip
from checks import assert_same_bits
from onchip.compat import fa2, fa3

# These change no result.
IGNORED = {"num_splits", "pack_gqa"}
NATIVE = [onchip.attention, onchip.paged_attention, onchip.append_kv]
FLASH = [
    getattr(interface, name)
    for interface in (fa2, fa3)
    for name in interface.__all__
    if name.startswith("flash_attn") and name != "flash_attn_combine"
]
MISREAD = {
    bool: ["false", "", 2, 0.5, [False], np.array([True, False])],
    float: ["0.5", True, np.True_],
    int: ["1", True, 1.5],
}


def valid_call(function):
    """Arguments by name, so that each can be replaced."""
    names = inspect.signature(function).parameters
    x = torch.ones(4, 2, 8) if "varlen" in function.__name__ else torch.ones(1, 4, 2, 8)
    offsets, angles = torch.tensor([0, 4], dtype=torch.int32), torch.ones(8, 4)
    values = dict.fromkeys(["q", "k", "v", "query", "key", "value"], x)
    values |= {
        "kv": torch.stack([x] * 2, -3),
        "qkv": torch.stack([x] * 3, -3),
        "rotary_cos": angles,
        "rotary_sin": angles,
    }
    values |= {name: torch.zeros(1, 8, 2, 8) for name in ("k_cache", "v_cache")}
    values |= {"page_table": None, "kv_lens": offsets[1:], "cache_seqlens": 0}
    if x.dim() == 3:
        values |= {f"cu_seqlens{end}": offsets for end in ("", "_q", "_k")}
        values |= {f"max_seqlen{end}": 4 for end in ("", "_q", "_k")}
    return {name: value for name, value in values.items() if name in names}


def misread_arguments(function):
    hints = typing.get_type_hints(function, localns={"Tensor": torch.Tensor})
    hints |= {name: float for name in ("k_scale", "v_scale") if name in hints}
    hints |= {name: int for name in ("dropout_seed",) if name in hints}
    for name, hint in hints.items():
        if name.startswith("window"):
            yield from ((name, sides) for value in MISREAD[int] for sides in [(value, 0), (0, value)])
        elif name not in IGNORED:
            yield from ((name, value) for kind in (hint, *typing.get_args(hint)) for value in MISREAD.get(kind, []))


def assert_refuses_all(function, convert=lambda value: value):
    call = {name: convert(value) for name, value in valid_call(function).items()}
    mistakes = list(misread_arguments(function))
    assert len(mistakes) >= 10
    for name, value in mistakes:
        with pytest.raises(TypeError, match=name.removesuffix("_p")):
            function(**call | {name: value})
        assert "k_cache" not in call or not call["k_cache"].any(), f"{name}={value!r} was refused after a write"
    function(**call)


@pytest.mark.parametrize(
    "function",
    [*NATIVE, onchip.scaled_dot_product_attention, *FLASH],
    ids=lambda function: f"{function.__module__.rpartition('.')[2]}.{function.__name__}",
)
def test_on_tensors(function):
    assert_refuses_all(function)


@pytest.mark.parametrize("function", NATIVE)
def test_on_arrays(function):
    assert_refuses_all(function, lambda value: value.numpy() if torch.is_tensor(value) else value)


@pytest.mark.parametrize("function", NATIVE)
def test_through_the_operators(function):
    with FlopCounterMode(display=False):
        assert_refuses_all(function)


@pytest.mark.parametrize("mode", [nullcontext, partial(FlopCounterMode, display=False)], ids=["direct", "operator"])
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("scale", torch.tensor(0.5, requires_grad=True), "no gradient"),
        ("softcap", torch.tensor(True), "expected a number"),
        ("chunk", torch.tensor(True), "expected an integer"),
    ],
)
def test_tensors_that_would_be_misread_as_numbers(name, value, words, mode):
    with mode(), pytest.raises(TypeError, match=f"{name} is .*{words}"):
        onchip.attention(**valid_call(onchip.attention), **{name: value})


def test_override_sdpa():
    with pytest.raises(TypeError, match="enabled is 'false'"):
        onchip.override_sdpa("false")


def test_none_is_no_flag_but_in_flash_attentions_interface():
    call = valid_call(onchip.paged_attention)
    with pytest.raises(TypeError, match="causal is None"):
        onchip.paged_attention(**call, causal=None)
    q = torch.randn(1, 4, 2, 8)
    assert_same_bits(fa2.flash_attn_func(q, q, q, causal=None, deterministic=None), onchip.attention(q, q, q))


@pytest.mark.parametrize("kind", [int, np.bool_, torch.tensor])
@pytest.mark.parametrize("causal", [False, True])
def test_other_spellings_of_true_and_false_work(kind, causal):
    q = torch.randn(1, 4, 2, 8)
    out, _ = onchip.attention(q, q, q, causal=kind(causal), return_lse=kind(True), dropout=False)
    assert_same_bits(out, onchip.attention(q, q, q, causal=causal))
