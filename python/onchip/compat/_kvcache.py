"""FlashAttention's call on a KV cache, as append_kv and then paged_attention. No length is read on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import onchip
from onchip._arguments import replaced
from onchip._scalars import require_integer
from onchip.compat import _forward_only, _qv
from onchip.compat._batch import (
    Batch,
    interleaved,
    positions_of,
    sequence_count,
    shaped_as,
    tokens,
    used_range,
)
from onchip.compat._e4m3 import E4M3, Descales, widened
from onchip.compat._options import Keywords, flag, require_shape

_GPU_DIM_STEP = 8


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    page_table: Tensor | None
    batch_idx: Tensor | None  # for each sequence, its row of the table, or of a cache that has none
    descales: Descales  # no default: PyTorch 2.6 cannot compile one that is a named tuple


class NewTokens(NamedTuple):
    k: Tensor | None = None
    v: Tensor | None = None
    cu_seqlens: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = True
    rotary_seqlens: Tensor | None = None  # the first new token's rotary position, if not its index in the cache


def lengths_of(cache_seqlens: int | Tensor | None, q: Tensor, cu_seqlens_q: Tensor | None = None) -> Tensor | None:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    require_integer(cache_seqlens, "cache_seqlens")
    return q.new_full((sequence_count(q, cu_seqlens_q),), cache_seqlens, dtype=torch.int32)


def fits_as_it_is(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: int | Tensor | None) -> bool:
    """Whether `attention` would hand these to paged_attention unchanged, in a call that has nothing else for it to do.

    Most steps of decoding are such calls, and describing one to `attention` takes longer than its launches.
    """
    shape = q.shape
    return (
        isinstance(lengths, Tensor)
        and isinstance(v_cache, Tensor)
        and lengths.shape == (shape[0],)
        and shape[-1] % _GPU_DIM_STEP == 0
        and q.dtype == k_cache.dtype != E4M3
        and not (torch.is_grad_enabled() and (q.requires_grad or k_cache.requires_grad or v_cache.requires_grad))
    )


def attention(
    q: Tensor,
    cache: Cache,
    new: NewTokens,
    batch: Batch,
    options: Keywords,
    return_lse: bool = True,
    qv: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """`batch.seqused_k` is the length of each sequence before the new tokens. The LSE may be None unless asked for."""
    arguments = (q, cache, new, batch, options, return_lse, qv)
    call = _on_padded_copies if q.shape[-1] % _GPU_DIM_STEP and q.is_cuda else _attention
    if torch.is_grad_enabled():
        tensors = (q, qv, cache.k, cache.v, new.k, new.v, options.get("sinks"))
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return _forward_only.run("over a cache", lambda: call(*arguments), *tensors)
    return call(*arguments)


def _on_padded_copies(
    q: Tensor, cache: Cache, new: NewTokens, batch: Batch, options: Keywords, return_lse: bool, qv: Tensor | None
) -> tuple[Tensor, Any]:
    """For a head dim that a GPU's cache cannot have. FlashAttention-2 copies the whole cache for it, too."""
    dim = q.shape[-1]
    operands = (q, cache.k, cache.v, new.k, new.v)
    if qv is not None or any(x is not None and (x.shape[-1] != dim or x.dtype == E4M3) for x in operands):
        return _attention(q, cache, new, batch, options, return_lse, qv)  # it names what does not fit
    if new.rotary_cos is not None and 2 * new.rotary_cos.shape[-1] > dim:
        raise ValueError(f"rotary_cos has {new.rotary_cos.shape[-1]} pairs; expected at most {dim // 2}")
    padded: list[Any] = [None if x is None else pad(x, (0, -dim % _GPU_DIM_STEP)) for x in operands]
    q, k_cache, v_cache, k, v = padded
    options = {**options, "scale": dim**-0.5} if options["scale"] is None else options
    copies = replaced(cache, k=k_cache, v=v_cache)
    out, lse = _attention(q, copies, replaced(new, k=k, v=v), batch, options, return_lse, None)
    if k is not None:
        cache.k.copy_(k_cache[..., :dim])
        cache.v.copy_(v_cache[..., :dim])
    return out[..., :dim], lse


