"""flash_attn.cute's functions."""

from types import SimpleNamespace

import pytest
import torch

import onchip
from checks import assert_attention, assert_gradients, assert_same_bits
from onchip.compat import fa3, fa4
from problems import Problem, offsets, randn, random_parts

TRANSLATIONS = [
    ({}, {}),
    ({"softmax_scale": 0.2, "causal": True}, {"scale": 0.2, "causal": True}),
    ({"window_size": (30, None)}, {"window": (30, None)}),
    ({"window_size": (-1, 0)}, {"causal": True}),
    ({"softcap": 2.0, "num_splits": 4, "pack_gqa": True, "deterministic": True}, {"softcap": 2.0}),
]


@pytest.mark.parametrize(("theirs", "ours"), TRANSLATIONS, ids=lambda options: ",".join(options))
def test_options_are_honoured(theirs, ours, device):
    q, k, v, _ = Problem(100, 130).make(device)
    out, lse = fa4.flash_attn_func(q, k, v, **theirs)
    assert lse is None
    assert_attention(out, q, k, v, **ours)
    q, k, v, options = Problem((100, 7), (130, 50)).make(device)
    packing = {name: options[name] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    out, _ = fa4.flash_attn_varlen_func(q, k, v, **packing, max_seqlen_q=packing["cu_seqlens_q"][1], **theirs)
    assert_attention(out, q, k, v, **ours, **packing)


def test_a_learnable_sink_has_a_gradient(device):
    q, k, v, _ = Problem(40, 50).make(device)
    sinks, d_out = randn(4, seed=1, device=device, dtype=torch.float32), randn(*q.shape, seed=2, device=device)
    leaves = {"q": q.clone().requires_grad_(), "sinks": sinks.clone().requires_grad_()}
    out, lse = fa4.flash_attn_func(leaves["q"], k, v, learnable_sink=leaves["sinks"])
    assert_same_bits(lse, onchip.attention(q, k, v, sinks=sinks, return_lse=True)[1])
    found = dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), d_out), strict=True))
    assert_gradients(found, q, k, v, {"out": d_out}, sinks=sinks)


def test_pages(device):
    q, (k, v) = randn(5, 4, 128, seed=0, device=device), randn(2, 4, 16, 2, 128, seed=1, device=device)
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[2, 0], [3, 1]], [20, 9]))
    out, _ = fa4.flash_attn_varlen_func(q, k, v, None, offsets([4, 1], device), seqused_k=lengths, page_table=table)
    for rows, pages, length in zip((slice(4), slice(4, 5)), table, lengths, strict=True):
        assert_attention(out[None, rows], q[None, rows], *(x[pages].flatten(0, 1)[None, :length] for x in (k, v)))


@pytest.mark.parametrize("form", ["qv", "one tensor", "qv alone", "paged", "seqused_k"])
def test_sparse_mla(form):
    dim = 576 if form in ("qv", "paged", "seqused_k") else 512
    q, latent = randn(2, 5, 4, dim, seed=0), randn(2, 30, 1, dim, seed=1)
    v, indices = latent[..., :512], torch.rand(2, 5, 30).topk(8).indices.int()
    operands = {"one tensor": (q, v, v), "qv alone": (None, None, v, q)}.get(form)
    keywords = {"gather_kv_indices": indices, "return_lse": True}
    keywords |= {"page_table": torch.tensor([[0], [1]])} if form == "paged" else {}
    keywords |= {"seqused_k": torch.tensor([30, 30])} if form in ("paged", "seqused_k") else {}
    out, lse = fa4.flash_attn_varlen_func(*operands or (q[..., 512:], latent[..., 512:], v, q[..., :512]), **keywords)
    expected = onchip.attention(q, latent, v, indices=indices[:, :, None], return_lse=True)
    assert_same_bits(out, expected[0])
    assert_same_bits(lse, expected[1].mT)


def test_block_sparse_tensors(device):
    def lists(counts, indices):
        return (torch.tensor([[x]], dtype=torch.int32, device=device) for x in (counts, indices))

    q, k, v, _ = Problem(100, 150).make(device)
    blocks = SimpleNamespace(block_size=(64, 64))
    blocks.mask_block_cnt, blocks.mask_block_idx = lists([1, 1], [[2, 1], [1, 0]])
    blocks.full_block_cnt, blocks.full_block_idx = lists([1, 0], [[0], [2]])
    mask = torch.zeros(100, 150, dtype=torch.bool, device=device)
    mask[:64, :64] = mask[:64, 128:] = mask[64:, 64:128] = True
    assert_attention(fa4.flash_attn_func(q, k, v, block_sparse_tensors=blocks)[0], q, k, v, mask=mask)
    with pytest.raises(ValueError, match="mask_block_cnt"):
        fa4.flash_attn_func(q[:, :60], k, v, block_sparse_tensors=blocks)


def test_scales(device):
    q, k, v = randn(3, 2, 20, 2, 128, seed=0, device=device).to(torch.float8_e4m3fn)
    of_q, of_v = torch.rand(2, 2, 2, device=device) + 0.5
    out, _ = fa4.flash_attn_func(q, k, v, scales=fa4.TensorwiseScales(q=of_q, v=of_v))
    assert_same_bits(out, fa3.flash_attn_func(q, k, v, q_descale=of_q, v_descale=of_v))


def test_combine_takes_packed_parts(device):
    outs, lses = random_parts(3, device, shape=(37, 3, 72), dtype=torch.float32)
    out, lse = fa4.flash_attn_combine(outs, lses.mT)
    for found, expected in zip((out, lse.mT), onchip.merge(outs, lses), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("name", ["score_mod", "score_mod_bwd", "mask_mod", "scales"])
def test_what_cannot_be_run_is_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=f"^{name} is"):
        fa4.flash_attn_func(*Problem(4).make("cpu")[:3], **{name: print})
