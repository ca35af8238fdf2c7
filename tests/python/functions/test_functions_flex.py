"""onchip.flex_attention against PyTorch's, and masks prepared from functions."""

import inspect
import time

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import onchip
from functions import assert_alike, assert_all_close, assert_results, dense_mask, each_on, operands, reference, table


def documents(device):
    document = torch.arange(300, device=device) // 170
    return lambda b, h, i, j: document[i] == document[j]


def causal(b, h, i, j):
    return i >= j


def heads_first(device, **sizes):
    return [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in operands(device, **sizes)]


def assert_flex(results, qkv, score_mod=None, mask_mod=None, captured=()):
    def expect(*qkv):
        out, lse = reference(*(x.transpose(1, 2) for x in qkv), score_mod, mask_mod)
        return out.transpose(1, 2), lse

    assert_results(results, qkv, expect, captured)


def test_the_signature_starts_with_that_of_pytorch():
    theirs, ours = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (flex.flex_attention, onchip.flex_attention)
    )
    assert ours[: len(theirs)] == theirs[: len(ours)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()  # PyTorch's has no backward pass on the CPU
def test_against_pytorch(device):
    qkv, bias = [x.detach() for x in heads_first(device, q_len=200, kv_len=300)], table(device, 4, 300).detach()
    mask_mod = flex.and_masks(flex.or_masks(causal, lambda b, h, i, j: j < 20 * b + h), documents(device))
    block_mask = flex.create_block_mask(mask_mod, 2, 4, 200, 300, device=device, BLOCK_SIZE=64)
    others = lambda s, b, h, i, j: s.tanh() + bias[h][(i - j).abs()], block_mask, 0.4, True
    expected = flex.flex_attention(*(x.float() for x in qkv), *others).to(qkv[0].dtype)
    assert_alike([onchip.flex_attention(*qkv, *others)], [expected])


def test_the_lists_of_a_block_mask_decide(device):
    qkv, bias = heads_first(device, q_len=100, kv_len=150), table(device, 150)
    partial, full = ([[[1, 1]]], [[[[0, 1, 1], [1, 0, 0]]]]), ([[[1, 0]]], [[[[2, 1, 1], [0, 0, 0]]]])
    lists = (torch.tensor(x, dtype=torch.int32, device=device) for x in (*partial, *full))
    block_mask = flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=64, mask_mod=causal, seq_lengths=(100, 150))

    def score_mod(s, b, h, i, j):
        return s + bias[j]

    def mask_mod(b, h, i, j):
        return (i // 64 == j // 64) & (i >= j) | (i < 64) & (j >= 128)

    results = onchip.flex_attention(*qkv, score_mod, block_mask, enable_gqa=True, return_lse=True)
    assert_flex(results, qkv, score_mod, mask_mod, [bias])


@each_on("is_masked", cpu=[False, True], gpu=[True])
def test_shared_keys_and_the_layout_of_the_result(is_masked, device):
    q, k, v = (x.transpose(1, 2) for x in operands(device, q_len=20, kv_len=30, kv_heads=4))
    qkv, mask = (q, k[:1], v[:1]), onchip.prepare_mask(causal, 20, 30, device=device) if is_masked else None
    results = onchip.flex_attention(*qkv, block_mask=mask, return_lse=True)
    assert results[0].stride() == q.stride()
    assert_flex(results, qkv, None, causal if is_masked else None)


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="this PyTorch has no return_aux")
def test_return_aux(device):
    qkv = heads_first(device, q_len=5, kv_len=9, kv_heads=4)
    out, aux = onchip.flex_attention(*qkv, return_aux=flex.AuxRequest(lse=True))
    assert_flex((out, aux.lse), qkv)
    with pytest.raises(NotImplementedError, match="max_scores"):
        onchip.flex_attention(*qkv, return_aux=flex.AuxRequest(max_scores=True))


def test_bad_arguments():
    q, k, v = heads_first("cpu", q_len=5, kv_len=9)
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


def test_compile(device):
    in_document = documents(device)

    def step(q, k, v, block_mask, lengths):
        prepared = onchip.prepare_mask(in_document, 200, 200)
        first, second = (onchip.flex_attention(q, k, v, block_mask=mask) for mask in (block_mask, prepared))
        pages = (x.transpose(1, 2) for x in (q, k, v))
        return first, second, onchip.paged_attention(*pages, None, lengths, score_mod=lambda s, b, h, i, j: s * i)

    qkv = [x.detach() for x in heads_first(device, q_len=200, kv_len=200, kv_heads=4)]
    block_mask = flex.create_block_mask(causal, None, None, 200, 200, device=device)
    arguments = *qkv, block_mask, torch.tensor([200, 200], device=device)
    assert_all_close(torch.compile(step, backend="aot_eager", fullgraph=True)(*arguments), step(*arguments), 0)


@torch.no_grad()
def test_a_prepared_mask_is_a_copy_on_the_device_of_its_tensors(device):
    qkv, limit = operands(device), torch.tensor([140, 20], device=device)
    prepared = onchip.prepare_mask(lambda b, h, i, j: j < limit[b], 150, 210, batch=2)
    expected = onchip.attention(*qkv, mask=dense_mask(device, lambda b, h, i, j: j < limit[b], 2, 1, 1, 210))
    limit.zero_()
    assert_alike([onchip.attention(*qkv, mask=prepared)], [expected], 0)


def test_picture(device):
    prepared = onchip.prepare_mask(causal, 384, 500, device=device)
    counts = "6 empty, 3 partial and 3 full tiles of 128 x 128"
    assert prepared.picture().splitlines() == ["░░ · · ·", "██░░ · ·", "████░░ ·", counts]
    assert prepared.picture(width=2).splitlines() == ["░░ ·", "██░░", counts]


@pytest.mark.parametrize("prepare", [False, True])
def test_a_million_tokens_cost_what_their_documents_do(prepare):
    tokens, length = 2**20, 32
    document, v = torch.arange(tokens, dtype=torch.int32) // length, table("cpu", 1, tokens, 1, 1).detach()

    def mask_mod(b, h, i, j):
        return document[i] == document[j]

    start = time.process_time()
    mask = {"mask": onchip.prepare_mask(mask_mod, tokens, tokens)} if prepare else {"mask_mod": mask_mod}
    out = onchip.attention(torch.zeros_like(v), v, v, **mask)
    assert time.process_time() - start < 20  # a look at every pair would take minutes
    assert_all_close([out.view(-1, length)], [v.view(-1, length).mean(1, keepdim=True).expand(-1, length)])