def _attention(
    q: Tensor, cache: Cache, new: NewTokens, batch: Batch, options: Keywords, return_lse: bool, qv: Tensor | None
) -> tuple[Tensor, Any]:
    cu_seqlens_q, _, max_seqlen_q, max_seqlen_k, seqused_q, lengths, leftpad = batch
    sequences = sequence_count(q, cu_seqlens_q)
    _check(sequences, cache, new, batch)
    if qv is not None:
        _qv.check(q, qv, cache.v)
    cache = _paged(cache, batch)
    k_scale = v_scale = None
    if cache.k.dtype == E4M3:
        cache = replaced(cache, descales=_effective_descales(q, cache, sequences))
        q, k_scale, v_scale = widened(q), cache.descales.of_scores(), cache.descales.v
    elif q.dtype == E4M3:
        raise ValueError(f"q is {q.dtype} and k_cache is {cache.k.dtype}; expected an E4M3 cache for E4M3 queries")
    if lengths is None:
        lengths = _whole_lengths(cache, batch, sequences)
    if new.k is not None:
        in_order = options["causal"] or options["window"] is not None or options["chunk"] is not None
        q, lengths = _append(q, cu_seqlens_q, cache, new, lengths, in_order)
    if leftpad is not None:
        cache, lengths = _without_left_padding(cache, leftpad), (lengths - leftpad).clamp(min=0)

    if qv is not None:
        q, cache, options = torch.cat([qv, q], -1), replaced(cache, k=cache.v), {**options, "k_rope_cache": cache.k}

    rows, table = q, cache.page_table
    if seqused_q is not None and sequences:
        # The unused queries after each sequence become an extra sequence with no keys.
        rows, cu_seqlens_q = tokens(q), interleaved(*used_range(q, cu_seqlens_q, seqused_q, "seqused_q"))
        lengths = interleaved(lengths, torch.zeros_like(lengths))[:-1]
        table = _table(cache).repeat_interleave(2, dim=0)[:-1]
        k_scale, v_scale = (None if of is None else of.repeat_interleave(2, dim=0)[:-1] for of in (k_scale, v_scale))
    results: Any = onchip.paged_attention(
        rows,
        cache.k,
        cache.v,
        table,
        lengths,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        k_scale=k_scale,
        v_scale=v_scale,
        return_lse=return_lse,
        **options,
    )
    return shaped_as(q, *results) if return_lse else shaped_as(q, results, None)


def _check(sequences: int, cache: Cache, new: NewTokens, batch: Batch) -> None:
    require_shape(batch.seqused_k, "cache_seqlens or seqused_k", sequences)
    if not (batch.leftpad_k is batch.seqused_q is cache.batch_idx is new.rotary_seqlens is new.cu_seqlens is None):
        require_shape(batch.leftpad_k, "cache_leftpad or leftpad_k", sequences)
        require_shape(batch.seqused_q, "seqused_q", sequences)
        require_shape(cache.batch_idx, "cache_batch_idx", sequences)
        require_shape(new.rotary_seqlens, "rotary_seqlens", sequences)
        require_shape(new.cu_seqlens, "cu_seqlens_k_new", sequences + 1)
    if batch.max_seqlen_q is not None:
        require_integer(batch.max_seqlen_q, "max_seqlen_q")
    if (new.k is None) != (new.v is None):
        raise ValueError("only one of the new k and v is given; expected both or neither")
    if new.k is None and (new.rotary_cos is not None or new.rotary_sin is not None):
        raise ValueError("rotary_cos or rotary_sin is given without new k and v; expected them together")
    if new.k is not None and batch.seqused_k is None:
        raise ValueError("new k and v are given without cache_seqlens; expected the lengths at which to write them")
    quantizes = (
        new.k is not None and new.v is not None and cache.k.dtype == E4M3 and not new.k.dtype == new.v.dtype == E4M3
    )
    if quantizes and (cache.descales.k is None or cache.descales.v is None):
        raise ValueError(
            "new k and v would be cut off at 448 in an E4M3 cache without descales; expected them in E4M3, or "
            "FlashAttention-3's k_descale and v_descale"
        )


def _paged(cache: Cache, batch: Batch) -> Cache:
    """Folds packing and `batch_idx` into the page table."""
    if cache.page_table is None and batch.cu_seqlens_k is not None:
        begin, end = batch.cu_seqlens_k[:-1, None], batch.cu_seqlens_k[1:, None]
        places = begin + torch.arange(cache.k.shape[0], dtype=torch.int32, device=begin.device)
        cache = replaced(
            cache, k=cache.k[:, None], v=cache.v[:, None], page_table=places.masked_fill(places >= end, -1)
        )
    if cache.batch_idx is None:
        return cache
    table = cache.batch_idx[:, None] if cache.page_table is None else cache.page_table[cache.batch_idx]
    return replaced(cache, page_table=table, batch_idx=None)


