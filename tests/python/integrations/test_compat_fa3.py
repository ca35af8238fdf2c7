import inspect

import pytest
import torch

import onchip
import reference
from checks import assert_attention, assert_gradients, assert_same_bits, gradients, relative_error
from onchip.compat import fa3
from onchip.compat.fa3 import flash_attn_func, flash_attn_varlen_func
from problems import Problem, offsets, randn

SHARED = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa "
    "deterministic sm_margin return_attn_probs"
)
TRANSLATIONS = [
    ({}, {}),
    ({"softmax_scale": 0.2, "causal": True}, {"scale": 0.2, "causal": True}),
    ({"window_size": (30, -1)}, {"window": (30, None)}),
    ({"window_size": [-1, 0]}, {"causal": True}),
    ({"window_size": (30, 9), "causal": True}, {"window": (30, 0)}),
    ({"attention_chunk": 40, "causal": True}, {"chunk": 40, "causal": True}),
    ({"softcap": 2.0}, {"softcap": 2.0}),
    ({"softcap": -1.0}, {}),
    ({"num_splits": 4, "pack_gqa": True, "sm_margin": 8, "deterministic": True}, {}),
]


def test_parameters_have_flash_attentions_names_and_order():
    packing = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"
    assert " ".join(inspect.signature(flash_attn_func).parameters) == f"q k v {SHARED}"
    assert " ".join(inspect.signature(flash_attn_varlen_func).parameters) == f"q k v {packing} {SHARED}"


@pytest.mark.parametrize(("theirs", "ours"), TRANSLATIONS, ids=lambda options: ",".join(options))
def test_options_are_honoured(theirs, ours, device):
    q, k, v, _ = Problem(100, 130).make(device)
    assert_attention(flash_attn_func(q, k, v, **theirs), q, k, v, **ours)
    q, k, v, options = Problem((100, 7), (130, 50)).make(device)
    packing = {name: options[name] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    assert_attention(flash_attn_varlen_func(q, k, v, *packing.values(), 100, 130, **theirs), q, k, v, **ours, **packing)


def test_return_attn_probs_gives_the_lse(device):
    q, k, v, _ = Problem(100, 30).make(device)
    results = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    for actual, expected in zip(results, onchip.attention(q, k, v, causal=True, return_lse=True), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 128), (64, 512)])
def test_qv_adds_its_product_with_v_to_the_scores(dim, v_dim, device):
    sides = [(9, 4, dim), (20, 1, dim), (20, 1, v_dim), (9, 4, v_dim)]
    q, k, v, qv = (randn(1, *shape, seed=seed, device=device) for seed, shape in enumerate(sides))
    joined, ends = (torch.cat([q, qv], -1), torch.cat([k, v], -1), v), (offsets([9], device), offsets([20], device))
    assert_attention(flash_attn_varlen_func(q[0], k[0], v[0], *ends, 9, 20, qv=qv[0])[None], *joined)
    assert_attention(fa3._flash_attn_forward(q, k, v, qv=qv)[0], *joined)
    out = flash_attn_func(q, k.requires_grad_(), v.requires_grad_(), qv=qv.requires_grad_())
    assert_attention(out.detach(), *joined)
    d_k, d_v, d_qv = torch.autograd.grad(out, (k, v, qv), out)
    exact = gradients(reference.attention, *(x.double() for x in joined), {"out": out.detach()})
    assert relative_error(d_qv, exact["q"][..., dim:]) < 0.01
    assert relative_error(d_k, exact["k"][..., :dim]) < 0.01
    assert relative_error(d_v, exact["k"][..., dim:] + exact["v"]) < 0.01
    with pytest.raises(ValueError, match="qv is"):
        flash_attn_func(q, k, v, qv=q)


def test_the_private_functions_take_the_spellings_of_the_beta(device):
    q, k, v, _ = Problem(30, 50).make(device)
    out, d_out = torch.empty_like(q), randn(*q.shape, seed=1, device=device)
    _, lse, *_ = fa3._flash_attn_forward(q, k, v, out=out, causal=True, window_size=(9, -1))
    assert_attention(out, q, k, v, window=(9, 0))
    d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
    fa3._flash_attn_backward(d_out, q, k, v, out, lse, dq=d_q, dk=d_k, dv=d_v, causal=True, window_size=(9, -1))
    assert_gradients({"q": d_q, "k": d_k, "v": d_v}, q, k, v, {"out": d_out}, window=(9, 0))


