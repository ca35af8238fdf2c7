"""PyTorch's flex_attention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from onchip import _torch

if TYPE_CHECKING:
    from torch import Tensor


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, computed by onchip. It needs no torch.compile.

    Args:
        query: [batch, heads, q_len, dim].
        key: [batch or 1, kv_heads, kv_len, dim].
        value: [batch or 1, kv_heads, kv_len, v_dim].
        score_mod: A function of (score, batch, head, q_idx, kv_idx) that gives the new score.
        block_mask: PyTorch's BlockMask, or what `prepare_mask` makes of a mask function.
        scale: The factor on q.k; dim ** -0.5 by default.
        enable_gqa: Let kv_heads be any divisor of heads.
        return_lse: Also return the natural log of each row's softmax denominator, as [batch, heads, q_len].
        kernel_options: Ignored, as they tune PyTorch's own kernels.
        return_aux: PyTorch's AuxRequest, which may ask for the LSE but not for `max_scores`.
    """
    return _torch.flex.attention(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux)
