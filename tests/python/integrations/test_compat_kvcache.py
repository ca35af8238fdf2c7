"""flash_attn_with_kvcache, against a cache that is kept token by token."""

from functools import partial

import pytest
import torch

from checks import assert_attention, assert_same_bits
from onchip.compat import fa2, fa3
from problems import offsets, randn

E4M3 = torch.float8_e4m3fn
CAPACITY, PAGE, DIM = 64, 16, 128
OLD = [33, 7, 16]
ROWS = [2, 0, 3]  # of a cache that has four


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def caches(device):
    """K and V of three sequences, with NaN past their lengths."""
    both = randn(2, 3, CAPACITY, 2, DIM, seed=0, device=device)
    for index, length in enumerate(OLD):
        both[:, index, length:] = torch.nan
    return both


def new_tokens(device, q_len, new_len):
    return randn(3, q_len, 4, DIM, seed=1, device=device), *randn(2, 3, new_len, 2, DIM, seed=2, device=device)


def stored_as(layout, both, table_name="page_table"):
    """Gives the caches in this layout, the keywords that describe it, and a function that reads the sequences back."""
    if layout == "contiguous":
        return both, {}, lambda: both
    if layout == "batch_idx":
        stored = both.new_full((2, 4, *both.shape[2:]), torch.nan)
        stored[:, ROWS] = both
        return stored, {"cache_batch_idx": int32(ROWS, both.device)}, lambda: stored[:, ROWS]
    table = torch.randperm(12, generator=torch.Generator().manual_seed(0)).view(3, 4).to(both.device)
    stored = both.new_empty(2, 12, PAGE, 2, DIM)
    stored[:, table] = both.unflatten(2, (4, PAGE))
    return stored, {table_name: table.int()}, lambda: stored[:, table].flatten(2, 3)


def appended(both, k, v):
    both = both.clone()
    for index, length in enumerate(OLD):
        both[:, index, length : length + len(k[index])] = torch.stack([k[index], v[index]])
    return both


def assert_sequences(outs, queries, both, lengths, begins=(0, 0, 0), **options):
    for out, q, k, v, begin, end in zip(outs, queries, *both, begins, lengths, strict=True):
        assert_attention(out[None], q[None], k[None, begin:end], v[None, begin:end], **options)


def turned(x, positions, cos, sin, interleaved):
    """Turns the first channels of [batch, tokens, heads, dim] as complex numbers."""
    pairs = cos.shape[1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = (
        torch.complex(x[..., real].float(), x[..., imaginary].float()) * torch.complex(cos, sin)[positions][:, :, None]
    )
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


@pytest.mark.parametrize("leftpad", [None, [20, 0, 5]], ids=["", "leftpad"])
@pytest.mark.parametrize("layout", ["contiguous", "batch_idx", "paged"])
@pytest.mark.parametrize(("module", "table_name"), [(fa2, "block_table"), (fa3, "page_table")], ids=["fa2", "fa3"])
def test_appends_and_attends(module, table_name, layout, leftpad, device):
    q, k, v = new_tokens(device, 2, 3)
    expected, lengths = appended(caches(device), k, v), int32(OLD, device)
    stored, keywords, read = stored_as(layout, caches(device), table_name)
    keywords["cache_leftpad"] = leftpad and int32(leftpad, device)
    out = module.flash_attn_with_kvcache(q, *stored, k, v, cache_seqlens=lengths, causal=True, **keywords)
    assert lengths.tolist() == OLD
    assert_same_bits(read(), expected)
    assert_sequences(out, q, expected, lengths + 3, leftpad or (0, 0, 0), causal=True)


@pytest.mark.parametrize("leftpad", [None, [20, 0, 5]], ids=["", "leftpad"])
@pytest.mark.parametrize("layout", ["contiguous", "batch_idx", "paged"])
@pytest.mark.parametrize(("module", "table_name"), [(fa2, "block_table"), (fa3, "page_table")], ids=["fa2", "fa3"])
def test_attends_without_new_tokens(module, table_name, layout, leftpad, device):
    q, both = new_tokens(device, 2, 0)[0], caches(device)
    stored, keywords, _ = stored_as(layout, both, table_name)
    keywords |= {"cache_seqlens": int32(OLD, device), "cache_leftpad": leftpad and int32(leftpad, device)}
    out = module.flash_attn_with_kvcache(q, *stored, softcap=3.0, **keywords)
    assert_sequences(out, q, both, OLD, leftpad or (0, 0, 0), softcap=3.0)


@pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])
def test_a_call_without_new_tokens_is_adapted_and_checked_too(module, device):
    q, both, lengths = new_tokens(device, 1, 0)[0], caches(device), int32(OLD, device)
    attend = partial(module.flash_attn_with_kvcache, cache_seqlens=lengths)
    assert_sequences(attend(q[..., :59], *both[..., :59].contiguous()), q[..., :59], both[..., :59], OLD)
    assert_sequences(attend(q.to(E4M3), *both.to(E4M3)), q.to(E4M3).bfloat16(), both.to(E4M3).bfloat16(), OLD)
    for leaf in range(3):
        assert attend(*(x.detach().requires_grad_(at == leaf) for at, x in enumerate((q, *both)))).requires_grad
    with pytest.raises(ValueError, match="cache_seqlens"):
        attend(q, *both, cache_seqlens=lengths[:2])
    with pytest.raises(TypeError, match="v_cache is a NoneType"):
        attend(q, both[0], None)


