"""Calls that have no gradients. FlashAttention runs them on tensors that require one, and so must we."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


def run(what: str, call: Callable[[], tuple[Tensor, Any]], *tensors: Tensor | None) -> tuple[Tensor, Any]:
    """Gives (output, LSE or None), through which a backward pass is an error, so that no gradient is lost unseen."""
    with torch.no_grad():
        out, lse = call()
    return _refusing(out, what, *tensors), None if lse is None else _refusing(lse, what, *tensors)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, what: str, *tensors: Tensor | None) -> Tensor:
        ctx.what = what
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise NotImplementedError(f"attention {ctx.what} has no gradients")


_refusing: Callable[..., Tensor] = _Refusal.apply
