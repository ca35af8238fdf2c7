"""The implementations of the operators. The new_* functions only allocate results, and serve as fake kernels."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor

from onchip import _core
from onchip._arguments import AppendOptions, Inputs, NewTokens, Options, PagedOptions, Pages, QuantizeOptions
from onchip._layout import CPU, Layout, aligned_row_length, out_shape, without_memory
from onchip._torch import launch

# The places in an Inputs of those that have gradients, in the order of Gradients' fields.
DIFFERENTIABLE = tuple(Inputs._fields.index(name) for name in ("q", "k", "v", "sinks", "bias"))


def new_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
    heads_first = options.get("heads_first")
    return _new_operand(q, out_shape(q.shape, v.shape), heads_first), launch.new_lse(q, heads_first)


def attention(*inputs: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return launch.attention(inputs, cast(Options, options), True, True)


def new_lse(out: Tensor, *inputs: Any, **options: Any) -> Tensor:
    return launch.new_lse(out, options.get("heads_first"))


def attention_into(out: Tensor, *inputs: Any, **options: Any) -> Tensor:
    lse: Tensor = launch.attention(inputs, cast(Options, options), out, True)[1]
    return lse


def new_gradients(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *inputs: Any, **options: Any
) -> list[Tensor]:
    """One for each differentiable input that is wanted."""
    q, k, v, *others = (inputs[place] for place in DIFFERENTIABLE)
    operands = [_new_operand(x, x.shape, options.get("heads_first")) for x in compress((q, k, v), wanted)]
    return operands + [launch.new_empty(x, size=x.shape) for x in compress(others, wanted[3:])]


def attention_backward(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *inputs: Any, **options: Any
) -> list[Tensor]:
    """An operator's list of results cannot hold None, so the gradients that are not wanted are left out."""
    results = launch.backward(inputs, cast(Options, options), out, lse, (d_out, d_lse, *wanted))
    return [result for result in results if result is not None]


def new_merged(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape, dtype=launch.merged_dtype(outs)), launch.new_lse(outs[0])


def quantize(*inputs: Any, **options: Any) -> list[Tensor]:
    return launch.quantize(Inputs(*inputs), cast(QuantizeOptions, options))


def new_quantized(*inputs: Any, **options: Any) -> list[Tensor]:
    return _new_opaque(
        3, lambda *layouts: _core.quantized_bytes(Inputs(*layouts), cast(QuantizeOptions, options)), inputs
    )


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


def _new_operand(like: Tensor, size: Sequence[int], heads_first: str | None) -> Tensor:
    """An output, or the gradient of q, k or v, laid out as the extension lays it out."""
    dtype = torch.bfloat16 if like.dtype == torch.float8_e4m3fn else like.dtype
    if heads_first != "transposed":
        return launch.new_empty(like, size=size, dtype=dtype)
    _, heads, length, dim = (torch.sym_max(side, 1) for side in size)
    return like.new_empty_strided(size, (length * heads * dim, dim, heads * dim, 1), dtype=dtype)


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
