"""The copy and second call that a layout which the GPU cannot read gets, tried on the CPU with a stricter extension."""

import pytest
import torch

import onchip
from checks import assert_same_bits
from onchip import _core
from problems import randn


@pytest.fixture
def strict(monkeypatch):
    """Refuses, as a GPU does, operands and caches whose last stride is not 1. Gives the names of the refused calls."""
    refused = []

    def wrap(name, function):
        def checked(*arguments):
            tensors = [*arguments[0][:3]]
            tensors += arguments[4][:1] if name == "backward" else []
            tensors += arguments[1:3] if name == "append_kv" else []
            if not all(_core.is_readable(tensor) for tensor in tensors if tensor is not None):
                refused.append(name)
                raise _core.UnreadableLayoutError(name)
            return function(*arguments)

        return checked

    monkeypatch.setattr(_core, "is_readable", lambda tensor: tensor.stride(-1) == 1)
    for name in ("attention", "backward", "quantized_bytes", "paged_attention", "append_kv"):
        monkeypatch.setattr(_core, name, wrap(name, getattr(_core, name)))
    return refused


def every_call(q, k, v, d_out):
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = onchip.attention(*leaves)
    cache = (*torch.zeros(2, *k.shape, dtype=k.dtype), None, torch.tensor([6]))
    return [
        out,
        *torch.autograd.grad(out, leaves, d_out),
        onchip.attention(*onchip.quantize(q, k, v)),
        onchip.append_kv(k, v, *cache, q=q),
        onchip.append_kv(k, v, *cache) or cache[1],
        onchip.paged_attention(q, *cache),
    ]


def test_every_call_copies_its_operands(strict):
    strided = randn(4, 1, 6, 2, 24, seed=0)[..., ::2]
    expected = every_call(*strided.contiguous())
    assert strict == []
    for pair in zip(every_call(*strided), expected, strict=True):
        assert_same_bits(*pair)
    assert strict == ["attention", "backward", "quantized_bytes", "append_kv", "append_kv", "paged_attention"]


def test_caches_are_never_copied(strict):
    new, cache = randn(1, 6, 2, 12, seed=0), (*randn(2, 1, 6, 2, 24, seed=1)[..., ::2], None, torch.tensor([6]))
    with pytest.raises(_core.UnreadableLayoutError):
        onchip.append_kv(new, new, *cache)
    with pytest.raises(_core.UnreadableLayoutError):
        onchip.paged_attention(new, *cache)
