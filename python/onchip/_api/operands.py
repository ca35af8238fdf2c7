"""The functions that convert an operand of attention ahead of the call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from onchip import _torch
from onchip._api.framework import calls_for
from onchip._arguments import Inputs
from onchip._opaque import PreparedMask, QuantizedOperand, TiledMask
from onchip._scalars import Precision, require_precision

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device

    from onchip._api.attention import Array, MaskMod


def quantize(
    q: Array,
    k: Array,
    v: Array,
    *,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    precision: Precision = "fp8",
) -> tuple[QuantizedOperand[Array], QuantizedOperand[Array], QuantizedOperand[Array]]:
    """Makes block-scaled 8-bit operands for `attention(*quantize(q, k, v), ...)`, which has no gradients.

    The three work only together, on this device and in this release: they are not a storage format.

    Args:
        q: As for `attention`, whose output takes its type.
        k: Likewise.
        v: Likewise.
        cu_seqlens_q: For a packed batch. The operands keep it for `attention`, so leave it unchanged until then.
        cu_seqlens_k: The same for k and v.
        precision: "fp8" rounds all three to E4M3; "int8" rounds q and k to integers, which halves the error.
    """
    require_precision(precision)
    inputs = Inputs(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    whole = calls_for(q, "q").quantize(inputs, {"precision": precision})
    return (
        QuantizedOperand(whole, "q", tuple(q.shape)),
        QuantizedOperand(whole, "k", tuple(k.shape)),
        QuantizedOperand(whole, "v", tuple(v.shape)),
    )


@overload
def prepare_mask(mask: Array) -> PreparedMask[Array]: ...
@overload
def prepare_mask(
    mask: MaskMod,
    q_len: int,
    kv_len: int,
    *,
    batch: int | None = None,
    heads: int | None = None,
    device: Device | str | None = None,
) -> TiledMask[Tensor]: ...
def prepare_mask(
    mask: Any,
    q_len: int | None = None,
    kv_len: int | None = None,
    *,
    batch: int | None = None,
    heads: int | None = None,
    device: Any = None,
) -> Any:
    """Does once what each call of `attention` would do with a mask; pass the result as its `mask`.

    A bool mask is packed into bits. A mask function has its tiles classed as empty, partial or full. The result is a
    copy, valid on this device and in this release: it is not a storage format.

    Args:
        mask: A bool mask, or a function of (batch, head, row, key). Only a function takes the other arguments.
        q_len: The number of queries.
        kv_len: The number of keys.
        batch: The batch size, if the function uses its first argument.
        heads: The number of query heads, if it uses its second.
        device: Where the mask will be used; by default where the function's captured tensors are, or else the CPU.
    """
    if q_len is None and kv_len is None and batch is None and heads is None and device is None and not callable(mask):
        return calls_for(mask, "mask").prepare_mask(mask)
    return _torch.function_calls.prepare_mask(mask, batch, heads, q_len, kv_len, device)