@pytest.mark.parametrize("length", [None, 7])
def test_lengths_may_be_one_number_or_the_capacity(length, device):
    q, k, v = new_tokens(device, 2, 20)
    out, lse, _, _ = fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, return_softmax_lse=True)
    assert_attention(out, q, k[:, :length], v[:, :length])
    assert_same_bits(fa2.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, return_softmax_lse=True)[1], lse)


@pytest.mark.parametrize(
    ("q_len", "causal", "interleaved", "shift"),
    [(3, True, True, 0), (3, False, False, 0), (2, True, False, 9), (3, True, True, 9)],
)
def test_rotary(q_len, causal, interleaved, shift, device):
    q, k, v = new_tokens(device, q_len, 3)
    angles = randn(CAPACITY, 32, seed=3, device=device, dtype=torch.float32)
    tables, both, lengths = (angles.cos(), angles.sin()), caches(device), int32(OLD, device)
    keywords = {
        "causal": causal,
        "rotary_interleaved": interleaved,
        "rotary_seqlens": lengths + shift if shift else None,
    }
    out = fa3.flash_attn_with_kvcache(q, *both, k, v, None, *tables, lengths, **keywords)

    first, steps = lengths[:, None] + shift, torch.arange(3, device=device)
    expected = appended(caches(device), turned(k, first + steps, *tables, interleaved), v)
    torch.testing.assert_close(both, expected, equal_nan=True)
    q = turned(q, first + steps[:q_len] * causal, *tables, interleaved)
    assert_sequences(out, q, both, lengths + 3, causal=causal)


def test_rotary_tables_may_be_e4m3(device):
    q, k, v = new_tokens(device, 3, 3)
    tables = randn(2, CAPACITY, 32, seed=3, device=device).to(E4M3)
    found, expected = (
        fa3.flash_attn_with_kvcache(q, *caches(device), k, v, None, *given, int32(OLD, device))
        for given in (tables, tables.float())
    )
    assert_same_bits(found, expected)


@pytest.mark.parametrize("layout", ["contiguous", "paged"])
def test_qv(layout, device):
    (q, k, v), qv = new_tokens(device, 2, 3), randn(3, 2, 4, DIM, seed=4, device=device)
    keys, values = appended(caches(device), k, v)
    stored, keywords, _ = stored_as(layout, caches(device))
    out = fa3.flash_attn_with_kvcache(q, *stored, k, v, qv, cache_seqlens=int32(OLD, device), causal=True, **keywords)
    joined = (torch.cat([keys, values], -1), values)
    assert_sequences(out, torch.cat([q, qv], -1), joined, [length + 3 for length in OLD], causal=True)


