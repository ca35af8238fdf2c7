"""Hands PyTorch's tensors to the library, on the current stream. It runs below autograd and tracing.

If the GPU cannot read a layout, a call is made again with aligned copies. Checking the layouts first would slow every
call for the sake of a few.
"""

from typing import Any

import torch
from torch import Tensor

from onchip import _core
from onchip._arguments import (
    AppendOptions,
    Fields,
    FirstFields,
    Gradients,
    Inputs,
    NewTokens,
    Options,
    PagedOptions,
    Pages,
    QuantizeOptions,
    replaced,
)
from onchip._layout import aligned_row_length, lse_shape, out_shape, unexpand_index

Result = Tensor | bool  # a bool says whether to make a new tensor
_QKV = ("q", "k", "v")
_BIAS = Inputs._fields.index("bias")

# Every result that the extension does not make comes from this, so that tests can fill it with NaN first. Passing
# `size` by keyword saves PyTorch's argument parser a microsecond or two.
new_empty = Tensor.new_empty


def new_out(q: Tensor, v: Tensor) -> Tensor:
    return new_empty(q, size=out_shape(q.shape, v.shape))


def new_lse(q: Tensor, heads_first: str | None = None) -> Tensor:
    return new_empty(q, size=q.shape[:3] if heads_first else lse_shape(q.shape), dtype=torch.float32)


def new_bytes(like: Tensor, size: int) -> Tensor:
    return new_empty(like, size=(size,), dtype=torch.uint8)


def merged_dtype(outs: list[Tensor]) -> torch.dtype:
    return outs[0].dtype if all(part.dtype == outs[0].dtype for part in outs) else torch.float32


def attention(inputs: FirstFields, options: Options, out: Result, lse: Result) -> tuple[Tensor, Any]:
    if len(inputs) > _BIAS and inputs[_BIAS] is not None:
        inputs = _with_readable_bias(Inputs(*inputs))
    try:
        return _core.attention(inputs, options, out, lse)
    except _core.UnreadableLayoutError:
        return _core.attention(_with_readable(Inputs(*inputs), *_QKV), options, out, lse)


def backward(
    inputs: FirstFields,
    options: Options,
    out: Tensor,
    lse: Tensor,
    gradients: FirstFields,
    *,
    shard: bool = False,
    accumulate: bool = False,
) -> tuple[Any, ...]:
    """Writes the tensors of a Gradients, or with `accumulate` adds to them. Returns those from d_q on.

    With `shard`, `out` and `lse` may cover more keys than `inputs.k` holds. Then d_q is this block's share of the
    whole, and the sinks belong to one block only.
    """
    if torch.are_deterministic_algorithms_enabled():
        options = {**options, "deterministic": True}
    bias = inputs[_BIAS] if len(inputs) > _BIAS else None
    if bias is not None:
        inputs = _with_readable_bias(Inputs(*inputs))
    try:
        results = _core.backward(inputs, options, out, lse, gradients, shard, accumulate)
    except _core.UnreadableLayoutError:
        inputs, gradients = _with_readable(Inputs(*inputs), *_QKV), _with_readable(Gradients(*gradients), "d_out")
        results = _core.backward(inputs, options, out, lse, gradients, shard, accumulate)
    if bias is not None and Gradients(*gradients).d_bias is True:
        return *results[:-1], results[-1].to(bias.dtype)
    return results


def quantize(inputs: Inputs, options: QuantizeOptions) -> list[Tensor]:
    try:
        return _quantize(inputs, options)
    except _core.UnreadableLayoutError:
        return _quantize(_with_readable(inputs, *_QKV), options)


def prepare_mask(mask: Tensor) -> Tensor:
    prepared = new_bytes(mask, _core.prepared_mask_bytes(mask))
    _core.prepare_mask(mask, prepared)
    return prepared


def paged_attention(
    inputs: FirstFields, options: PagedOptions, pages: FirstFields, out: Result, lse: Result | None
) -> tuple[Tensor, Any]:
    try:
        return _core.paged_attention(inputs, options, pages, out, lse)
    except _core.UnreadableLayoutError:
        # A copy of the caches would cost more than the call, so an unreadable cache stays an error.
        return _core.paged_attention(_with_readable(Inputs(*inputs), "q"), options, pages, out, lse)


def append_kv(
    tokens: NewTokens,
    k_cache: Tensor,
    v_cache: Tensor | None,
    pages: Pages,
    options: AppendOptions,
    q_out: Tensor | None,
) -> None:
    try:
        _core.append_kv(tokens, k_cache, v_cache, pages, options, q_out)
    except _core.UnreadableLayoutError:
        _core.append_kv(_with_readable(tokens, *_QKV), k_cache, v_cache, pages, options, q_out)


def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    first, dtype = outs[0], merged_dtype(outs)
    # With more parts than one call takes, the result so far is read back, and must not be rounded in between.
    out = new_empty(first, size=first.shape, dtype=torch.float32 if len(outs) > _core.MAX_MERGE_PARTS else dtype)
    lse = new_lse(first)
    merge_into(outs, lses, out, lse)
    return out.to(dtype), lse


def merge_into(outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor) -> None:
    _core.merge(outs, lses, out, lse)


def _quantize(inputs: Inputs, options: QuantizeOptions) -> list[Tensor]:
    q, k, v = (new_bytes(inputs.q, size) for size in _core.quantized_bytes(inputs, options))
    _core.quantize(inputs, options, q, k, v)
    return [q, k, v]


def _with_readable(fields: Fields, *names: str) -> Fields:
    tensors = {name: getattr(fields, name) for name in names}
    copies = {name: _readable(tensor) for name, tensor in tensors.items() if tensor is not None}
    k, v = tensors.get("k"), tensors.get("v")
    if k is not None and v is not None and _is_first_channels(v, k):  # absorbed MLA, which two copies would not be
        copies["v"] = copies["k"][..., : v.shape[-1]]
    return replaced(fields, **copies)


def _is_first_channels(v: Tensor, k: Tensor) -> bool:
    alike = v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.dtype == k.dtype
    return alike and v.shape[:-1] == k.shape[:-1] and v.shape[-1] <= k.shape[-1]


def _with_readable_bias(inputs: Inputs) -> Inputs:
    """Converts its type here, where the strides are real, so that expanded dimensions are not materialised."""
    bias = inputs.bias
    if bias.dtype in (inputs.q.dtype, torch.float32) or not bias.is_floating_point():
        return inputs
    return inputs._replace(bias=bias.detach()[unexpand_index(bias.stride())].float().expand(bias.shape))


def _readable(tensor: Tensor) -> Tensor:
    if _core.is_readable(tensor):
        return tensor
    *leading, dim = tensor.shape
    return new_empty(tensor, size=(*leading, aligned_row_length(dim, tensor.element_size())))[..., :dim].copy_(tensor)
