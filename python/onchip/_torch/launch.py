"""Hands PyTorch's memory and current stream to the library. Nothing here knows of autograd or tracing."""

import torch
from torch import Tensor

from onchip import _core
from onchip._arguments import Gradients, Inputs, Options
from onchip._layout import lse_shape, out_shape, readable_row_length

# Every result and workspace comes from here, so that tests can hand out dirty memory. Passing `size` by
# keyword saves PyTorch's argument parser a microsecond or two.
new_empty = Tensor.new_empty


def new_out(q: Tensor, v: Tensor) -> Tensor:
    return new_empty(q, size=out_shape(q.shape, v.shape))


def new_lse(q: Tensor) -> Tensor:
    return new_empty(q, size=lse_shape(q.shape), dtype=torch.float32)


def merged_dtype(outs: list[Tensor]) -> torch.dtype:
    return outs[0].dtype if all(part.dtype == outs[0].dtype for part in outs) else torch.float32


def attention(inputs: Inputs, options: Options, out: Tensor, lse: Tensor | None) -> None:
    stream = _current_stream(inputs.q)
    try:
        _core.attention(inputs, options, out, lse, _new_workspace, stream)
    except _core.UnreadableLayoutError:
        _core.attention(_with_readable_qkv(inputs), options, out, lse, _new_workspace, stream)


def backward(
    inputs: Inputs, options: Options, out: Tensor, lse: Tensor, gradients: Gradients, accumulate: bool = False
) -> None:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    stream = _current_stream(inputs.q)
    try:
        _core.backward(inputs, options, out, lse, gradients, accumulate, _new_workspace, stream)
    except _core.UnreadableLayoutError:
        gradients = gradients._replace(d_out=_readable(gradients.d_out))
        _core.backward(_with_readable_qkv(inputs), options, out, lse, gradients, accumulate, _new_workspace, stream)


def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    first, dtype = outs[0], merged_dtype(outs)
    # With more parts than one call takes, the result so far is read back, and must not be rounded in between.
    out = new_empty(first, size=first.shape, dtype=torch.float32 if len(outs) > _core.MAX_MERGE_PARTS else dtype)
    lse = new_lse(first)
    _core.merge(outs, lses, out, lse, _current_stream(first))
    return out.to(dtype), lse


def _new_workspace(like: Tensor, size: int) -> Tensor:
    # The allocator aligns to 512 bytes, and reuses freed memory only in stream order.
    return new_empty(like, size=(size,), dtype=torch.uint8)


def _current_stream(tensor: Tensor) -> int:
    # torch.cuda.current_stream builds a Stream object, which takes several microseconds.
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def _with_readable_qkv(inputs: Inputs) -> Inputs:
    return inputs._replace(q=_readable(inputs.q), k=_readable(inputs.k), v=_readable(inputs.v))


def _readable(tensor: Tensor) -> Tensor:
    if _core.is_readable(tensor):
        return tensor
    *sides, dim = tensor.shape
    return new_empty(tensor, size=(*sides, readable_row_length(dim)))[..., :dim].copy_(tensor)
