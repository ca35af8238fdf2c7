"""FlashAttention-3's `flash_attn_interface`. docs/flash-attention.md lists the differences."""

from typing import Any

import torch
from torch import Tensor

import onchip
from onchip._arguments import Gradients, PagedOptions
from onchip._scalars import require_integer
from onchip._torch.calls import plain_paged_attention
from onchip.compat import _e4m3, _kvcache, _passes, _qv
from onchip.compat._batch import Batch
from onchip.compat._e4m3 import E4M3, Descales
from onchip.compat._kvcache import Cache, NewTokens
from onchip.compat._options import Keywords, are_plain, flag, keywords, sms

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
__version__ = "3.0.0"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, seq, heads, dim]; returns the output, or (output, LSE) with `return_attn_probs`."""
    options = keywords(softmax_scale, causal, window_size, softcap, deterministic, attention_chunk, **sms(q, sm_margin))
    return_lse = flag(return_attn_probs, "return_attn_probs")
    out, lse = _forward(q, k, v, Descales(q_descale, k_descale, v_descale), Batch(), options, qv, return_lse=return_lse)
    return (out, lse) if return_lse else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv as [batch, seq, 3, heads, dim], or [batch, seq, num_heads_q + 2 * kv_heads, dim]."""
    if num_heads_q is not None:
        require_integer(num_heads_q, "num_heads_q")
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.dim() == 4 and num_heads_q and qkv.shape[2] > num_heads_q and (qkv.shape[2] - num_heads_q) % 2 == 0:
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], dim=2)
    else:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)} and num_heads_q is {num_heads_q}; "
            "expected [batch, seq, 3, heads, dim] or [batch, seq, num_heads_q + 2 * kv_heads, dim]"
        )
    options = keywords(softmax_scale, causal, window_size, softcap, deterministic, attention_chunk, **sms(q, sm_margin))
    return_lse = flag(return_attn_probs, "return_attn_probs")
    out, lse = _forward(q, k, v, Descales(q_descale, k_descale, v_descale), Batch(), options, return_lse=return_lse)
    return (out, lse) if return_lse else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on packed [tokens, heads, dim]; returns the output, or (output, LSE) with `return_attn_probs`."""
    options = keywords(softmax_scale, causal, window_size, softcap, deterministic, attention_chunk, **sms(q, sm_margin))
    batch = Batch(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
    return_lse = flag(return_attn_probs, "return_attn_probs")
    out, lse = _forward(q, k, v, Descales(q_descale, k_descale, v_descale), batch, options, qv, return_lse=return_lse)
    return (out, lse) if return_lse else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, and attends to the old and new tokens."""
    only_reads = (
        k is v is qv is rotary_cos is rotary_sin is cu_seqlens_k_new is rotary_seqlens is None
        and cache_batch_idx is cache_leftpad is cu_seqlens_q is None
        and max_seqlen_q is None
        and return_softmax_lse is False
        and _kvcache.fits_as_it_is(q, k_cache, v_cache, cache_seqlens)
    )
    has_no_extras = type(attention_chunk) is type(sm_margin) is int and attention_chunk == sm_margin == 0
    if only_reads and has_no_extras and are_plain(softmax_scale, causal, window_size, softcap):
        plain: PagedOptions = {"scale": softmax_scale, "causal": causal}
        return plain_paged_attention((q, k_cache, v_cache), page_table, cache_seqlens, plain, False)[0]
    return_softmax_lse = flag(return_softmax_lse, "return_softmax_lse")
    options = keywords(softmax_scale, causal, window_size, softcap, chunk=attention_chunk, **sms(q, sm_margin))
    if only_reads:
        return onchip.paged_attention(q, k_cache, v_cache, page_table, cache_seqlens, **options)
    lengths = _kvcache.lengths_of(cache_seqlens, q, cu_seqlens_q)
    out, lse = _kvcache.attention(
        q,
        Cache(k_cache, v_cache, page_table, cache_batch_idx, Descales(q_descale, k_descale, v_descale)),
        NewTokens(k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        Batch(cu_seqlens_q, max_seqlen_q=max_seqlen_q, seqused_k=lengths, leftpad_k=cache_leftpad),
        options,
        return_softmax_lse,
        qv,
    )
    return _with_accumulators(out, lse) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins outputs [parts, batch, seq, heads, dim] by their LSEs [parts, batch, seq, heads]; returns (output, LSE)."""
    merged, lse = onchip.merge(out_partial, lse_partial.mT)
    return _passes.written(merged.to(out_dtype or merged.dtype), out), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Returns an empty tensor: each call plans its own work."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    out: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (output, LSE, empty, empty). The last two parameters are the spellings of FlashAttention-3's beta."""
    out, window_size = out_ if out is None else out, window_size or (window_size_left, window_size_right)
    options = keywords(softmax_scale, causal, window_size, softcap, chunk=attention_chunk)
    options.update(sms(q, sm_margin))
    batch = Batch(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, leftpad_k)
    descales = Descales(q_descale, k_descale, v_descale)
    cache_only = (k_new, v_new, page_table, kv_batch_idx, rotary_cos, rotary_sin)
    if all(argument is None for argument in cache_only) and (seqused_k is None or cu_seqlens_k is not None):
        return _with_accumulators(*_forward(q, k, v, descales, batch, options, qv, out))
    new = NewTokens(k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_interleaved, seqlens_rotary)
    result, lse = _kvcache.attention(q, Cache(k, v, page_table, kv_batch_idx, descales), new, batch, options, qv=qv)
    return _with_accumulators(_passes.written(result, out), lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    causal: bool = False,
    window_size: tuple[int, int] | None = None,
) -> None:
    """Fills dq, dk and dv. `out` and `softmax_lse` may cover more keys than k holds, as in ring attention."""
    if q.dtype == E4M3:
        raise NotImplementedError("q is E4M3, which has no gradients; expected bfloat16 or float16")
    window_size = window_size or (window_size_left, window_size_right)
    options = keywords(softmax_scale, is_causal or causal, window_size, softcap, deterministic)
    options.update(sms(q, sm_margin))
    batch = Batch(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, sequed_q, sequed_k)
    _passes.backward(q, k, v, batch, options, out, softmax_lse, Gradients(dout, d_q=dq, d_k=dk, d_v=dv))


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    descales: Descales,
    batch: Batch,
    options: Keywords,
    qv: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Any]:
    if qv is not None:
        q, k, v = _qv.absorbed(q, k, v, qv)
    if q.dtype == E4M3:
        return _e4m3.forward(q, k, v, descales, batch, options, out, return_lse)
    return _passes.forward(q, k, v, batch, options, out)


def _with_accumulators(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last two are placeholders for FlashAttention's split-KV accumulators."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)
