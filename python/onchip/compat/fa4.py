"""FlashAttention-4's `flash_attn.cute`. docs/flash-attention.md lists the differences."""

from typing import Any

import torch
from torch import Tensor

from onchip.compat import _block_sparse, _e4m3, _kvcache, _passes, _qv, fa3
from onchip.compat._batch import Batch, tokens
from onchip.compat._e4m3 import E4M3, Descales
from onchip.compat._kvcache import Cache, NewTokens
from onchip.compat._options import flag, keywords

__all__ = ["TensorwiseScales", "flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func"]
__version__ = "4.0.0"

TensorwiseScales = Descales
_LATENT_DIM = 512


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Descales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention on [batch, seq, heads, dim]; returns (output, LSE). The LSE is None unless asked for or needed."""
    return flash_attn_varlen_func(
        q,
        k,
        v,
        qv,
        gather_kv_indices=gather_kv_indices,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        learnable_sink=learnable_sink,
        softcap=softcap,
        deterministic=deterministic,
        score_mod=score_mod,
        score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        return_lse=return_lse,
        scales=scales,
    )


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Descales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`flash_attn_func` on packed, padded or paged sequences."""
    for name, function in (("score_mod", score_mod), ("score_mod_bwd", score_mod_bwd), ("mask_mod", mask_mod)):
        if function is not None:
            raise NotImplementedError(f"{name} is CuTe code, which onchip cannot run; expected None")
    # FlashAttention-4 takes one tensor of this width as a latent with no rotary part.
    is_latent = (k is v and v.shape[-1] == _LATENT_DIM) or (q is None and k is None)
    heads_last = is_latent or qv is not None
    if is_latent:
        q, k, qv = q if qv is None else qv, v, None
    if q is None or k is None:
        raise ValueError("q or k is None; expected both, or neither and qv")

    sides = [-1 if side is None else side for side in window_size]
    options = keywords(softmax_scale, causal, sides, softcap, deterministic, sinks=learnable_sink)
    batch = Batch(cu_seqlens_q, cu_seqlens_k, _hint(max_seqlen_q), _hint(max_seqlen_k), seqused_q, seqused_k)
    if gather_kv_indices is not None:
        if seqused_q is not None:
            raise NotImplementedError("gather_kv_indices is given with seqused_q; expected cu_seqlens_q in its place")
        indices = gather_kv_indices[..., None, :]
        options["indices"] = tokens(indices) if page_table is None and batch.has_gaps() else indices
    if block_sparse_tensors is not None:
        if batch.has_gaps() or cu_seqlens_q is not None or page_table is not None:
            raise NotImplementedError("block_sparse_tensors is given with offsets, lengths or pages; expected none")
        options["mask"] = _block_sparse.mask_of(block_sparse_tensors, q.shape[1], k.shape[1])

    descales, return_lse = _descales(scales, v), flag(return_lse, "return_lse")
    if page_table is not None:
        out, lse = _kvcache.attention(q, Cache(k, v, page_table, None, descales), NewTokens(), batch, options, qv=qv)
    elif qv is not None:
        out, lse = _passes.forward(*_qv.absorbed(q, k, v, qv), batch, options)
    elif q.dtype == E4M3:
        out, lse = _e4m3.forward(q, k, v, descales, batch, options, None, return_lse)
    else:
        out, lse = _passes.forward(q, k, v, batch, options)
    if lse is None or not (return_lse or out.requires_grad):
        return out, None
    return out, lse.mT if heads_last else lse


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Joins outputs [parts, ..., heads, dim] by their LSEs [parts, ..., heads]. It writes unused tokens too."""
    out, lse = fa3.flash_attn_combine(out_partial, lse_partial, out, out_dtype)
    return out, lse if flag(return_lse, "return_lse") else None


def _hint(length: int | Tensor | None) -> int | None:
    """FlashAttention-4 does not read a tensor on the host."""
    return None if isinstance(length, Tensor) else length


def _descales(scales: Descales | None, v: Tensor) -> Descales:
    if scales is None:
        return Descales()
    if not isinstance(scales, Descales):
        raise NotImplementedError(f"scales is a {type(scales).__name__}; expected this module's TensorwiseScales")
    if v.dtype != E4M3:
        raise ValueError(f"scales is given, but v is {v.dtype}; expected float8_e4m3fn")
    return scales
