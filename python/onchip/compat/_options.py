"""FlashAttention's options as the keywords of onchip's functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Keywords = dict[str, Any]


def scores(scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, chunk: int = 0) -> Keywords:
    """The keywords that `attention` and `paged_attention` share."""
    left, right = window_size
    window = (None if left < 0 else left, None if right < 0 else right)
    return {"scale": scale, "causal": causal, "window": window, "chunk": chunk or None, "softcap": softcap or None}


def margin(q: Tensor, sm_margin: int) -> Keywords:
    if not sm_margin or not q.is_cuda:
        return {}
    count = torch.cuda.get_device_properties(q.device).multi_processor_count
    if not 0 <= sm_margin < count:
        raise ValueError(f"sm_margin is {sm_margin}; expected 0 to {count - 1} on this GPU")
    return {"max_multiprocessors": count - sm_margin}


def require_shape(tensor: Tensor | None, name: str, *shape: int) -> None:
    """For tensors that are consumed by index arithmetic here, so that the library never sees them."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")
