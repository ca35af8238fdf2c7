"""Autograd formulas of the operators."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from onchip._torch import kernels
from onchip._torch.routing import DIRECT, route


def save_attention(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.options = kernels.unpack(inputs)
    ctx.save_for_backward(*output, *tensors)
    ctx.set_materialize_grads(False)


def of_attention(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *inputs = ctx.saved_tensors
    # PyTorch leaves out the last arguments where they have their defaults.
    needed = ctx.needs_input_grad
    places = [place for place in kernels.DIFFERENTIABLE if place < len(needed)]
    wanted = [needed[place] for place in places]
    if d_out is None:
        d_out = torch.zeros_like(out)
    direct = route((d_out, d_lse, out, *inputs)) == DIRECT
    backward = kernels.attention_backward if direct else torch.ops.onchip.attention_backward.default
    results = backward(wanted, d_out, d_lse, out, lse, *kernels.pack(inputs, ctx.options))
    gradients: list[Tensor | None] = [None] * len(needed)
    for place, gradient in zip(places, kernels.spread(results, wanted), strict=True):
        gradients[place] = gradient
    return tuple(gradients)


class EagerAttention(torch.autograd.Function):
    """The operator's formula without the operator, whose generated wrapper takes hundreds of microseconds a call."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor]:
        results = kernels.attention(*call)
        save_attention(ctx, call, results)
        return results

    backward = staticmethod(of_attention)


def refuse_second_order(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("onchip.attention has no second derivative: its gradients cannot be differentiated again")


def save_merge(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: tuple[Tensor, Tensor]) -> None:
    outs, lses = inputs
    ctx.save_for_backward(*outs, *lses)


def of_merge(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """With weights w = softmax(lses): d_outs = w * d_out, and d_lses = w * (d_lse + d_out . (outs - out))."""
    saved = ctx.saved_tensors
    outs, lses = saved[: len(saved) // 2], torch.stack(saved[len(saved) // 2 :])
    keyless = lses == -torch.inf
    # A row that has no key in any part would give 0 / 0.
    weights = lses.masked_fill(keyless.all(0), 0).softmax(0).masked_fill(keyless, 0)
    d_out = d_out.float()
    dots = torch.stack([(d_out * part).sum(-1).mT for part in outs]).masked_fill(keyless, 0)
    d_lses = (weights * (d_lse + dots - (weights * dots).sum(0))).masked_fill(keyless, 0)
    d_outs = [(weight.mT.unsqueeze(-1) * d_out).to(part.dtype) for weight, part in zip(weights, outs, strict=True)]
    return d_outs, list(d_lses)
