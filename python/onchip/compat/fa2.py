"""FlashAttention-2's `flash_attn`. docs/flash-attention.md lists the differences."""

from typing import Any

import torch
from torch import Tensor

import onchip
from onchip._arguments import Gradients, PagedOptions
from onchip._torch.calls import plain_paged_attention
from onchip.compat import _kvcache, _passes, bert_padding
from onchip.compat._batch import Batch
from onchip.compat._e4m3 import Descales
from onchip.compat._kvcache import Cache, NewTokens
from onchip.compat._options import Keywords, are_plain, flag, keywords

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
__version__ = "2.8.3"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, seq, heads, dim]; returns the output, or (output, LSE, empty) with `return_attn_probs`."""
    options = keywords(softmax_scale, causal, window_size, softcap, deterministic, alibi_slopes=alibi_slopes)
    options["dropout"] = dropout_p
    return _results(*_passes.forward(q, k, v, Batch(), options), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with kv as [batch, seq, 2, kv_heads, dim]."""
    k, v = _unbound(kv, "kv", 2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv as [batch, seq, 3, heads, dim]."""
    q, k, v = _unbound(qkv, "qkv", 3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed [tokens, heads, dim]. With `block_table`, k and v are [pages, page_size, kv_heads, dim]."""
    options = keywords(softmax_scale, causal, window_size, softcap, deterministic, alibi_slopes=alibi_slopes)
    options["dropout"] = dropout_p
    batch = Batch(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _results(*_packed_forward(q, k, v, batch, block_table, options), return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with kv as [tokens, 2, kv_heads, dim]."""
    k, v = _unbound(kv, "kv", 2)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with qkv as [tokens, 3, heads, dim]."""
    q, k, v = _unbound(qkv, "qkv", 3)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, and attends to the old and new tokens."""
    only_reads = (
        k is v is rotary_cos is rotary_sin is cache_batch_idx is cache_leftpad is None
        and return_softmax_lse is False
        and _kvcache.fits_as_it_is(q, k_cache, v_cache, cache_seqlens)
    )
    if only_reads and alibi_slopes is None and are_plain(softmax_scale, causal, window_size, softcap):
        plain: PagedOptions = {"scale": softmax_scale, "causal": causal}
        return plain_paged_attention((q, k_cache, v_cache), block_table, cache_seqlens, plain, False)[0]
    return_softmax_lse = flag(return_softmax_lse, "return_softmax_lse")
    options = keywords(softmax_scale, causal, window_size, softcap, alibi_slopes=alibi_slopes)
    if only_reads:
        return onchip.paged_attention(q, k_cache, v_cache, block_table, cache_seqlens, **options)
    out, lse = _kvcache.attention(
        q,
        Cache(k_cache, v_cache, block_table, cache_batch_idx, Descales()),
        NewTokens(k, v, None, rotary_cos, rotary_sin, rotary_interleaved),
        Batch(seqused_k=_kvcache.lengths_of(cache_seqlens, q), leftpad_k=cache_leftpad),
        options,
        return_softmax_lse,
    )
    return (out, _their_lse(lse)) if return_softmax_lse else out


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (output, LSE, empty, rng_state)."""
    rest = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    return _flash_attn_varlen_forward(q, k, v, None, None, None, None, *rest)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (output, LSE, empty, rng_state)."""
    rng_state = torch.randint(2**62, (2,), device=q.device) if dropout_p else q.new_zeros(2, dtype=torch.int64)
    options = keywords(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options.update(_dropout(dropout_p, rng_state), alibi_slopes=alibi_slopes)
    batch = Batch(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k=seqused_k, leftpad_k=leftpad_k)
    out, lse = _packed_forward(q, k, v, batch, block_table, options)
    return out, _their_lse(lse), out.new_empty(0), rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Fills dq, dk and dv. `out` and `softmax_lse` may cover more keys than k holds, as in ring attention."""
    rest = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic)
    _flash_attn_varlen_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, None, None, None, None, *rest, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """`_flash_attn_backward` for a packed batch."""
    options = keywords(softmax_scale, causal, (window_size_left, window_size_right), softcap, deterministic)
    options.update(_dropout(dropout_p, rng_state), alibi_slopes=alibi_slopes)
    batch = Batch(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    lse = softmax_lse.masked_fill(softmax_lse == torch.inf, -torch.inf)  # undoes _their_lse
    _passes.backward(q, k, v, batch, options, out, lse, Gradients(dout, d_q=dq, d_k=dk, d_v=dv))


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _packed_forward(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, block_table: Tensor | None, options: Keywords
) -> tuple[Tensor, Tensor]:
    if block_table is None:
        return _passes.forward(q, k, v, batch, options)
    if dropout := options.pop("dropout", 0):
        raise NotImplementedError(
            f"dropout_p is {dropout} with a block_table; expected 0, as paged keys have no dropout"
        )
    return _kvcache.attention(q, Cache(k, v, block_table, None, Descales()), NewTokens(), batch, options)


def _unbound(packed: Tensor, name: str, parts: int) -> tuple[Tensor, ...]:
    if packed.dim() < 4 or packed.shape[-3] != parts:
        raise ValueError(f"{name} has shape {list(packed.shape)}; expected [..., {parts}, heads, dim]")
    return packed.unbind(-3)


def _results(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Any:
    return (out, _their_lse(lse), out.new_empty(0)) if flag(return_attn_probs, "return_attn_probs") else out


def _their_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 marks a row that has no key by +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _dropout(dropout_p: float, rng_state: Tensor | None) -> Keywords:
    if not dropout_p:
        return {}
    if rng_state is None:
        raise ValueError(f"rng_state is None with dropout_p {dropout_p}; expected the one that the forward pass gave")
    return {"dropout": dropout_p, "dropout_seed": rng_state[:1]}
