"""FlashAttention's `flash_attn.layers.rotary` and `flash_attn.ops.triton.rotary`, in plain PyTorch."""

import torch
from torch import Tensor

from onchip.compat._batch import positions_of, sequence_count

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first channels of [batch, seq, heads, dim], or of [tokens, heads, dim], by [positions, pairs]."""
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {list(x.shape)}; expected [batch, seq, heads, dim], less batch with cu_seqlens")
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {list(cos.shape)} and {list(sin.shape)}; "
            f"expected both [positions, at most {x.shape[-1] // 2} pairs]"
        )
    if isinstance(seqlen_offsets, int) and not 0 <= seqlen_offsets <= len(cos) - (max_seqlen or _length(x)):
        raise ValueError(f"cos has {len(cos)} positions, which do not cover the tokens from {seqlen_offsets} on")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    cos, sin = (table.index_select(0, positions.flatten()).unflatten(0, positions.shape) for table in (cos, sin))
    rotated = _rotated(x, cos, -sin if conjugate else sin, interleaved)
    return x.copy_(rotated) if inplace else rotated


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with another order of parameters."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates Q and K in place, within [batch, seq, 3, heads, dim] or [batch, seq, num_heads_q + 2 * kv_heads, dim]."""
    q, k = _q_and_k(qkv, num_heads_q)
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(k, cos, sin, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates K in place, within [batch, seq, 2, kv_heads, dim]."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` channels of Q and K in place. It keeps no tables, so any position works."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise NotImplementedError("scale_base is given, but onchip.compat has no XPos; expected None")
        self.dim, self.base, self.interleaved = dim, float(base), interleaved

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, `qkv` is Q alone."""
        frequencies = self.base ** -(torch.arange(0, self.dim, 2, dtype=torch.float32, device=qkv.device) / self.dim)
        for x in _q_and_k(qkv, num_heads_q) if kv is None else (qkv, kv[:, :, 0]):
            angles = _positions(x, seqlen_offset, None)[..., None] * frequencies
            x.copy_(_rotated(x, angles.cos(), angles.sin(), self.interleaved))
        return qkv if kv is None else (qkv, kv)


def _length(x: Tensor) -> int:
    """The least that the longest sequence can have."""
    return x.shape[1] if x.dim() == 4 else 0


def _positions(x: Tensor, first: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if not isinstance(first, Tensor):
        first = x.new_full((sequence_count(x, cu_seqlens),), first, dtype=torch.int32)
    return positions_of(x, cu_seqlens, first, in_order=True)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` have a row for each token. Rotates in float32 and rounds once."""
    pairs, side = cos.shape[-1], -1 if interleaved else -2
    cos, sin = cos.float()[..., None, :], sin.float()[..., None, :]
    first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(side)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], side)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def _q_and_k(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, Tensor]:
    """Views that may be written in place, which those of `unbind` and `split` may not under autograd."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        return qkv[:, :, 0], qkv[:, :, 1]
    if qkv.dim() == 4 and num_heads_q and qkv.shape[2] > num_heads_q and (qkv.shape[2] - num_heads_q) % 2 == 0:
        return qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q : (qkv.shape[2] + num_heads_q) // 2]
    raise ValueError(
        f"qkv has shape {list(qkv.shape)} and num_heads_q is {num_heads_q}; "
        "expected [batch, seq, 3, heads, dim] or [batch, seq, num_heads_q + 2 * kv_heads, dim]"
    )
