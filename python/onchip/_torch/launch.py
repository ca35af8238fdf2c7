"""Hands PyTorch's memory and current stream to the library. Nothing here knows of autograd or tracing."""

import torch
from torch import Tensor

from onchip import _core
from onchip._arguments import AppendOptions, Gradients, Inputs, NewTokens, Options, PagedOptions, Pages
from onchip._layout import lse_shape, out_shape, readable_row_length, without_repeats

# Every result and workspace comes from here, so that tests can hand out dirty memory. Passing `size` by
# keyword saves PyTorch's argument parser a microsecond or two.
new_empty = Tensor.new_empty


def new_out(q: Tensor, v: Tensor) -> Tensor:
    return new_empty(q, size=out_shape(q.shape, v.shape))


def new_lse(q: Tensor) -> Tensor:
    return new_empty(q, size=lse_shape(q.shape), dtype=torch.float32)


def new_bytes(like: Tensor, size: int) -> Tensor:
    # The GPU's allocator aligns to 512 bytes, and reuses freed memory only in stream order.
    return new_empty(like, size=(size,), dtype=torch.uint8)


def bias_dtype(bias: Tensor, q: Tensor) -> torch.dtype:
    """The type in which the library reads this bias, and writes its gradient."""
    return torch.float32 if bias.dtype != q.dtype and bias.is_floating_point() else bias.dtype


def merged_dtype(outs: list[Tensor]) -> torch.dtype:
    return outs[0].dtype if all(part.dtype == outs[0].dtype for part in outs) else torch.float32


def attention(inputs: Inputs, options: Options, out: Tensor, lse: Tensor | None) -> None:
    if inputs.bias is not None:
        inputs = _with_readable_bias(inputs)
    stream = _current_stream(inputs.q)
    try:
        _core.attention(inputs, options, out, lse, new_bytes, stream)
    except _core.UnreadableLayoutError:
        _core.attention(_with_readable_qkv(inputs), options, out, lse, new_bytes, stream)


def backward(
    inputs: Inputs, options: Options, out: Tensor, lse: Tensor, gradients: Gradients, accumulate: bool = False
) -> None:
    if torch.are_deterministic_algorithms_enabled():
        options = {**options, "deterministic": True}
    if inputs.bias is not None:
        inputs = _with_readable_bias(inputs)
    stream = _current_stream(inputs.q)
    try:
        _core.backward(inputs, options, out, lse, gradients, accumulate, new_bytes, stream)
    except _core.UnreadableLayoutError:
        gradients = gradients._replace(d_out=_readable(gradients.d_out))
        _core.backward(_with_readable_qkv(inputs), options, out, lse, gradients, accumulate, new_bytes, stream)


def quantize(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    try:
        return _quantize(inputs)
    except _core.UnreadableLayoutError:
        return _quantize(_with_readable_qkv(inputs))


def prepare_mask(mask: Tensor) -> Tensor:
    prepared = new_bytes(mask, _core.prepared_mask_bytes(mask))
    _core.prepare_mask(mask, prepared, _current_stream(mask))
    return prepared


def paged_attention(inputs: Inputs, options: PagedOptions, pages: Pages, out: Tensor, lse: Tensor | None) -> None:
    stream = _current_stream(inputs.q)
    try:
        _core.paged_attention(inputs, options, pages, out, lse, new_bytes, stream)
    except _core.UnreadableLayoutError:
        # A copy of the caches would cost more than the call, so an unreadable one stays an error.
        inputs = inputs._replace(q=_readable(inputs.q))
        _core.paged_attention(inputs, options, pages, out, lse, new_bytes, stream)


def append_kv(
    tokens: NewTokens, k_cache: Tensor, v_cache: Tensor, pages: Pages, options: AppendOptions, q_out: Tensor | None
) -> None:
    stream = _current_stream(tokens.k)
    try:
        _core.append_kv(tokens, k_cache, v_cache, pages, options, q_out, stream)
    except _core.UnreadableLayoutError:
        q = None if tokens.q is None else _readable(tokens.q)
        tokens = tokens._replace(k=_readable(tokens.k), v=_readable(tokens.v), q=q)
        _core.append_kv(tokens, k_cache, v_cache, pages, options, q_out, stream)


def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    first, dtype = outs[0], merged_dtype(outs)
    # With more parts than one call takes, the result so far is read back, and must not be rounded in between.
    out = new_empty(first, size=first.shape, dtype=torch.float32 if len(outs) > _core.MAX_MERGE_PARTS else dtype)
    lse = new_lse(first)
    _core.merge(outs, lses, out, lse, _current_stream(first))
    return out.to(dtype), lse


def _quantize(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (new_bytes(inputs.q, size) for size in _core.quantized_bytes(inputs))
    _core.quantize(inputs, q, k, v, _current_stream(inputs.q))
    return q, k, v


def _current_stream(tensor: Tensor) -> int:
    # torch.cuda.current_stream builds a Stream object, which takes several microseconds.
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def _with_readable_qkv(inputs: Inputs) -> Inputs:
    return inputs._replace(q=_readable(inputs.q), k=_readable(inputs.k), v=_readable(inputs.v))


def _with_readable_bias(inputs: Inputs) -> Inputs:
    """Converts here, below autograd and the compiler, where the strides show which sides are expanded."""
    bias, dtype = inputs.bias, bias_dtype(inputs.bias, inputs.q)
    if bias.dtype == dtype:
        return inputs
    return inputs._replace(bias=bias.detach()[without_repeats(bias.stride())].to(dtype).expand(bias.shape))


def _readable(tensor: Tensor) -> Tensor:
    if _core.is_readable(tensor):
        return tensor
    *sides, dim = tensor.shape
    return new_empty(tensor, size=(*sides, readable_row_length(dim)))[..., :dim].copy_(tensor)