def _effective_descales(q: Tensor, cache: Cache, sequences: int) -> Descales:
    """For an E4M3 cache. Only E4M3 tensors have descales, and the library takes those of K and V together."""
    shape = (sequences, cache.k.shape[2])
    cache.descales.check(*shape)
    k, v = (
        q.new_ones(shape, dtype=torch.float32) if given is None else given
        for given in (cache.descales.k, cache.descales.v)
    )
    return Descales(cache.descales.q if q.dtype == E4M3 else None, k, v)


def _whole_lengths(cache: Cache, batch: Batch, sequences: int) -> Tensor:
    if batch.cu_seqlens_k is not None:
        return batch.cu_seqlens_k.diff()
    pages = 1 if cache.page_table is None else cache.page_table.shape[1]
    return cache.k.new_full((sequences,), pages * cache.k.shape[1], dtype=torch.int32)


def _append(
    q: Tensor, cu_seqlens_q: Tensor | None, cache: Cache, new: NewTokens, old_lengths: Tensor, in_order: bool
) -> tuple[Tensor, Tensor]:
    """Returns the rotated queries and the new lengths. Unless `in_order`, all queries have the first one's position."""
    assert new.k is not None
    assert new.v is not None
    lengths = old_lengths + (new.k.shape[1] if new.cu_seqlens is None else new.cu_seqlens.diff())
    keywords: Keywords = {}
    if new.k.dtype == E4M3:
        keywords["k_scale"] = keywords["v_scale"] = 1.0  # they are stored as they are
    elif cache.k.dtype == E4M3:
        keywords["k_scale"], keywords["v_scale"] = cache.descales.k, cache.descales.v
    if new.rotary_cos is not None or new.rotary_sin is not None:
        rotary: Keywords = {"rotary_cos": _rotary_table(new.rotary_cos), "rotary_sin": _rotary_table(new.rotary_sin)}
        rotary["rotary_interleaved"] = flag(new.rotary_interleaved, "rotary_interleaved")
        keywords.update(rotary)
        first = old_lengths if new.rotary_seqlens is None else new.rotary_seqlens
        if new.rotary_seqlens is not None:
            keywords["positions"] = positions_of(new.k, new.cu_seqlens, first, in_order=True)
        same_tokens = cu_seqlens_q is new.cu_seqlens and q.shape[:-2] == new.k.shape[:-2]
        if same_tokens and (in_order or (cu_seqlens_q is None and q.shape[1] == 1)):
            keywords["q"] = q
        else:
            q = _rotated(q, positions_of(q, cu_seqlens_q, first, in_order), rotary)
    rotated = onchip.append_kv(
        widened(new.k),
        widened(new.v),
        cache.k,
        cache.v,
        cache.page_table,
        lengths,
        cu_seqlens=new.cu_seqlens,
        **keywords,
    )
    return (q if rotated is None else rotated), lengths


def _rotary_table(table: Any) -> Any:
    return table.float() if isinstance(table, Tensor) and table.dtype == E4M3 else table


def _rotated(q: Tensor, positions: Tensor, rotary: Keywords) -> Tensor:
    """Rotates queries that do not line up with the new keys, by appending them as keys to a scratch cache."""
    rows = tokens(q)[None]
    rotated, unused = rows.new_empty(rows.shape), rows.new_empty(rows.shape)
    length = q.new_full((1,), rows.shape[1], dtype=torch.int32)
    onchip.append_kv(rows, rows, rotated, unused, None, length, positions=positions.reshape(1, -1), **rotary)
    return rotated.view(q.shape)


def _without_left_padding(cache: Cache, leftpad: Tensor) -> Cache:
    """Views the cache as pages of one token, in which a sequence can begin anywhere."""
    table, page_size = _table(cache), cache.k.shape[1]
    capacity = table.shape[1] * page_size
    places = (leftpad[:, None] + torch.arange(capacity, device=table.device)).clamp(0, capacity - 1)
    table = table.gather(1, places // page_size) * page_size + places % page_size
    return replaced(cache, k=tokens(cache.k)[:, None], v=tokens(cache.v)[:, None], page_table=table.int())


def _table(cache: Cache) -> Tensor:
    if cache.page_table is not None:
        return cache.page_table
    return torch.arange(cache.k.shape[0], dtype=torch.int32, device=cache.k.device)[:, None]
