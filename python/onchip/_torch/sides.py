"""Where the batch and the heads lie in each tensor of a call, for the rules that fold or shard them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Sides(NamedTuple):
    """Counted from the end, as some tensors may lack their first sides."""

    batch: int | None = None
    heads: int | None = None
    broadcasts: bool = False  # whether a side of length 1 stands for all


_FIXED = {
    "sinks": Sides(heads=-1),
    "alibi_slopes": Sides(-2, -1),
    "cu_seqlens_q": Sides(),
    "cu_seqlens_k": Sides(),
    "dropout_seed_tensor": Sides(),
    "mask": Sides(-4, -3, broadcasts=True),
    "bias": Sides(-4, -3, broadcasts=True),
    "indices": Sides(-4, -2),
    "q_descale": Sides(-2, -1, broadcasts=True),
    "k_descale": Sides(-2, -1, broadcasts=True),
    "v_descale": Sides(-2, -1, broadcasts=True),
    "lse": Sides(-3, -2),
    "d_lse": Sides(-3, -2),
}


def sides_of(name: str, options: Mapping[str, Any]) -> Sides:
    """`name` is a field of Inputs, a result or the gradient of a result."""
    if name in ("q", "k", "v", "out", "d_out"):
        return Sides(-4, -3 if options.get("heads_first") else -2)
    return Sides() if name == "mask" and options.get("prepared_mask_shape") else _FIXED[name]


def length(tensor: Tensor, side: int | None) -> int | None:
    """None if the tensor has no such side."""
    return None if side is None or tensor.dim() < -side else tensor.shape[side]
