"""The implementations and fake kernels of the operators that take functions.

An operator takes the captured tensors of both functions first, and the rest of each Form as keywords.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from onchip import _core
from onchip._arguments import Form
from onchip._torch import kernels, launch

_INPUT_GRADIENTS = len(kernels.DIFFERENTIABLE)


def attention_with_functions(of_score: list[Tensor], of_mask: list[Tensor], *inputs: Any, **options: Any) -> Any:
    return kernels.attention(*inputs, **_with_forms(of_score, of_mask, options))


def new_results(of_score: list[Tensor], of_mask: list[Tensor], *inputs: Any, **options: Any) -> Any:
    return kernels.new_results(*inputs, **options)


def attention_with_functions_into(of_score: list[Tensor], of_mask: list[Tensor], *tensors: Any, **options: Any) -> Any:
    return kernels.attention_into(*tensors, **_with_forms(of_score, of_mask, options))


def new_lse(of_score: list[Tensor], of_mask: list[Tensor], *tensors: Any, **options: Any) -> Tensor:
    return kernels.new_lse(*tensors, **options)


def attention_with_functions_backward(
    of_score: list[Tensor], of_mask: list[Tensor], wanted: Sequence[bool], *tensors: Any, **options: Any
) -> list[Tensor]:
    """`wanted` has a flag for each differentiable input, and then for each tensor of the score function."""
    d_out, d_lse, out, lse, *inputs = tensors
    captured = list(compress(of_score, wanted[_INPUT_GRADIENTS:]))
    sums = [launch.new_empty(tensor, size=tensor.shape, dtype=torch.float32) for tensor in captured]
    gradients = (d_out, d_lse, *wanted[:_INPUT_GRADIENTS], kernels.spread(sums, wanted[_INPUT_GRADIENTS:]))
    results = launch.backward(tuple(inputs), _with_forms(of_score, of_mask, options), out, lse, gradients)
    of_inputs = [result for result in results if result is not None]
    return of_inputs + [total.to(tensor.dtype) for total, tensor in zip(sums, captured, strict=True)]


def new_gradients(
    of_score: list[Tensor], of_mask: list[Tensor], wanted: Sequence[bool], *tensors: Any, **options: Any
) -> list[Tensor]:
    of_captured = [launch.new_empty(x, size=x.shape) for x in compress(of_score, wanted[_INPUT_GRADIENTS:])]
    return kernels.new_gradients(wanted, *tensors, **options) + of_captured


def paged_attention_with_functions(
    of_score: list[Tensor], of_mask: list[Tensor], *tensors: Any, **options: Any
) -> None:
    kernels.paged_attention(*tensors, **_with_forms(of_score, of_mask, options))


def classify_tiles(any_kept: Tensor, all_kept: Tensor, q_len: int, kv_len: int, tile: int, *form: Any) -> None:
    _core.classify_tiles(Form(*form), q_len, kv_len, tile, any_kept, all_kept)


def _with_forms(of_score: list[Tensor], of_mask: list[Tensor], options: dict[str, Any]) -> Any:
    for name, tensors in (("score", of_score), ("mask", of_mask)):
        nodes, integers, reals = (options.pop(f"{name}_{field}") for field in ("nodes", "integers", "reals"))
        options[f"{name}_mod"] = Form(nodes, integers, reals, tensors) if nodes else None
    return options
