"""Brings arguments into the types that the library takes, with operators that autograd and the compiler see."""

import torch
from torch import Tensor

from onchip._layout import INT32_MAX
from onchip._torch.routing import require_tensor


def autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = device in ("cpu", "cuda") and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return tensor.to(torch.get_autocast_dtype(device)) if eligible and torch.is_autocast_enabled(device) else tensor


def as_float32(tensor: Tensor | None, name: str) -> Tensor | None:
    if tensor is None:
        return None
    require_tensor(tensor, name)
    return tensor.float() if tensor.dtype != torch.float32 and tensor.is_floating_point() else tensor


def as_int32(tensor: Tensor | None, name: str) -> Tensor | None:
    if tensor is None:
        return None
    require_tensor(tensor, name)
    # An index that is out of range must stay so, not wrap around into a valid one.
    return tensor.clamp(-1, INT32_MAX).int() if tensor.dtype == torch.int64 else tensor
