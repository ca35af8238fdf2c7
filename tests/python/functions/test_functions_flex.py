"""onchip.flex_attention against PyTorch's, and masks prepared from functions."""

import inspect
import time

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import onchip
from functions import assert_all_close, dense_mask, operands, reference, table, with_gradients

DOCUMENT = torch.arange(300) // 170


def in_document(b, h, i, j):
    return DOCUMENT[i] == DOCUMENT[j]


def causal(b, h, i, j):
    return i >= j


def heads_first(**sizes):
    return [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in operands(**sizes)]


def flex_reference(q, k, v, score_mod=None, mask_mod=None):
    out, lse = reference(*(x.transpose(1, 2) for x in (q, k, v)), score_mod, mask_mod)
    return out.transpose(1, 2), lse


def test_the_signature_starts_with_that_of_pytorch():
    theirs, ours = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (flex.flex_attention, onchip.flex_attention)
    )
    assert ours[: len(theirs)] == theirs[: len(ours)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()  # PyTorch's has no backward pass on the CPU
def test_against_pytorch():
    qkv, bias = heads_first(q_len=200, kv_len=300), table(4, 300).detach()
    mask_mod = flex.and_masks(flex.or_masks(causal, lambda b, h, i, j: j < 20 * b + h), in_document)
    block_mask = flex.create_block_mask(mask_mod, 2, 4, 200, 300, device="cpu", BLOCK_SIZE=64)
    arguments = (
        *(x.detach() for x in qkv),
        lambda s, b, h, i, j: s.tanh() + bias[h][(i - j).abs()],
        block_mask,
        0.4,
        True,
    )
    assert_all_close([onchip.flex_attention(*arguments)], [flex.flex_attention(*arguments)])


def test_the_lists_of_a_block_mask_decide():
    qkv, bias = heads_first(q_len=100, kv_len=150), table(150)
    partial = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[0, 1, 1], [1, 0, 0]]]]).int()
    full = torch.tensor([[[1, 0]]]).int(), torch.tensor([[[[2, 1, 1], [0, 0, 0]]]]).int()
    block_mask = flex.BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=64, mask_mod=causal, seq_lengths=(100, 150))

    def score_mod(s, b, h, i, j):
        return s + bias[j]

    actual = onchip.flex_attention(*qkv, score_mod, block_mask, enable_gqa=True, return_lse=True)
    expected = flex_reference(
        *qkv, score_mod, lambda b, h, i, j: (i // 64 == j // 64) & (i >= j) | (i < 64) & (j >= 128)
    )
    assert_all_close(with_gradients(actual, [*qkv, bias]), with_gradients(expected, [*qkv, bias]))


@pytest.mark.parametrize("mask_mod", [None, causal])
def test_shared_keys_and_the_layout_of_the_result(mask_mod):
    q, k, v = (x.transpose(1, 2) for x in operands(q_len=20, kv_len=30, kv_heads=4))
    mask = mask_mod and onchip.prepare_mask(mask_mod, 20, 30)
    actual = onchip.flex_attention(q, k[:1], v[:1], block_mask=mask, return_lse=True)
    assert actual[0].stride() == q.stride()
    expected = flex_reference(q, k[:1], v[:1], None, mask_mod)
    assert_all_close(with_gradients(actual, [q, k, v]), with_gradients(expected, [q, k, v]))


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="this PyTorch has no return_aux")
def test_return_aux():
    qkv = heads_first(q_len=5, kv_len=9, kv_heads=4)
    out, aux = onchip.flex_attention(*qkv, return_aux=flex.AuxRequest(lse=True))
    assert_all_close((out, aux.lse), flex_reference(*qkv))
    with pytest.raises(NotImplementedError, match="max_scores"):
        onchip.flex_attention(*qkv, return_aux=flex.AuxRequest(max_scores=True))


def test_bad_arguments():
    q, k, v = heads_first(q_len=5, kv_len=9)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        onchip.flex_attention(q, k, v)
    with pytest.raises(ValueError, match=r"expected \[batch, heads, length, dim\]"):
        onchip.flex_attention(q[0], k, v)
    with pytest.raises(TypeError, match="block_mask is a function; expected a BlockMask"):
        onchip.flex_attention(q, q, q, block_mask=causal)
    by_batch = onchip.prepare_mask(lambda b, h, i, j: j > b, 5, 5, batch=1)
    for mask in (flex.create_block_mask(causal, None, None, 5, 9, device="cpu"), by_batch):
        with pytest.raises(ValueError, match=r"was made for .* but the call has \[2, 4, 5, 5\]"):
            onchip.flex_attention(q, q, q, block_mask=mask)
    with pytest.raises(ValueError, match="join the two functions"):
        onchip.attention(q, q, q, mask=by_batch, mask_mod=causal)
    with pytest.raises(ValueError, match="uses its head, so prepare_mask needs heads="):
        onchip.prepare_mask(lambda b, h, i, j: j > h, 5, 5)
    with pytest.raises(TypeError, match="kv_len is None"):
        onchip.prepare_mask(causal, 5)
    with pytest.raises(TypeError, match="is a Tensor; expected a function"):
        onchip.prepare_mask(torch.ones(5, 5, dtype=torch.bool), 5, 5)


def test_compile():
    def step(q, k, v, block_mask, lengths):
        prepared = onchip.prepare_mask(in_document, 200, 200)
        first, second = (onchip.flex_attention(q, k, v, block_mask=mask) for mask in (block_mask, prepared))
        return first, second, onchip.paged_attention(q, k, v, None, lengths, score_mod=lambda s, b, h, i, j: s * i)

    qkv = [x.detach() for x in heads_first(q_len=200, kv_len=200, kv_heads=4)]
    arguments = *qkv, flex.create_block_mask(causal, None, None, 200, 200, device="cpu"), torch.tensor([4, 4])
    assert_all_close(torch.compile(step, backend="aot_eager", fullgraph=True)(*arguments), step(*arguments), 0)


def test_a_prepared_mask_is_a_copy():
    qkv, limit = operands(), torch.tensor([140, 20])
    prepared = onchip.prepare_mask(lambda b, h, i, j: j < limit[b], 150, 210, batch=2)
    expected = onchip.attention(*qkv, mask=dense_mask(lambda b, h, i, j: j < limit[b], 2, 1, 1, 210))
    limit.zero_()
    assert torch.equal(onchip.attention(*qkv, mask=prepared), expected)


def test_picture():
    prepared = onchip.prepare_mask(causal, 384, 500)
    counts = "6 empty, 3 partial and 3 full tiles of 128 x 128"
    assert prepared.picture().splitlines() == ["░░ · · ·", "██░░ · ·", "████░░ ·", counts]
    assert prepared.picture(width=2).splitlines() == ["░░ ·", "██░░", counts]


@pytest.mark.parametrize("prepare", [False, True])
def test_a_million_tokens_cost_what_their_documents_do(prepare):
    tokens, length = 2**20, 32
    document, v = torch.arange(tokens, dtype=torch.int32) // length, table(1, tokens, 1, 1).detach()

    def mask_mod(b, h, i, j):
        return document[i] == document[j]

    start = time.process_time()
    mask = {"mask": onchip.prepare_mask(mask_mod, tokens, tokens)} if prepare else {"mask_mod": mask_mod}
    out = onchip.attention(torch.zeros_like(v), v, v, **mask)
    assert time.process_time() - start < 20  # a look at every pair would take minutes
    assert_all_close([out.view(-1, length)], [v.view(-1, length).mean(1, keepdim=True).expand(-1, length)])
