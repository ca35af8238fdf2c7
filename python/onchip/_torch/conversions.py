"""Converts arguments to the types that the library takes, with operators that autograd and the compiler see."""

from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Inputs, Pages, replaced
from onchip._layout import INT32_MAX
from onchip._torch import internals


def prepared(inputs: Inputs, draw_seed: bool = False) -> Inputs:
    q, k, v, seed, bias = inputs.q, inputs.k, inputs.v, inputs.dropout_seed_tensor, inputs.bias
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        require_tensor(q, "q")
        require_tensor(k, "k")
        require_tensor(v, "v")
    if bias is not None:
        require_tensor(bias, "bias")
    if internals.is_any_autocast_enabled():
        inputs = replaced(inputs, q=autocast(q), k=autocast(k), v=autocast(v))
    if draw_seed:
        # Drawn on the device, it is new at each replay of a CUDA graph, and the same under activation checkpointing.
        inputs = replaced(inputs, dropout_seed_tensor=torch.randint(2**62, (1,), dtype=torch.int64, device=q.device))
    elif seed is not None and not isinstance(seed, Tensor):
        raise TypeError(f"dropout_seed is {seed!r}; expected an integer or an int64 tensor of shape [1]")
    return with_side_inputs(inputs)


def with_side_inputs(inputs: Inputs) -> Inputs:
    """Converts the sinks, slopes, offsets, indices and descales."""
    q, k, v, sinks, slopes, of_q, of_k, seed, mask, bias, indices, q_descale, k_descale, v_descale = inputs
    if mask is not None:
        require_tensor(mask, "mask")
    if sinks is slopes is of_q is of_k is indices is q_descale is k_descale is v_descale is None:
        return inputs
    sinks, slopes = as_float32(sinks, "sinks"), as_float32(slopes, "alibi_slopes")
    of_q, of_k = as_int32(of_q, "cu_seqlens_q"), as_int32(of_k, "cu_seqlens_k")
    indices = as_int32(indices, "indices")
    if not (q_descale is k_descale is v_descale is None):
        q_descale = _scale(q_descale, "q_descale", q)
        k_descale = _scale(k_descale, "k_descale", q)
        v_descale = _scale(v_descale, "v_descale", q)
    return Inputs(q, k, v, sinks, slopes, of_q, of_k, seed, mask, bias, indices, q_descale, k_descale, v_descale)


def prepared_pages(k_cache: Any, pages: Pages) -> Pages:
    given_table, given_lengths, k_scale, v_scale, rope, offset = pages
    require_tensor(k_cache, "k_cache")
    table, lengths = as_int32(given_table, "page_table"), as_int32(given_lengths, "kv_lens")
    if k_scale is v_scale is rope is offset is None:
        return pages if table is given_table and lengths is given_lengths else Pages(table, lengths)
    if rope is not None:
        require_tensor(rope, "k_rope_cache")
    k_scale, v_scale = _scale(k_scale, "k_scale", k_cache), _scale(v_scale, "v_scale", k_cache)
    return Pages(table, lengths, k_scale, v_scale, rope, as_float32(offset, "k_offset"))


def _scale(scale: Any, name: str, like: Tensor) -> Any:
    if isinstance(scale, float):
        # A fill, unlike a copy from the host, does not synchronise and can be captured in a CUDA graph.
        return like.new_full((), scale, dtype=torch.float32)
    # Dynamic scales are part of the cache, and so are never copied.
    return scale if is_dynamic(scale) else as_float32(scale, name)


def is_dynamic(scale: Any) -> bool:
    return isinstance(scale, Tensor) and scale.dim() >= 3


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a PyTorch tensor, as the first argument is")


def autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = device in ("cpu", "cuda") and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return tensor.to(torch.get_autocast_dtype(device)) if eligible and torch.is_autocast_enabled(device) else tensor


def as_float32(tensor: Tensor | None, name: str) -> Tensor | None:
    if tensor is None:
        return None
    require_tensor(tensor, name)
    return tensor.float() if tensor.dtype != torch.float32 and tensor.is_floating_point() else tensor


def as_int32(tensor: Tensor | None, name: str) -> Tensor | None:
    if tensor is None:
        return None
    require_tensor(tensor, name)
    # An index that is out of range must stay so, not wrap around into a valid one.
    return tensor.clamp(-INT32_MAX, INT32_MAX).int() if tensor.dtype == torch.int64 else tensor
