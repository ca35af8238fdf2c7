"""The backward pass on blocks of keys, with the output and LSE of the whole, as ring attention calls it."""

import pytest
import torch

import onchip
from checks import assert_gradients
from onchip._arguments import Gradients, Inputs, Options
from onchip._torch.launch import backward
from problems import Problem, amid_nan, randn


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_causal_ring(kv_heads, deterministic, device):
    q, k, v, _ = Problem(450, kv_heads=kv_heads).make(device)
    d_out = randn(*q.shape, seed=0, device=device)
    d_q, d_k, d_v = (torch.zeros(tensor.shape, device=device) for tensor in (q, k, v))
    blocks = [slice(start, start + 150) for start in (0, 150, 300)]
    for rank, rows in enumerate(blocks):
        calls = [(Inputs(q[:, rows], k[:, keys], v[:, keys]), keys) for keys in blocks[: rank + 1]]
        parts = [onchip.attention(*inputs[:3], causal=keys == rows, return_lse=True) for inputs, keys in calls]
        out, lse = onchip.merge(*zip(*parts, strict=True))
        for inputs, keys in calls:
            options = Options(causal=keys == rows, deterministic=deterministic)
            sums = Gradients(d_out[:, rows], d_q=d_q[:, rows], d_k=d_k[:, keys], d_v=d_v[:, keys])
            backward(inputs, options, out, lse, sums, shard=True, accumulate=True)
    assert_gradients({"q": d_q, "k": d_k, "v": d_v}, q, k, v, {"out": d_out}, causal=True)


@pytest.mark.parametrize("accumulate", [False, True])
def test_float32_output_and_gradients_of_a_packed_batch(accumulate, device):
    q, k, v, options = Problem((70, 0, 200), (90, 30, 140), margins=(2, 5), causal=True, sinks=True).make(device)
    out, lse = onchip.attention(q, k, v, out=torch.empty(q.shape, device=device), return_lse=True, **options)
    seeds = {"out": randn(*q.shape, seed=0, device=device), "lse": randn(*lse.shape, seed=1, device=device).float()}
    start = 3.0 if accumulate else torch.nan
    found = {
        name: amid_nan(torch.full(tensor.shape, start, device=device), channels=4)
        for name, tensor in {"q": q, "k": k, "v": v}.items()
    }
    found["sinks"] = torch.full_like(options["sinks"], start)
    inputs = Inputs(q, k, v, **{name: options[name] for name in ("sinks", "cu_seqlens_q", "cu_seqlens_k")})
    backward(inputs, Options(causal=True), out, lse, Gradients(*seeds.values(), *found.values()), accumulate=accumulate)
    found = {name: gradient - start if accumulate else gradient for name, gradient in found.items()}
    assert_gradients(found, q, k, v, seeds, **options)


def test_accumulating_needs_float32(device):
    q, k, v, _ = Problem(10).make(device)
    out, lse = onchip.attention(q, k, v, return_lse=True)
    with pytest.raises(ValueError, match=r"d_q.*float32"):
        backward(Inputs(q, k, v), Options(), out, lse, Gradients(out, d_q=torch.zeros_like(q)), accumulate=True)
