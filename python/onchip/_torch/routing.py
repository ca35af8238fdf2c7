"""Decides whether a call may skip PyTorch's dispatcher, which takes more host time than the rest of the call."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from onchip._torch import flops, internals

DIRECT = "direct"  # ordinary tensors that need no gradient
AUTOGRAD = "autograd"  # ordinary tensors, some of which need a gradient
DISPATCHER = "dispatcher"  # tensor subclasses, or something is tracing or intercepting operators


def route(tensors: Sequence[Any]) -> str:
    """The cheapest way for a call on these tensors, of which all but the first may be None."""
    if is_compiling():
        return DISPATCHER
    if internals.is_forward_mode():
        _refuse_tangents(tensors)
    if internals.has_dispatch_modes():
        flops.register()
        return DISPATCHER
    if internals.has_func_transforms() or internals.is_jit_tracing():
        return DISPATCHER
    found = DIRECT
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            return DISPATCHER
        if tensor.requires_grad and is_grad_enabled():
            found = AUTOGRAD
    return DISPATCHER if tensors[0].is_meta else found


def needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and is_grad_enabled()


def refuse_gradients(tensors: Sequence[Any], what: str) -> None:
    if any(isinstance(tensor, Tensor) and needs_gradient(tensor) for tensor in tensors):
        raise NotImplementedError(
            f"{what} has no gradients, but a tensor requires grad; detach it, or use torch.no_grad()"
        )


def refuse_gradient_of_slopes() -> NoReturn:
    raise NotImplementedError("alibi_slopes requires grad, but slopes have no gradient; pass alibi_slopes.detach()")


def is_dtensor(tensor: object) -> bool:
    """Importing the class would take a second. Only a DTensor has these two."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh") and hasattr(tensor, "placements")


def _refuse_tangents(tensors: Sequence[Any]) -> None:
    # PyTorch would drop the tangents silently.
    if any(isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("onchip has no forward-mode derivative; use reverse mode")
