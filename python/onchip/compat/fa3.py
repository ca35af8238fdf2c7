"""FlashAttention-3's `flash_attn_interface`.

`num_splits`, `pack_gqa` and `sm_margin` only tune FlashAttention's kernels and are ignored. Arguments that would
change the result are honoured, or refused by name.
"""

from typing import Any

from torch import Tensor

import onchip

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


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
    """Attention on [batch, seq, heads, dim]; gives the output, or (output, LSE) with `return_attn_probs`."""
    _refuse(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return onchip.attention(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=causal,
        window=_window(window_size),
        chunk=attention_chunk or None,
        softcap=softcap or None,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )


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
    """Attention on packed [tokens, heads, dim]; gives the output, or (output, LSE) with `return_attn_probs`."""
    _refuse(
        seqused_q=seqused_q, seqused_k=seqused_k, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
    )
    return onchip.attention(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=causal,
        window=_window(window_size),
        chunk=attention_chunk or None,
        softcap=softcap or None,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )


def _window(window_size: tuple[int, int]) -> tuple[int | None, int | None]:
    left, right = window_size
    return (None if left < 0 else left, None if right < 0 else right)


def _refuse(**arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is given, but onchip.compat.fa3 does not support it; expected None")