def test_too_wide_a_qv_is_refused_before_the_cache_is_written():
    q, qv = randn(1, 1, 1, 640, seed=0).split([128, 512], -1)
    cache = q.new_zeros(1, 8, 1, 640)
    with pytest.raises(ValueError, match="at most 576 together"):
        fa3.flash_attn_with_kvcache(q, *cache.split([128, 512], -1), q, qv, qv, cache_seqlens=0)
    assert not cache.any()


def test_qv_at_deepseeks_dims(device):
    (q, qv), (k, v) = (randn(2, 2, heads, 576, seed=heads, device=device).split([64, 512], -1) for heads in (16, 1))
    latents = randn(2, 90, 1, 576, seed=2, device=device)
    cache = latents[..., 512:], latents[..., :512]
    out = fa3.flash_attn_with_kvcache(q, *cache, k, v, qv, cache_seqlens=88, causal=True)
    assert_same_bits(latents[:, 88:], torch.cat([v, k], -1))
    assert_attention(out, torch.cat([qv, q], -1), latents, cache[1], causal=True)


def test_a_head_dim_that_is_no_multiple_of_8(device, monkeypatch):
    q, k, v, both = (tensor[..., :59].contiguous() for tensor in (*new_tokens(device, 2, 3), caches(device)))
    expected, lengths = appended(both, k, v), int32(OLD, device)
    # The CPU needs no copies, but shows that they are right.
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor is q or not tensor.is_cpu))
    out = fa2.flash_attn_with_kvcache(q, *both, k, v, cache_seqlens=lengths, causal=True)
    monkeypatch.undo()
    assert out.stride(-2) == 64
    assert_same_bits(both, expected)
    assert_sequences(out, q, expected, lengths + 3, causal=True)


@pytest.mark.parametrize("leaf", range(5))
def test_a_tensor_may_require_a_gradient_that_is_never_asked_for(leaf, device):
    q, k, v = new_tokens(device, 2, 3)
    expected = fa2.flash_attn_with_kvcache(q, *caches(device), k, v, cache_seqlens=7)
    tensors = [tensor.clone() for tensor in (q, *caches(device), k, v)]
    tensors[leaf].requires_grad_()
    out, lse = fa2.flash_attn_with_kvcache(*tensors, cache_seqlens=7, return_softmax_lse=True)
    assert_same_bits(out.detach(), expected)
    for result in (out.mul_(2), lse):
        with pytest.raises(NotImplementedError, match="over a cache has no gradients"):
            result.sum().backward()


