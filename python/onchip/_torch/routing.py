"""Decides whether a call may skip PyTorch's dispatcher, which takes more host time than the rest of the call."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from onchip import _core
from onchip._torch import flops, internals

# The values are those of the extension's Way.
DIRECT = 0  # ordinary tensors that need no gradient
AUTOGRAD = 1  # ordinary tensors, some of which need a gradient
DISPATCHER = 2  # tensor subclasses, or something is tracing or intercepting operators


def route(tensors: tuple[Any, ...]) -> int:
    """The cheapest way for a call on these tensors, of which all but the first may be None."""
    if is_compiling():
        return DISPATCHER
    way = _core.route(tensors)
    if way == DISPATCHER:
        if internals.is_forward_mode():
            _refuse_tangents(tensors)
        if internals.has_dispatch_modes():
            flops.register()
    return way


def needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and is_grad_enabled()


def refuse_gradients(tensors: Sequence[Any], what: str) -> None:
    if any(isinstance(tensor, Tensor) and needs_gradient(tensor) for tensor in tensors):
        raise NotImplementedError(
            f"{what} has no gradients, but a tensor requires grad; detach it, or use torch.no_grad()"
        )


def refuse_gradients_into(out: Tensor, inputs: Sequence[Any]) -> None:
    if any(needs_gradient(tensor) for tensor in (*inputs, out)):
        raise ValueError("out= cannot be differentiated, but a tensor requires grad; omit it or use torch.no_grad()")


def refuse_gradient_of_slopes() -> NoReturn:
    raise NotImplementedError("alibi_slopes requires grad, but slopes have no gradient; pass alibi_slopes.detach()")


def is_dtensor(tensor: object) -> bool:
    """Importing the class would take a second. Only a DTensor has these two."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh") and hasattr(tensor, "placements")


def _refuse_tangents(tensors: Sequence[Any]) -> None:
    # PyTorch would drop the tangents silently.
    if any(isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("onchip has no forward-mode derivative; use reverse mode")
