"""PyTorch's scaled_dot_product_attention, and the switch that redirects its callers to onchip."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onchip import _torch
from onchip._scalars import Precision, flag, require_precision

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from torch import Tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: Precision | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, computed by onchip.

    Args:
        query: [..., heads, q_len, dim]. The leading dimensions of query, key and value broadcast.
        key: [..., kv_heads, kv_len, dim].
        value: [..., kv_heads, kv_len, v_dim].
        attn_mask: Broadcasts to [..., heads, q_len, kv_len]. False hides a key, and a number is added to its score.
        dropout_p: The share of probabilities to drop.
        is_causal: Row i keeps keys j <= i, whatever the lengths are.
        scale: The factor on q.k; dim ** -0.5 by default.
        enable_gqa: Let kv_heads be any divisor of heads.
        precision: "fp8" or "int8" for the calls that 8 bits suit. Others, such as those that need gradients, keep the
            type of their inputs; docs/migrating.md lists them.
    """
    attention: Callable[..., Tensor] = _torch.sdpa.attention
    return attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision)


def override_sdpa(enabled: bool = True, *, precision: Precision | None = None) -> AbstractContextManager[object]:
    """Makes PyTorch's own scaled_dot_product_attention run onchip's kernels, in all threads, or stops that.

    It takes effect at once; as a context manager, it also restores the earlier state on exit. A call that onchip
    cannot serve stays with PyTorch, with one warning for each reason. `precision` is as for
    `scaled_dot_product_attention`.
    """
    import onchip._torch.sdpa_override as override

    if precision is not None:
        require_precision(precision)
    return override.switch(flag(enabled, "enabled"), precision)
