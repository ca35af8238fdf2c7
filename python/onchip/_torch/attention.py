"""onchip.attention on PyTorch tensors."""

from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Inputs, Options
from onchip._torch import launch, ops
from onchip._torch.conversions import as_float32, as_int32, autocast
from onchip._torch.gradients import eager_attention
from onchip._torch.routing import AUTOGRAD, DIRECT, needs_gradient, refuse_gradients, require_tensor, route
from onchip._torch.schemas import for_operator


def attention(inputs: Inputs, options: Options, out: Any, return_lse: bool, draw_seed: bool) -> tuple[Any, Any]:
    inputs = prepared(inputs, draw_seed)
    way = route(inputs if out is None else (*inputs, out))
    if way != DIRECT:
        return _through_pytorch(way, inputs, options, out)
    if out is None:
        out = launch.new_out(inputs.q, inputs.v)
    else:
        torch.autograd.graph.increment_version(out)
    lse = launch.new_lse(out) if return_lse else None
    launch.attention(inputs, options, out, lse)
    return out, lse


def prepared(inputs: Inputs, draw_seed: bool) -> Inputs:
    """Converts with ordinary operators, so that autograd and the compiler see each step."""
    q, k, v, *optional = inputs
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        require_tensor(q, "q")
        require_tensor(k, "k")
        require_tensor(v, "v")
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    elif not draw_seed and _are_absent(optional):
        return inputs
    if inputs.mask is not None:
        require_tensor(inputs.mask, "mask")
    if inputs.bias is not None:
        require_tensor(inputs.bias, "bias")
    seed = inputs.dropout_seed_tensor
    if draw_seed:
        # Drawn on the device, it is new at each replay of a CUDA graph, and the same under activation checkpointing.
        seed = torch.randint(2**62, (1,), dtype=torch.int64, device=q.device)
    elif seed is not None and not isinstance(seed, Tensor):
        raise TypeError(f"dropout_seed is {seed!r}; expected an integer or an int64 tensor of shape [1]")
    return Inputs(
        q,
        k,
        v,
        sinks=as_float32(inputs.sinks, "sinks"),
        alibi_slopes=as_float32(inputs.alibi_slopes, "alibi_slopes"),
        cu_seqlens_q=as_int32(inputs.cu_seqlens_q, "cu_seqlens_q"),
        cu_seqlens_k=as_int32(inputs.cu_seqlens_k, "cu_seqlens_k"),
        dropout_seed_tensor=seed,
        mask=inputs.mask,
        bias=inputs.bias,
    )


def _are_absent(tensors: list[Any]) -> bool:
    for tensor in tensors:  # noqa: SIM110 - all() over a generator takes several times as long
        if tensor is not None:
            return False
    return True


def _through_pytorch(way: str, inputs: Inputs, options: Options, out: Any) -> tuple[Any, Any]:
    if options["precision"] == "fp8" or "quantized_shapes" in options:
        refuse_gradients(inputs, "FP8 attention")
    if needs_gradient(inputs.alibi_slopes):
        raise NotImplementedError("alibi_slopes requires grad, but slopes have no gradient; pass alibi_slopes.detach()")
    if out is not None:
        require_tensor(out, "out")
        if any(needs_gradient(tensor) for tensor in (*inputs, out)):
            raise ValueError(
                "out= cannot be differentiated, but a tensor requires grad; omit it or use torch.no_grad()"
            )
        return out, ops.attention_into(out, *inputs, **for_operator(options))
    if way == AUTOGRAD:
        out, lse = eager_attention(*inputs, options)
    else:
        out, lse = ops.attention(*inputs, **for_operator(options))
    return out, lse
