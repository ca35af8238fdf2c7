"""Translates the arguments of PyTorch's scaled_dot_product_attention into those of onchip.attention."""

import math
from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Inputs, Options
from onchip._scalars import flag, require_precision
from onchip._torch import calls
from onchip._torch.conversions import require_tensor
from onchip._torch.precision import Work, suits


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
) -> Tensor:
    q_shape, k_shape, v_shape = _shape(q, "query"), _shape(k, "key"), _shape(v, "value")
    is_causal, enable_gqa = flag(is_causal, "is_causal"), flag(enable_gqa, "enable_gqa")
    q_len, kv_len = q_shape[-2], k_shape[-2]
    leading: tuple[int, ...] | None = None  # the dimensions before the heads, if they had to be broadcast
    if not (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (q_shape[1] == k_shape[1] or (enable_gqa and k_shape[1] != 0 and q_shape[1] % k_shape[1] == 0))
    ):
        q, k, v, leading = _broadcast(q, k, v, enable_gqa)

    # The result has q's memory layout, because callers rely on that when they view it.
    options: Options = {"scale": scale, "heads_first": "contiguous" if q.is_contiguous() else "transposed"}
    if attn_mask is not None:
        # torch.nn.attention.bias.CausalBias only names a causal mask. Importing it for isinstance would load Dynamo.
        if (variant := getattr(attn_mask, "variant", None)) is not None:
            options["causal"] = variant.name == "LOWER_RIGHT"
            is_causal, attn_mask = is_causal or not options["causal"], None
        else:
            attn_mask = _folded_mask(attn_mask, (*(leading or (q_shape[0],)), q.shape[1], q_len, kv_len))
    if is_causal and q_len > kv_len:
        options["window_right"] = q_len - kv_len
    elif is_causal:
        options["causal"] = True
        if q_len < kv_len and kv_len == v_shape[-2]:
            k, v = k[:, :, :q_len], v[:, :, :q_len]
            attn_mask = None if attn_mask is None else attn_mask[..., :q_len]
    if dropout is not False:  # `training and p` gives False
        options["dropout"] = dropout
    if precision is not None:
        require_precision(precision)
        bias = None if attn_mask is None or attn_mask.dtype == torch.bool else attn_mask
        work = Work(q.shape[0], q_len, k.shape[2], q.shape[1], k.shape[1], is_causal or options.get("causal", False))
        if suits(precision, (q, k, v), work, dropout, bias):
            options["precision"] = precision

    draw_seed = dropout is not None and dropout != 0
    if attn_mask is None and not draw_seed:
        out: Tensor = calls.plain_attention(q, k, v, options, False)[0]
    else:
        is_mask = attn_mask is not None and attn_mask.dtype == torch.bool
        inputs = Inputs(q, k, v, mask=attn_mask) if is_mask else Inputs(q, k, v, bias=attn_mask)
        out = calls.attention(inputs, options, None, False, draw_seed)[0]
    if leading is None:
        return out
    rank = max(len(q_shape), len(k_shape), len(v_shape))
    return out if rank == 4 else out.view((*leading, *out.shape[1:])[-rank:])


def _shape(tensor: Tensor, name: str) -> torch.Size:
    if isinstance(tensor, Tensor) and not tensor.is_nested and len(shape := tensor.shape) >= 2:
        return shape
    require_tensor(tensor, name)
    if tensor.is_nested:
        raise NotImplementedError(f"{name} is a nested tensor; pass its values and offsets to onchip.attention")
    raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [..., length, dim]")


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Returns q, k and v as [batch, heads, length, dim], and the dimensions that make up that batch."""
    rank = max(q.dim(), k.dim(), v.dim(), 4)
    q, k, v = (_with_rank(tensor, rank) for tensor in (q, k, v))
    batch = _batch_shape(q, k, v)
    heads, kv_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    return _as_4d(q, batch, heads), _as_4d(k, batch, kv_heads), _as_4d(v, batch, kv_heads), batch


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _batch_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    shape = []
    for lengths in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        others = [length for length in lengths if length != 1]
        if any(length != others[0] for length in others):
            shapes = [list(tensor.shape) for tensor in (q, k, v)]
            raise ValueError(f"query, key and value have shapes {shapes}; expected leading dimensions that broadcast")
        shape.append(others[0] if others else 1)
    return tuple(shape)


def _head_counts(of_q: int, of_k: int, of_v: int, enable_gqa: bool) -> tuple[int, int]:
    heads = max(of_k, of_v) if of_q == 1 and not enable_gqa else of_q
    for name, count in (("key", of_k), ("value", of_v)):
        if count != heads and count != 1 and not (enable_gqa and count and heads % count == 0):
            expected = "a divisor of that" if enable_gqa else "as many or 1, or a divisor with enable_gqa=True"
            raise ValueError(f"{name} has {count} heads and query has {heads}; expected {expected}")
    return heads, of_k if of_k == of_v else math.lcm(of_k, of_v)


def _as_4d(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """Returns [batch, heads, length, dim], with all leading dimensions flattened."""
    if tensor.shape[-3] != heads and tensor.shape[-3] != 1:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
    if tensor.shape[:-2] != (*batch, heads):
        tensor = tensor.expand(*batch, heads, -1, -1)
    return tensor.flatten(0, -4)


def _folded_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    require_tensor(mask, "attn_mask")
    shape = mask.shape
    if len(shape) > len(scores) or any(shape[at] != 1 and shape[at] != scores[at] for at in range(-len(shape), 0)):
        raise ValueError(f"attn_mask has shape {list(shape)}; expected one that broadcasts to {list(scores)}")
    if len(scores) == 4 and len(shape) > 0:
        return mask
    mask = _with_rank(mask, len(scores))
    if any(size != 1 for size in mask.shape[:-3]):
        mask = mask.expand(*scores[:-3], -1, -1, -1)
    return mask.flatten(0, -4)
