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
    heads_first = options.get("heads_first")
    return launch.new_out(q, v, heads_first), launch.new_lse(q, heads_first)


def attention(*inputs: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return forward(Inputs(*inputs), cast(Options, options))


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    heads_first = options.get("heads_first")
    out, lse = launch.new_out(inputs.q, inputs.v, heads_first), launch.new_lse(inputs.q, heads_first)
    launch.attention(inputs, options, out, lse)
    return out, lse


def new_lse(out: Tensor, *inputs: Any, **options: Any) -> Tensor:
    return launch.new_lse(out, options.get("heads_first"))


def attention_into(out: Tensor, *inputs: Any, **options: Any) -> Tensor:
    lse = new_lse(out, **options)
    launch.attention(Inputs(*inputs), cast(Options, options), out, lse)
    return lse


def new_gradients(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *inputs: Any, **options: Any
) -> list[Tensor]:
    """One for each differentiable input that is wanted."""
    return _present(_new_gradients(wanted, Inputs(*inputs), options.get("heads_first")))


def attention_backward(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *inputs: Any, **options: Any
) -> list[Tensor]:
    return _present(backward(wanted, d_out, d_lse, out, lse, Inputs(*inputs), cast(Options, options)))


def backward(
    wanted: Sequence[bool],
    d_out: Tensor,
    d_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    inputs: Inputs,
    options: Options,
) -> Sequence[Tensor | None]:
    """The gradient of each differentiable input, or None where it is not wanted."""
    results = _new_gradients(wanted, inputs, options.get("heads_first"))
    gradients = Gradients(d_out, d_lse, *results)
    d_bias = gradients.d_bias
    if d_bias is not None and d_bias.dtype != launch.bias_dtype(d_bias, inputs.q):
        gradients = gradients._replace(d_bias=launch.new_empty(d_bias, size=d_bias.shape, dtype=torch.float32))
    launch.backward(inputs, options, out, lse, gradients)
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
    v_cache: Tensor | None,
    dynamic_k_scale: Tensor | None,
    dynamic_v_scale: Tensor | None,
    written_rope_cache: Tensor | None,
    q_out: Tensor | None,
    *tensors: Any,
    **options: Any,
) -> None:
    pages, tokens = Pages(*tensors[: len(Pages._fields)]), NewTokens(*tensors[len(Pages._fields) :])
    pages = pages._replace(k_rope_cache=written_rope_cache)
    if dynamic_k_scale is not None:
        pages = pages._replace(k_scale=dynamic_k_scale, v_scale=dynamic_v_scale)
    launch.append_kv(tokens, k_cache, v_cache, pages, cast(AppendOptions, options), q_out)


def spread(results: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Puts None wherever a gradient was not wanted."""
    remaining = iter(results)
    return [next(remaining) if want else None for want in wanted]


def _present(results: Sequence[Tensor | None]) -> list[Tensor]:
    """An operator's list of results cannot hold None."""
    return [result for result in results if result is not None]


def _new_gradients(wanted: Sequence[bool], inputs: Inputs, heads_first: str | None) -> Sequence[Tensor | None]:
    q, k, v, sinks, bias = inputs.q, inputs.k, inputs.v, inputs.sinks, inputs.bias
    return (
        launch.new_operand(q, q.shape, heads_first) if wanted[0] else None,
        launch.new_operand(k, k.shape, heads_first) if wanted[1] else None,
        launch.new_operand(v, v.shape, heads_first) if wanted[2] else None,
        launch.new_empty(sinks, size=sinks.shape) if wanted[3] else None,
        launch.new_empty(bias, size=bias.shape) if wanted[4] else None,
    )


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
