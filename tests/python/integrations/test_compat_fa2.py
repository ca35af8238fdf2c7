import pytest
import torch

import onchip
from checks import assert_attention, assert_gradients, assert_same_bits
from onchip.compat import fa2
from problems import Problem, offsets, randn

TRANSLATIONS = [
    ((), {}),
    ((0.0, 0.2, True), {"scale": 0.2, "causal": True}),
    ((0.0, None, False, (30, -1)), {"window": (30, None)}),
    ((0.0, None, False, (-1, -1), 2.0), {"softcap": 2.0}),
]


@pytest.mark.parametrize(("theirs", "ours"), TRANSLATIONS, ids=str)
def test_every_form_takes_its_options_by_position(theirs, ours, device):
    qkv = randn(2, 50, 3, 2, 128, seed=0, device=device)
    q, k, v = qkv.unbind(2)
    expected = fa2.flash_attn_func(q, k, v, *theirs)
    assert_attention(expected, q, k, v, **ours)
    assert_same_bits(fa2.flash_attn_qkvpacked_func(qkv, *theirs), expected)
    assert_same_bits(fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *theirs), expected)

    qkv, ends = qkv.flatten(0, 1), offsets((70, 30), device)
    q, k, v = qkv.unbind(1)
    expected = fa2.flash_attn_varlen_func(q, k, v, ends, ends, 70, 70, *theirs)
    assert_attention(expected, q, k, v, cu_seqlens_q=ends, cu_seqlens_k=ends, **ours)
    assert_same_bits(fa2.flash_attn_varlen_qkvpacked_func(qkv, ends, 70, *theirs), expected)
    assert_same_bits(fa2.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], ends, ends, 70, 70, *theirs), expected)


def test_a_row_without_keys_has_an_lse_of_plus_infinity(device):
    q, k, v, options = Problem(50, 30, causal=True, alibi="sequence").make(device)
    out, lse, _ = fa2.flash_attn_func(
        q, k, v, causal=True, alibi_slopes=options["alibi_slopes"], return_attn_probs=True
    )
    expected_out, expected_lse = onchip.attention(q, k, v, return_lse=True, **options)
    assert_same_bits(out, expected_out)
    assert_same_bits(lse[..., 20:], expected_lse[..., 20:])
    assert (lse[..., :20] == torch.inf).all()


def test_the_private_backward_takes_the_results_of_all_keys(device):
    """As ring attention calls it."""
    q, k, v, _ = Problem(40, 100).make(device)
    d_out, options = randn(*q.shape, seed=1, device=device), (0.0, 0.1, False, -1, -1, 0.0, None)
    out, lse, _, _ = fa2._flash_attn_forward(q, k, v, *options, False)
    d_qs, d_k, d_v = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for d_q, keys in zip(d_qs, (slice(0, 60), slice(60, 100)), strict=True):
        block = (k[:, keys], v[:, keys], out, lse, d_q, d_k[:, keys], d_v[:, keys])
        fa2._flash_attn_backward(d_out, q, *block, *options, False)
    assert_gradients({"q": d_qs.float().sum(0), "k": d_k, "v": d_v}, q, k, v, {"out": d_out}, scale=0.1)


def test_the_private_passes_share_dropout_through_rng_state(device):
    q, k, v, options = Problem((50, 30), (20, 40)).make(device)
    packing = {name: options[name] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    settings = (*packing.values(), 50, 40, 0.25, None, True, -1, -1, 0.0, None)
    out, lse, _, rng_state = fa2._flash_attn_varlen_forward(q, k, v, *settings)
    found = [torch.empty_like(tensor) for tensor in (q, k, v)]
    fa2._flash_attn_varlen_backward(q, q, k, v, out, lse, *found, *settings, True, rng_state)

    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    again = onchip.attention(
        *leaves, causal=True, dropout=0.25, dropout_seed=rng_state[:1], deterministic=True, **packing
    )
    for actual, expected in zip((out, *found), (again, *torch.autograd.grad(again, leaves, q)), strict=True):
        assert_same_bits(actual, expected)
    with pytest.raises(ValueError, match="rng_state"):
        fa2._flash_attn_varlen_backward(q, q, k, v, out, lse, *found, *settings, True)


def test_seqused_k_and_leftpad_k(device):
    q, k, v, options = Problem((20, 9), (50, 40), alibi="sequence").make(device)
    k[:7] = k[45:53] = v[:7] = v[45:53] = torch.nan
    slopes, packing = options["alibi_slopes"], (options["cu_seqlens_q"], options["cu_seqlens_k"], 20, 50)
    leftpad, used = torch.tensor([[7, 3], [45, 40]], dtype=torch.int32, device=device)
    out, *_ = fa2._flash_attn_varlen_forward(
        q, k, v, *packing, 0.0, None, True, alibi_slopes=slopes, leftpad_k=leftpad, seqused_k=used
    )
    for index, (rows, keys) in enumerate([(slice(0, 20), slice(7, 45)), (slice(20, 29), slice(53, 90))]):
        sequence = (out[None, rows], q[None, rows], k[None, keys], v[None, keys])
        assert_attention(*sequence, causal=True, alibi_slopes=slopes[index])


def test_unpad_and_pad():
    x = torch.arange(1.0, 9).view(2, 4, 1).requires_grad_()
    mask, unused = torch.tensor([[[0, 1, 1, 1], [1, 0, 0, 0]], [[0, 0, 0, 0], [0, 1, 0, 0]]])
    packed, indices, ends, longest, used = fa2.bert_padding.unpad_input(x, mask)
    assert (packed.flatten().tolist(), ends.tolist(), ends.dtype, longest) == ([2, 3, 4, 5], [0, 3, 4], torch.int32, 3)
    padded = fa2.bert_padding.pad_input(packed, indices, 2, 4)
    assert padded.equal(x * mask[..., None])
    assert torch.autograd.grad(padded.sum(), x)[0][..., 0].equal(mask.float())

    _, _, ends, _, used = fa2.bert_padding.unpad_input(x, mask, unused)
    assert (ends.tolist(), used.tolist()) == ([0, 3, 5], [3, 1])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, ends, longest = fa2.bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), ends.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
