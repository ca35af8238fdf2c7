"""Autograd under torch.func, which cannot use the formulas that torch.library registers for an operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Inputs
from onchip._torch import gradients, internals, kernels, ops
from onchip._torch.routing import refuse_gradient_of_slopes

_SLOPES = Inputs._fields.index("alibi_slopes")


def attention(inputs: Inputs, options: dict[str, Any]) -> Any:
    return _attention(*inputs, _Options(options)) if _applies(inputs.q) else ops.attention(*inputs, **options)


def merge(outs: list[Tensor], lses: list[Tensor]) -> Any:
    return _merge(*outs, *lses) if _applies(outs[0]) else ops.merge(outs, lses)


def _applies(tensor: Tensor) -> bool:
    """A tensor does not tell whether an outer transform wants its gradient. functionalize takes no Function."""
    if torch.compiler.is_compiling() or not internals.has_func_transforms():
        return False
    return not internals.is_functional(tensor)


class _Options:
    """torch.func would take a dict or a list apart, as it looks for tensors."""

    def __init__(self, keywords: dict[str, Any], wanted: Sequence[bool] = ()) -> None:
        self.keywords, self.wanted = keywords, wanted


class _Attention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return ops.attention(*arguments[:-1], **arguments[-1].keywords)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
        gradients.save_attention(ctx, inputs[:-1], inputs[-1].keywords, output)
        ctx.set_materialize_grads(True)  # PyTorch 2.6 cannot map over a gradient that is None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *inputs = ctx.saved_tensors
        if ctx.needs_input_grad[_SLOPES]:
            refuse_gradient_of_slopes()
        wanted = [ctx.needs_input_grad[place] for place in kernels.DIFFERENTIABLE]
        present = _backward(d_out, d_lse, out, lse, *inputs, _Options(ctx.options, wanted))
        return gradients.in_places(kernels.spread(present, wanted), len(inputs) + 1)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        *tensors, options = arguments
        return tuple(ops.attention_backward(options.wanted, *tensors, **options.keywords))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """torch.func requires it, though there is nothing to save."""

    backward = staticmethod(gradients.refuse_second_order)


class _Merge(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*parts: Tensor) -> Any:
        return ops.merge(parts[: len(parts) // 2], parts[len(parts) // 2 :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Tensor], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, ...]:
        d_outs, d_lses = gradients.of_merge(ctx, d_out, d_lse)
        return (*d_outs, *d_lses)


_attention: Callable[..., Any] = _Attention.apply
_backward: Callable[..., Any] = _Backward.apply
_merge: Callable[..., Any] = _Merge.apply
