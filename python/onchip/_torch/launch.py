"""Hands PyTorch's memory and current stream to the library. It runs below autograd and tracing."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from onchip import _core
from onchip._arguments import AppendOptions, Gradients, Inputs, NewTokens, Options, PagedOptions, Pages
from onchip._layout import aligned_row_length, lse_shape, out_shape, unexpand_index
from onchip._torch import internals

_Result = TypeVar("_Result")
_QKV = ("q", "k", "v")

# Every result and workspace comes from these two, so that tests can fill them with NaN first. Passing `size` by
# keyword saves PyTorch's argument parser a microsecond or two.
new_empty = Tensor.new_empty
new_empty_strided = Tensor.new_empty_strided


def new_operand(like: Tensor, size: Sequence[int], heads_first: str | None) -> Tensor:
    """An output, or the gradient of q, k or v."""
    if heads_first != "transposed":
        return new_empty(like, size=size)
    _, heads, length, dim = size
    return new_empty_strided(like, size, (length * heads * dim, dim, heads * dim, 1))


def new_out(q: Tensor, v: Tensor, heads_first: str | None = None) -> Tensor:
    return new_operand(q, out_shape(q.shape, v.shape), heads_first)


def new_lse(q: Tensor, heads_first: str | None = None) -> Tensor:
    return new_empty(q, size=q.shape[:3] if heads_first else lse_shape(q.shape), dtype=torch.float32)


def new_bytes(like: Tensor, size: int) -> Tensor:
    # This suits a workspace: the GPU's allocator aligns to 512 bytes, and reuses freed memory only in stream order.
    return new_empty(like, size=(size,), dtype=torch.uint8)


def bias_dtype(bias: Tensor, q: Tensor) -> torch.dtype:
    """The type in which the library reads this bias, and writes its gradient."""
    return torch.float32 if bias.dtype != q.dtype and bias.is_floating_point() else bias.dtype


def merged_dtype(outs: list[Tensor]) -> torch.dtype:
    return outs[0].dtype if all(part.dtype == outs[0].dtype for part in outs) else torch.float32


def attention(inputs: Inputs, options: Options, out: Tensor, lse: Tensor | None) -> None:
    if inputs.bias is not None:
        inputs = _with_readable_bias(inputs)
    _call(_core.attention, _QKV, inputs, options, out, lse, new_bytes, _current_stream(inputs.q))


def backward(
    inputs: Inputs, options: Options, out: Tensor, lse: Tensor, gradients: Gradients, accumulate: bool = False
) -> None:
    """Writes the tensors in `gradients`, or with `accumulate` adds to them.

    `out` and `lse` may cover more keys than `inputs.k` holds. Then d_q is this block's share of the whole, and the
    sinks belong to one block only.
    """
    if torch.are_deterministic_algorithms_enabled():
        options = {**options, "deterministic": True}
    if inputs.bias is not None:
        inputs = _with_readable_bias(inputs)
    stream = _current_stream(inputs.q)
    _call(_core.backward, (*_QKV, "d_out"), inputs, options, out, lse, gradients, accumulate, new_bytes, stream)


def quantize(inputs: Inputs) -> list[Tensor]:
    return _call(_quantize, _QKV, inputs)


def prepare_mask(mask: Tensor) -> Tensor:
    prepared = new_bytes(mask, _core.prepared_mask_bytes(mask))
    _core.prepare_mask(mask, prepared, _current_stream(mask))
    return prepared


def paged_attention(inputs: Inputs, options: PagedOptions, pages: Pages, out: Tensor, lse: Tensor | None) -> None:
    # A copy of the caches would cost more than the call, so an unreadable cache stays an error.
    _call(_core.paged_attention, ("q",), inputs, options, pages, out, lse, new_bytes, _current_stream(inputs.q))


def append_kv(
    tokens: NewTokens,
    k_cache: Tensor,
    v_cache: Tensor | None,
    pages: Pages,
    options: AppendOptions,
    q_out: Tensor | None,
) -> None:
    _call(_core.append_kv, _QKV, tokens, k_cache, v_cache, pages, options, q_out, _current_stream(tokens.k))


def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    first, dtype = outs[0], merged_dtype(outs)
    # With more parts than one call takes, the result so far is read back, and must not be rounded in between.
    out = new_empty(first, size=first.shape, dtype=torch.float32 if len(outs) > _core.MAX_MERGE_PARTS else dtype)
    lse = new_lse(first)
    merge_into(outs, lses, out, lse)
    return out.to(dtype), lse


def merge_into(outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor) -> None:
    _core.merge(outs, lses, out, lse, _current_stream(out))


def _call(function: Callable[..., _Result], copyable: tuple[str, ...], *arguments: Any) -> _Result:
    """If the GPU cannot read a layout, calls again with aligned copies of the named tuples' `copyable` fields.

    Checking the layouts first would slow every call for the sake of a few.
    """
    try:
        return function(*arguments)
    except _core.UnreadableLayoutError:
        return function(*(_with_readable(argument, copyable) for argument in arguments))


def _with_readable(argument: Any, names: tuple[str, ...]) -> Any:
    if not hasattr(argument, "_replace"):
        return argument
    tensors = {name: getattr(argument, name, None) for name in names}
    return argument._replace(**{name: _readable(x) for name, x in tensors.items() if x is not None})


def _quantize(inputs: Inputs) -> list[Tensor]:
    q, k, v = (new_bytes(inputs.q, size) for size in _core.quantized_bytes(inputs))
    _core.quantize(inputs, q, k, v, _current_stream(inputs.q))
    return [q, k, v]


def _current_stream(tensor: Tensor) -> int:
    return internals.raw_stream(tensor.get_device()) if tensor.is_cuda else 0


def _with_readable_bias(inputs: Inputs) -> Inputs:
    """Converts its type here, where the strides are real, so that expanded dimensions are not materialised."""
    bias, dtype = inputs.bias, bias_dtype(inputs.bias, inputs.q)
    if bias.dtype == dtype:
        return inputs
    return inputs._replace(bias=bias.detach()[unexpand_index(bias.stride())].to(dtype).expand(bias.shape))


def _readable(tensor: Tensor) -> Tensor:
    if _core.is_readable(tensor):
        return tensor
    *leading, dim = tensor.shape
    return new_empty(tensor, size=(*leading, aligned_row_length(dim)))[..., :dim].copy_(tensor)
