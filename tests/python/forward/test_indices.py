"""Sparse attention. generated/ draws its shapes, options and distributions; these are its other rules."""

import numpy as np
import pytest
import torch

import onchip
import reference
from checks import assert_same_bits, gradients, relative_error
from problems import randn


def operands(tokens=150, heads=6, kv_heads=2, top_k=40):
    shapes = [(1, tokens, count, 32) for count in (heads, kv_heads, kv_heads)]
    q, k, v = (randn(*shape, seed=seed, device="cpu", dtype=torch.float32) for seed, shape in enumerate(shapes))
    order = randn(1, tokens, kv_heads, tokens, seed=3, device="cpu", dtype=torch.float32).argsort()
    return q, k, v, order[..., :top_k].int()


def both_passes(q, k, v, **options):
    out, lse = onchip.attention(q, k, v, return_lse=True, **options)
    return {"out": out, "lse": lse} | gradients(onchip.attention, q, k, v, {"out": q}, return_lse=True, **options)


def test_neither_order_nor_padding_changes_a_bit():
    q, k, v, indices = operands()
    padded = torch.stack([torch.full_like(indices, -1), indices.flip(-1)], -1).flatten(-2)
    expected = both_passes(q, k, v, indices=indices, causal=True)
    for name, result in both_passes(q, k, v, indices=padded, causal=True).items():
        assert_same_bits(result, expected[name], name)


@pytest.mark.parametrize("heads", [1, 5, 200])
def test_the_number_of_threads_changes_no_bit(heads):
    q, k, v, indices = operands(tokens=400, heads=heads, kv_heads=1, top_k=130)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 7):
            torch.set_num_threads(count)
            results.append(both_passes(q, k, v, indices=indices, window=(250, 0)))
    finally:
        torch.set_num_threads(threads)
    for name, result in results[1].items():
        assert_same_bits(result, results[0][name], name)


def test_a_key_that_is_listed_twice_counts_twice():
    q, k, v, _ = operands(tokens=5)
    indices = torch.tensor([3, 1, 3, 0, 3, 1], dtype=torch.int32).expand(1, 5, 1, 6)
    counts = torch.tensor([1, 2, 0, 3, 0], dtype=torch.float64)
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), {"out": q}, bias=counts.log())
    exact["out"], exact["lse"] = reference.attention(q, k, v, bias=counts.log())
    for name, result in both_passes(q, k, v, indices=indices).items():
        torch.testing.assert_close(result, exact[name].float())


def on_gpu(q, k, v, indices):
    return *(tensor.to("cuda", torch.bfloat16) for tensor in (q, k, v)), indices.to("cuda")


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("lift", [0, 512], ids=["plain", "huge LSE"])
def test_gradients_on_a_gpu_count_repeated_keys(lift):
    q, k, v, indices = on_gpu(*operands())
    q[..., 0], k[..., 0] = lift, lift  # adds the same to every score
    indices %= 70
    counts = (indices[..., None] == torch.arange(150, device="cuda")).sum(-2).transpose(1, 2).repeat_interleave(3, 1)
    seeds = {"out": v.repeat_interleave(3, 2)}
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), seeds, bias=counts.double().log())
    for name, result in gradients(onchip.attention, q, k, v, seeds, indices=indices, return_lse=True).items():
        assert relative_error(result[..., 1:], exact[name][..., 1:]) < 0.03, name


@pytest.mark.gpu
def test_a_gpu_refuses_deterministic_gradients():
    q, k, v, indices = on_gpu(*operands())
    with pytest.raises(NotImplementedError, match="deterministic is set with indices"):
        both_passes(q, k, v, indices=indices, deterministic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("index", [150, -2, 2**31 - 1])
def test_on_a_gpu_an_index_out_of_range_spoils_the_heads_of_its_list(index):
    q, k, v, indices = on_gpu(*operands())
    indices[0, 7, 1, 39] = index
    spoilt = torch.zeros_like(q, dtype=torch.bool)
    spoilt[0, 7, 3:] = True
    assert torch.equal(onchip.attention(q, k, v, indices=indices).isnan(), spoilt)


@pytest.mark.timeout(20)
def test_time_follows_top_k_and_not_the_length():
    q, k, v, _ = operands(tokens=1)
    keys = 500_000_000
    indices = torch.linspace(0, keys - 1, 64, dtype=torch.float64).int().expand(1, 4096, 1, 64)
    out = onchip.attention(q.expand(1, 4096, -1, -1), *(x.expand(1, keys, -1, -1) for x in (k, v)), indices=indices)
    torch.testing.assert_close(out, v.repeat_interleave(3, 2).expand_as(out))


@pytest.mark.parametrize("index", [150, -2, 2**32 + 1, -(2**32) - 1])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_an_index_out_of_range_is_refused_before_anything_is_written(index, convert):
    q, k, v, indices = operands()
    indices = indices.long()
    indices[0, 149, 1, 39] = index
    out = convert(torch.ones_like(q))
    with pytest.raises(ValueError, match=r"indices holds -?\d+ for query 149 of sequence 0; it must be less than 150"):
        onchip.attention(*map(convert, (q, k, v)), indices=convert(indices), out=out)
    assert (out == 1).all()


def test_an_index_may_not_reach_into_the_next_packed_sequence():
    q, k, v, indices = (tensor[0] for tensor in operands())
    offsets = torch.tensor([0, 100, 150], dtype=torch.int32)
    with pytest.raises(ValueError, match="of sequence 0; it must be less than 100"):
        onchip.attention(q, k, v, indices=indices, cu_seqlens_q=offsets, cu_seqlens_k=offsets)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": torch.ones(1, dtype=torch.bool)}, "takes no mask"),
        ({"bias": torch.ones(1)}, "takes no bias"),
        ({"alibi_slopes": torch.ones(6)}, "takes no alibi_slopes"),
        ({"dropout": 0.1}, "takes no dropout"),
        ({"precision": "fp8"}, "takes no 8-bit precision"),
        ({"indices": torch.zeros(1, 150, 6, 4, dtype=torch.int32)}, "kv_heads or 1, top_k"),
        ({"indices": torch.zeros(150, 2, 4, dtype=torch.int32)}, "must have rank 4"),
        ({"indices": torch.zeros(1, 150, 2, 4)}, "indices has dtype float32"),
    ],
)
def test_refusals(options, message):
    q, k, v, indices = operands()
    with pytest.raises(ValueError, match=message):
        onchip.attention(q, k, v, **{"indices": indices} | options)


def test_numpy_and_the_compiler_give_the_same_bits():
    q, k, v, indices = operands()
    expected = both_passes(q, k, v, indices=indices)
    arrays = (tensor.numpy() for tensor in (q, k, v))
    assert np.array_equal(onchip.attention(*arrays, indices=indices.numpy().astype(np.uint8)), expected["out"])
    compiled = torch.compile(onchip.attention, backend="aot_eager", fullgraph=True)
    for name, result in gradients(compiled, q, k, v, {"out": q}, return_lse=True, indices=indices).items():
        assert_same_bits(result, expected[name], name)
