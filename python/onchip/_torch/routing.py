"""Decides whether a call may skip PyTorch's dispatcher, which costs more host time than all the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter


def can_launch_directly(tensors: Iterable[Any]) -> bool:
    """True for ordinary tensors (or None) that need no gradient, when nothing is tracing or intercepting operators."""
    if is_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
        return False
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    records_gradients = is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        kind = type(tensor)
        if (kind is not Tensor and kind is not Parameter) or (records_gradients and tensor.requires_grad):
            return False
    return True


def needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a PyTorch tensor, as the first argument is")


def _refuse_tangents(tensors: Iterable[Any]) -> None:
    # PyTorch would drop them without a word.
    if any(isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("onchip has no forward-mode derivative; use reverse mode")
