"""The functions that convert an operand of attention ahead of the call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onchip._api.framework import calls_for
from onchip._arguments import Inputs
from onchip._opaque import PreparedMask, QuantizedOperand

if TYPE_CHECKING:
    from onchip._api.attention import Array


def quantize(
    q: Array, k: Array, v: Array, *, cu_seqlens_q: Array | None = None, cu_seqlens_k: Array | None = None
) -> tuple[QuantizedOperand[Array], QuantizedOperand[Array], QuantizedOperand[Array]]:
    """Makes block-scaled FP8 operands for `attention(*quantize(q, k, v), ...)`, which has no gradients.

    The three work only together, on this device and in this release: they are not a storage format.

    Args:
        q: As for `attention`, whose output takes its type.
        k: Likewise.
        v: Likewise.
        cu_seqlens_q: For a packed batch. The operands keep it for `attention`, so leave it unchanged until then.
        cu_seqlens_k: The same for k and v.
    """
    inputs = Inputs(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    whole = calls_for(q, "q").quantize(inputs)
    return (
        QuantizedOperand(whole, "q", tuple(q.shape)),
        QuantizedOperand(whole, "k", tuple(k.shape)),
        QuantizedOperand(whole, "v", tuple(v.shape)),
    )


def prepare_mask(mask: Array) -> PreparedMask[Array]:
    """Packs a bool mask into bits once, instead of in each call of `attention`; pass the result as its `mask`.

    The result is a copy, valid on this device and in this release: it is not a storage format.
    """
    prepared: PreparedMask[Array] = calls_for(mask, "mask").prepare_mask(mask)
    return prepared
