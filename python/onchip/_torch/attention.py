"""onchip.attention on PyTorch tensors."""

from collections.abc import Callable
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from onchip._arguments import Inputs, Options
from onchip._torch import launch, ops
from onchip._torch.gradients import EagerAttention
from onchip._torch.routing import AUTOGRAD, DIRECT, needs_gradient, require_tensor, route

_INT32_MAX = 2**31 - 1


def attention(inputs: Inputs, options: Options, out: Any, return_lse: bool, draw_seed: bool) -> tuple[Any, Any]:
    inputs = prepared(inputs, draw_seed)
    way = route(inputs if out is None else (*inputs, out))
    if way != DIRECT:
        if way == AUTOGRAD:
            return _recorded(EagerAttention.apply, inputs, options, out)
        return _recorded(ops.attention, inputs, _for_operator(options), out)
    if out is None:
        out = launch.new_out(inputs.q, inputs.v)
    else:
        torch.autograd.graph.increment_version(out)
    lse = launch.new_lse(inputs.q) if return_lse else None
    launch.attention(inputs, options, out, lse)
    return out, lse


def prepared(inputs: Inputs, draw_seed: bool) -> Inputs:
    """Converts with ordinary operators, so that autograd and the compiler see each step."""
    q, k, v, sinks, slopes, cu_seqlens_q, cu_seqlens_k, seed = inputs
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        require_tensor(q, "q")
        require_tensor(k, "k")
        require_tensor(v, "v")
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    elif sinks is slopes is cu_seqlens_q is cu_seqlens_k is seed is None and not draw_seed:
        return inputs
    if sinks is not None:
        sinks = _as_float32(sinks, "sinks")
    if slopes is not None:
        slopes = _as_float32(slopes, "alibi_slopes")
    if cu_seqlens_q is not None:
        cu_seqlens_q = _as_int32(cu_seqlens_q, "cu_seqlens_q")
    if cu_seqlens_k is not None:
        cu_seqlens_k = _as_int32(cu_seqlens_k, "cu_seqlens_k")
    if draw_seed:
        # The seed stays on the device: a CUDA graph then draws a new one at each replay, and checkpointing the same.
        seed = torch.randint(2**62, (1,), dtype=torch.int64, device=q.device)
    elif seed is not None and not isinstance(seed, Tensor):
        raise TypeError(f"dropout_seed is {seed!r}; expected an integer or an int64 tensor of shape [1]")
    return Inputs(q, k, v, sinks, slopes, cu_seqlens_q, cu_seqlens_k, seed)


def _recorded(function: Callable[..., Any], inputs: Inputs, options: Options, out: Any) -> tuple[Tensor, Tensor]:
    if needs_gradient(inputs.alibi_slopes):
        raise NotImplementedError("alibi_slopes requires grad, but slopes have no gradient; pass alibi_slopes.detach()")
    if out is None:
        out, lse = function(*inputs, *options)
        return out, lse
    require_tensor(out, "out")
    if any(needs_gradient(tensor) for tensor in (*inputs, out)):
        raise ValueError("out= cannot be differentiated, but a tensor requires grad; omit it or use torch.no_grad()")
    return out, ops.attention_into(out, *inputs, *options)


def _for_operator(options: Options) -> Options:
    """An operator takes only Python's numbers, and torch.compile presents a NumPy scalar as an array."""
    # Reading a hint from a tensor would synchronise and break the graph, which costs more than the hint saves.
    hints = [None if isinstance(hint, Tensor) else hint for hint in (options.max_seqlen_q, options.max_seqlen_k)]
    values: tuple[Any, ...] = (*hints, *options[len(hints) :])
    return Options(*[value.item() if isinstance(value, ndarray) else value for value in values])


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = device in ("cpu", "cuda") and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return tensor.to(torch.get_autocast_dtype(device)) if eligible and torch.is_autocast_enabled(device) else tensor


def _as_float32(tensor: Tensor, name: str) -> Tensor:
    require_tensor(tensor, name)
    return tensor.float() if tensor.dtype != torch.float32 and tensor.is_floating_point() else tensor


def _as_int32(tensor: Tensor, name: str) -> Tensor:
    require_tensor(tensor, name)
    # An offset that is out of range must stay so, not wrap around into a valid one.
    return tensor.clamp(-1, _INT32_MAX).int() if tensor.dtype == torch.int64 else tensor