def test_packed_queries_and_new_tokens(device):
    q_lens, new_lens = [1, 4, 2], [2, 0, 3]
    q, k, v = new_tokens(device, 4, 3)
    angles = randn(CAPACITY, 64, seed=3, device=device, dtype=torch.float32)
    tables, lengths = (angles.cos(), angles.sin()), int32(OLD, device)
    stored, keywords, read = stored_as("paged", caches(device))

    def cut(tensor, counts):
        return [sequence[:count] for sequence, count in zip(tensor, counts, strict=True)]

    keywords |= {"cu_seqlens_q": offsets(q_lens, device), "cu_seqlens_k_new": offsets(new_lens, device)}
    packed = [torch.cat(cut(tensor, counts)) for tensor, counts in ((q, q_lens), (k, new_lens), (v, new_lens))]
    out = fa3.flash_attn_with_kvcache(packed[0], *stored, *packed[1:], None, *tables, lengths, causal=True, **keywords)

    positions = lengths[:, None] + torch.arange(4, device=device)
    q, k = turned(q, positions, *tables, True), turned(k, positions[:, :3], *tables, True)
    torch.testing.assert_close(read(), appended(caches(device), cut(k, new_lens), cut(v, new_lens)), equal_nan=True)
    assert_sequences(out.split(q_lens), cut(q, q_lens), read(), lengths + int32(new_lens, device), causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_an_e4m3_cache(dtype, device):
    """Queries and new tokens have descales only if they are E4M3 themselves."""
    q, k, v = (tensor.to(dtype) for tensor in new_tokens(device, 2, 2))
    both, lengths = caches(device).to(E4M3), int32(OLD, device)
    descales = 2.0 ** (torch.arange(18, device=device).view(3, 3, 2) % 4 - 2)
    keywords = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    out = fa3.flash_attn_with_kvcache(q, *both, k, v, cache_seqlens=lengths, **keywords)

    factors = descales[:, :, None, :, None].bfloat16()
    if dtype == E4M3:
        q = q.bfloat16() * factors[0].repeat_interleave(2, dim=2)
    else:
        k, v = (k / factors[1]).to(E4M3), (v / factors[2]).to(E4M3)
    assert_same_bits(
        both.bfloat16().nan_to_num(),
        appended(caches(device).to(E4M3).bfloat16(), k.bfloat16(), v.bfloat16()).nan_to_num(),
    )
    assert out.dtype == torch.bfloat16
    assert_sequences(out, q, both.bfloat16() * factors[1:], lengths + 2)


def test_fa2_varlen_takes_a_block_table(device):
    q_lens, both = [5, 1, 16], caches(device)
    q = randn(22, 4, DIM, seed=1, device=device)
    stored, keywords, _ = stored_as("paged", both, "block_table")
    call = (q, *stored, offsets(q_lens, device), offsets(OLD, device), 16, 33)
    out = fa2.flash_attn_varlen_func(*call, causal=True, **keywords)
    assert_sequences(out.split(q_lens), q.split(q_lens), both, OLD, causal=True)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        fa2.flash_attn_varlen_func(*call, 0.1, **keywords)


@pytest.mark.parametrize("packed_cache", [False, True])
def test_the_private_forward_appends_and_takes_seqused_q(packed_cache, device):
    q, k, v = new_tokens(device, 4, 1)
    both, used = caches(device), [4, 1, 2]
    keywords = {"seqused_q": int32(used, device), "seqused_k": int32(OLD, device), "causal": True}
    keywords["scheduler_metadata"] = fa3.get_scheduler_metadata(3, 4, CAPACITY, 4, 2, DIM, keywords["seqused_k"])
    if packed_cache:
        keywords["cu_seqlens_k"] = offsets([CAPACITY] * 3, device)
    out, lse, _, _ = fa3._flash_attn_forward(q, *(both.flatten(1, 2) if packed_cache else both), k, v, **keywords)
    assert_same_bits(both, appended(caches(device), k, v))
    assert lse.shape == (3, 4, 4)
    assert all((out[index, count:] == 0).all() for index, count in enumerate(used))
    outs, queries = ([tensor[index, :count] for index, count in enumerate(used)] for tensor in (out, q))
    assert_sequences(outs, queries, both, [length + 1 for length in OLD], causal=True)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_lengths():
    q, k, v = new_tokens("cuda", 1, 1)
    stored, keywords, read = stored_as("batch_idx", caches("cuda"))
    lengths, leftpad = int32(OLD, "cuda"), int32([20, 0, 5], "cuda")

    def step():
        return fa3.flash_attn_with_kvcache(q, *stored, k, v, cache_seqlens=lengths, cache_leftpad=leftpad, **keywords)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    lengths += 1
    graph.replay()
    assert_sequences(out, q, read(), lengths + 1, [20, 0, 5])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cache_seqlens": None}, "cache_seqlens"),
        ({"cache_seqlens": torch.ones(2, dtype=torch.int32)}, "cache_seqlens"),
        ({"cache_leftpad": torch.ones(1, dtype=torch.int32)}, "cache_leftpad"),
        ({"v": None}, "both or neither"),
        ({"k": None, "v": None, "rotary_cos": torch.ones(64, 8)}, "rotary_cos"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(keywords, message):
    q, k, v = new_tokens("cpu", 1, 1)
    both = caches("cpu")
    with pytest.raises(ValueError, match=message):
        fa3.flash_attn_with_kvcache(q, *both, **{"k": k, "v": v, "cache_seqlens": 3} | keywords)
    assert_same_bits(both, caches("cpu"))