def test_qkvpacked(device):
    qkv = randn(2, 30, 6, 128, seed=0, device=device)
    out = fa3.flash_attn_qkvpacked_func(qkv.unflatten(2, (3, 2)), causal=True)
    assert_attention(out, *qkv.split(2, dim=2), causal=True)
    assert_attention(fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=4), *qkv.split([4, 1, 1], dim=2))
    with pytest.raises(ValueError, match="num_heads_q"):
        fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=3)


@pytest.mark.parametrize("private", [False, True], ids=["public", "private"])
@pytest.mark.parametrize("packed", ["qk", "q", "k", ""])
def test_seqused(packed, private, device):
    """Unused tokens hold NaN, and get zeros as outputs and gradients."""
    *dense, _ = Problem(30, 50, batch=3).make(device)
    used_q, used_k = [30, 11, 5], [20, 50, 0]
    for tensor, used in zip(dense, (used_q, used_k, used_k), strict=True):
        for sequence, length in zip(tensor, used, strict=True):
            sequence[length:] = torch.nan
    d_out = randn(*dense[0].shape, seed=1, device=device)

    q, k, v = (tensor.flatten(0, 1) if side in packed else tensor for tensor, side in zip(dense, "qkk", strict=True))
    ends = [offsets([length] * 3, device) if side in packed else None for length, side in ((30, "q"), (50, "k"))]
    seqused = torch.tensor([used_q, used_k], dtype=torch.int32, device=device)
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out, lse = flash_attn_varlen_func(*leaves, *ends, 30, 50, *seqused, causal=True, return_attn_probs=True)
    assert lse.shape == ((4, 90) if "q" in packed else (3, 4, 30))
    if private:
        found = [tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in (q, k, v)]
        saved = (d_out.view_as(out), q, k, v, out.detach(), lse.detach())
        fa3._flash_attn_backward(*saved, *ends, *seqused, 30, 50, *found, is_causal=True)
    else:
        found = torch.autograd.grad(out, leaves, d_out.view_as(out))

    results = [tensor.reshape(like.shape) for tensor, like in zip((out, *found), (dense[0], *dense), strict=True)]
    for index, (rows, keys) in enumerate(zip(used_q, used_k, strict=True)):
        lengths = (rows, rows, keys, keys)
        assert all((tensor[index, length:] == 0).all() for tensor, length in zip(results, lengths, strict=True))
        seed, *sequence = (x[None, index, :length] for x, length in zip((d_out, *dense), lengths, strict=True))
        own_out, *own = (x[None, index, :length] for x, length in zip(results, lengths, strict=True))
        assert_attention(own_out, *sequence, causal=True)
        assert_gradients(dict(zip("qkv", own, strict=True)), *sequence, {"out": seed}, causal=True)


def test_private_passes_and_combine_make_ring_attention(device):
    q, k, v, _ = Problem(40, 100).make(device)
    blocks, outs = (slice(0, 60), slice(60, 100)), q.new_empty(2, *q.shape, dtype=torch.float32)
    lses = [fa3._flash_attn_forward(q, k[:, keys], v[:, keys], out_=outs[i])[1] for i, keys in enumerate(blocks)]
    out, lse = fa3.flash_attn_combine(outs, torch.stack(lses).mT, out_dtype=q.dtype)
    assert out.dtype == q.dtype
    assert_attention(out, q, k, v)

    d_qs, d_k, d_v = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for d_q, keys in zip(d_qs, blocks, strict=True):
        fa3._flash_attn_backward(q, q, k[:, keys], v[:, keys], out, lse.mT, dq=d_q, dk=d_k[:, keys], dv=d_v[:, keys])
    assert_gradients({"q": d_qs.float().sum(0), "k": d_k, "v": d_v}, q, k, v, {"out": q})
