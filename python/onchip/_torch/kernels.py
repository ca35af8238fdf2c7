"""The implementations of the operators. The new_* functions only allocate results, and serve as fake kernels."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from onchip import _core
from onchip._arguments import AppendOptions, Gradients, Inputs, NewTokens, Options, PagedOptions, Pages
from onchip._layout import CPU, Layout, aligned_row_length, without_memory
from onchip._torch import launch

# The places in an Inputs of those that have gradients, in the order of Gradients' fields.
DIFFERENTIABLE = tuple(Inputs._fields.index(name) for name in ("q", "k", "v", "sinks", "bias"))


def new_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return launch.new_out(q, v), launch.new_lse(q)


def attention(*inputs: Any, **options: Any) -> tuple[Tensor, Tensor]:
    out, lse = new_results(*inputs)
    launch.attention(Inputs(*inputs), cast(Options, options), out, lse)
    return out, lse


def new_lse(out: Tensor, *inputs: Any, **options: Any) -> Tensor:
    return launch.new_lse(out)


def attention_into(out: Tensor, *inputs: Any, **options: Any) -> Tensor:
    lse = launch.new_lse(out)
    launch.attention(Inputs(*inputs), cast(Options, options), out, lse)
    return lse


def new_gradients(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *inputs: Any, **options: Any
) -> list[Tensor]:
    """One for each differentiable input that is wanted."""
    tensors = [inputs[place] for place, want in zip(DIFFERENTIABLE, wanted, strict=True) if want]
    return [launch.new_empty(tensor, size=tensor.shape) for tensor in tensors]


def attention_backward(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *tensors: Any, **options: Any
) -> list[Tensor]:
    results = new_gradients(wanted, d_out, d_lse, out, lse, *tensors)
    inputs, gradients = Inputs(*tensors), Gradients(d_out, d_lse, *spread(results, wanted))
    d_bias = gradients.d_bias
    if d_bias is not None and d_bias.dtype != launch.bias_dtype(d_bias, inputs.q):
        gradients = gradients._replace(d_bias=launch.new_empty(d_bias, size=d_bias.shape, dtype=torch.float32))
    launch.backward(inputs, cast(Options, options), out, lse, gradients)
    if gradients.d_bias is not d_bias:
        d_bias.copy_(gradients.d_bias)
    return results


def new_merged(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape, dtype=launch.merged_dtype(outs)), launch.new_lse(outs[0])


def quantize(*inputs: Any) -> list[Tensor]:
    return launch.quantize(Inputs(*inputs))


def new_quantized(*inputs: Any) -> list[Tensor]:
    return _new_opaque(3, lambda *layouts: _core.quantized_bytes(Inputs(*layouts)), inputs)


def new_prepared_mask(mask: Tensor) -> Tensor:
    return _new_opaque(1, lambda layout: [_core.prepared_mask_bytes(layout)], [mask])[0]


def paged_attention(out: Tensor, lse: Tensor | None, *tensors: Any, **options: Any) -> None:
    pages, inputs = Pages(*tensors[: len(Pages._fields)]), Inputs(*tensors[len(Pages._fields) :])
    launch.paged_attention(inputs, cast(PagedOptions, options), pages, out, lse)


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    dynamic_k_scale: Tensor | None,
    dynamic_v_scale: Tensor | None,
    q_out: Tensor | None,
    *tensors: Any,
    **options: Any,
) -> None:
    pages, tokens = Pages(*tensors[: len(Pages._fields)]), NewTokens(*tensors[len(Pages._fields) :])
    if dynamic_k_scale is not None:
        pages = pages._replace(k_scale=dynamic_k_scale, v_scale=dynamic_v_scale)
    launch.append_kv(tokens, k_cache, v_cache, pages, cast(AppendOptions, options), q_out)


def spread(results: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Puts None wherever a gradient was not wanted."""
    remaining = iter(results)
    return [next(remaining) if want else None for want in wanted]


def _new_opaque(count: int, sizes_of: Callable[..., Sequence[int]], tensors: Sequence[Any]) -> list[Tensor]:
    """Only the library knows the byte sizes. Asking it would specialise symbolic shapes, so those get unknown sizes."""
    if all(isinstance(size, int) for tensor in tensors if tensor is not None for size in tensor.shape):
        sizes: Sequence[Any] = sizes_of(*(None if tensor is None else _without_memory(tensor) for tensor in tensors))
    else:
        sizes = [torch.library.get_ctx().new_dynamic_size() for _ in range(count)]
    return [launch.new_bytes(tensors[0], size) for size in sizes]


def _without_memory(tensor: Tensor) -> Layout:
    row_length = aligned_row_length(tensor.shape[-1]) if tensor.dim() else None
    device = tensor.device.index or 0 if tensor.is_cuda else CPU
    return without_memory(str(tensor.dtype), device, tensor.shape, row_length)
