"""onchip.attention on PyTorch tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Inputs, Options
from onchip._torch import kernels, launch, ops
from onchip._torch.conversions import as_float32, as_int32, autocast, for_operator
from onchip._torch.gradients import EagerAttention
from onchip._torch.routing import AUTOGRAD, DIRECT, needs_gradient, refuse_gradients, require_tensor, route


def attention(inputs: Inputs, options: Options, out: Any, return_lse: bool, draw_seed: bool) -> tuple[Any, Any]:
    inputs = prepared(inputs, draw_seed)
    way = route(inputs if out is None else (*inputs, out))
    if way != DIRECT:
        if way == AUTOGRAD:
            return _recorded(EagerAttention.apply, inputs, options, out)
        return _recorded(ops.attention, inputs, for_operator(options), out)
    if out is None:
        out = launch.new_out(inputs.q, inputs.v)
    else:
        torch.autograd.graph.increment_version(out)
    lse = launch.new_lse(out) if return_lse else None
    launch.attention(inputs, options, out, lse)
    return out, lse


def prepared(inputs: Inputs, draw_seed: bool) -> Inputs:
    """Converts with ordinary operators, so that autograd and the compiler see each step."""
    q, k, v, sinks, slopes, cu_seqlens_q, cu_seqlens_k, seed, mask, bias = inputs
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        require_tensor(q, "q")
        require_tensor(k, "k")
        require_tensor(v, "v")
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    elif sinks is slopes is cu_seqlens_q is cu_seqlens_k is seed is mask is bias is None and not draw_seed:
        return inputs
    sinks, slopes = as_float32(sinks, "sinks"), as_float32(slopes, "alibi_slopes")
    cu_seqlens_q, cu_seqlens_k = as_int32(cu_seqlens_q, "cu_seqlens_q"), as_int32(cu_seqlens_k, "cu_seqlens_k")
    if mask is not None:
        require_tensor(mask, "mask")
    if bias is not None:
        require_tensor(bias, "bias")
    if draw_seed:
        # The seed stays on the device: a CUDA graph then draws a new one at each replay, and checkpointing the same.
        seed = torch.randint(2**62, (1,), dtype=torch.int64, device=q.device)
    elif seed is not None and not isinstance(seed, Tensor):
        raise TypeError(f"dropout_seed is {seed!r}; expected an integer or an int64 tensor of shape [1]")
    return Inputs(q, k, v, sinks, slopes, cu_seqlens_q, cu_seqlens_k, seed, mask, bias)


def _recorded(function: Callable[..., Any], inputs: Inputs, options: Options, out: Any) -> tuple[Tensor, Tensor]:
    if options.precision == "fp8" or options.quantized_shapes is not None:
        refuse_gradients(inputs, "FP8 attention")
    if needs_gradient(inputs.alibi_slopes):
        raise NotImplementedError("alibi_slopes requires grad, but slopes have no gradient; pass alibi_slopes.detach()")
    if out is None:
        out, lse = function(*kernels.pack(inputs, options))
        return out, lse
    require_tensor(out, "out")
    if any(needs_gradient(tensor) for tensor in (*inputs, out)):
        raise ValueError("out= cannot be differentiated, but a tensor requires grad; omit it or use torch.no_grad()")
    return out, ops.attention_into(out, *kernels.pack(inputs, options))
