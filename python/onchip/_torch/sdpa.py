"""Translates the arguments of PyTorch's scaled_dot_product_attention into those of onchip.attention."""

import math
from typing import Any

import torch
from torch import Tensor

import onchip
from onchip._scalars import flag
from onchip._torch.conversions import require_tensor


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, is_causal: bool, enable_gqa: bool, **options: Any
) -> Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(tensor, name)
        if tensor.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor; pass its values and offsets to onchip.attention")
        if tensor.dim() < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [..., length, dim]")
    is_causal, enable_gqa = flag(is_causal, "is_causal"), flag(enable_gqa, "enable_gqa")
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    batch = _batch_shape(q, k, v)
    heads, kv_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    q, k, v = _as_4d(q, batch, heads), _as_4d(k, batch, kv_heads), _as_4d(v, batch, kv_heads)
    q_len, kv_len = q.shape[2], k.shape[2]

    # torch.nn.attention.bias.CausalBias only names a causal mask. Importing it for isinstance would load Dynamo.
    if (variant := getattr(attn_mask, "variant", None)) is not None:
        options["causal"] = variant.name == "LOWER_RIGHT"
        is_causal, attn_mask = is_causal or not options["causal"], None
    if attn_mask is not None:
        attn_mask = _folded_mask(attn_mask, (*batch, heads, q_len, kv_len))
    if is_causal and q_len > kv_len:
        options["window"] = (None, q_len - kv_len)
    elif is_causal:
        options["causal"] = True
        if q_len < kv_len and kv_len == v.shape[2]:
            k, v = k[:, :, :q_len], v[:, :, :q_len]
            attn_mask = None if attn_mask is None else attn_mask[..., :q_len]
    if attn_mask is not None:
        options["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask

    out = _heads_first_attention(q, k, v, options)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def _heads_first_attention(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """The result has q's memory layout, because callers rely on that when they view it."""
    unmasked = "mask" not in options and "bias" not in options
    if unmasked and q.shape[1] == k.shape[1] and all(tensor.is_contiguous() for tensor in (q, k, v)):
        # With each head as a sequence of its own, the result and the gradients need no copy.
        out: Tensor = onchip.attention(*(tensor.flatten(0, 1).unsqueeze(2) for tensor in (q, k, v)), **options)
        return out.view(*q.shape[:3], v.shape[3])
    out = torch.transpose(onchip.attention(*(tensor.transpose(1, 2) for tensor in (q, k, v)), **options), 1, 2)
    return out.contiguous() if q.is_contiguous() else out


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
    axes = range(-mask.dim(), 0)
    if mask.dim() > len(scores) or any(mask.shape[at] != 1 and mask.shape[at] != scores[at] for at in axes):
        raise ValueError(f"attn_mask has shape {list(mask.shape)}; expected one that broadcasts to {list(scores)}")
    mask = _with_rank(mask, len(scores))
    if any(size != 1 for size in mask.shape[:-3]):
        mask = mask.expand(*scores[:-3], -1, -1, -1)
    return mask.flatten(0, -4)
