"""Autograd formulas of the operators."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from onchip._arguments import Inputs
from onchip._torch import internals, kernels, launch
from onchip._torch.routing import DIRECT, route
from onchip._torch.schemas import for_operator


def save_attention(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.options = keyword_only_inputs
    ctx.save_for_backward(*output, *inputs)
    ctx.set_materialize_grads(False)


def of_attention(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    return in_places(_wanted([needed[place] for place in kernels.DIFFERENTIABLE], ctx, d_out, d_lse), len(needed))


def _wanted(wanted: Sequence[bool], ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Sequence[Tensor | None]:
    """For each of the first differentiable inputs, its gradient, or None where that is not wanted."""
    saved = ctx.saved_tensors
    out, lse, inputs = saved[0], saved[1], saved[2:]
    if d_out is None:
        d_out = torch.zeros_like(out)
    if route((d_out, d_lse, *saved)) == DIRECT:
        return launch.backward(inputs, ctx.options, out, lse, (d_out, d_lse, *wanted))[: len(wanted)]
    flags, options = [*wanted] + [False] * (len(kernels.DIFFERENTIABLE) - len(wanted)), for_operator(ctx.options)
    present = torch.ops.onchip.attention_backward.default(flags, d_out, d_lse, out, lse, *Inputs(*inputs), **options)
    return kernels.spread(present, wanted)


def in_places(results: Sequence[Tensor | None], arguments: int) -> tuple[Tensor | None, ...]:
    """The gradients of the differentiable inputs, among a None for each other argument."""
    gradients: list[Tensor | None] = [None] * arguments
    for index, place in enumerate(kernels.DIFFERENTIABLE):
        gradients[place] = results[index]
    return tuple(gradients)


class _EagerAttention(torch.autograd.Function):
    """Autograd for eager calls. The wrapper that torch.library generates takes hundreds of microseconds a call.

    It takes the first differentiable inputs, then the FirstFields of an Inputs, the options, and `return_lse`.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
        inputs, options, return_lse = arguments[-3:]
        results = launch.attention(inputs, options, True, True)
        save_attention(ctx, inputs, options, results)
        return results if return_lse else results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        return *_wanted(ctx.needs_input_grad[:-3], ctx, d_out, d_lse), None, None, None


eager_attention = internals.bare_apply(_EagerAttention)


def save_functions(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    score_tensors, mask_tensors, *rest = inputs
    ctx.score_count = len(score_tensors)
    save_attention(ctx, (*rest, *score_tensors, *mask_tensors), keyword_only_inputs, output)


def of_functions(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *saved = ctx.saved_tensors
    inputs, captured = saved[: len(Inputs._fields)], saved[len(Inputs._fields) :]
    score_tensors, mask_tensors = captured[: ctx.score_count], captured[ctx.score_count :]
    of_score_tensors, _, *needed = ctx.needs_input_grad
    wanted = [*(needed[place] for place in kernels.DIFFERENTIABLE), *of_score_tensors]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    present = torch.ops.onchip.attention_with_functions_backward.default(
        score_tensors, mask_tensors, wanted, d_out, d_lse, out, lse, *inputs, **ctx.options
    )
    results = kernels.spread(present, wanted)
    return results[len(kernels.DIFFERENTIABLE) :], [None] * len(mask_tensors), *in_places(results, len(needed))


def refuse_second_order(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("onchip.attention has no second derivative: its gradients cannot be differentiated again")


def save_merge(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: tuple[Tensor, Tensor]) -> None:
    outs, lses = inputs
    ctx.save_for_backward(*outs, *lses)


def of_merge(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """With w = softmax(lses): d_outs = w * d_out, and d_lses = w * (d_lse + d_out . (outs - out))."""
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
