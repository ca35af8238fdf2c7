"""Describes a batch with unused tokens (seqused_*, leftpad_k) as a packed batch, without copying any."""

from typing import NamedTuple

import torch
from torch import Tensor

from onchip.compat._options import Keywords, require_shape


class Batch(NamedTuple):
    """Where the sequences are. Queries or keys without offsets are [batch, seq, heads, dim]."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None  # counts the left padding too
    leftpad_k: Tensor | None = None

    def has_gaps(self) -> bool:
        """Whether it must be passed as a packed batch, with offsets from `keywords` and tensors from `tokens`."""
        trimmed = self.seqused_q is not None or self.seqused_k is not None or self.leftpad_k is not None
        return trimmed or (self.cu_seqlens_q is None) != (self.cu_seqlens_k is None)

    def by_sequence(self, rows: Tensor) -> Tensor:
        """From a row for each sequence of this batch, one for each that `keywords` describes."""
        return rows.repeat_interleave(3, dim=0)[:-2] if self.has_gaps() else rows

    def keywords(self, q: Tensor, k: Tensor, slopes: Tensor | None) -> Keywords:
        """A gap becomes two more sequences: unused keys that have no queries, then unused queries that have no keys."""
        cu_seqlens_q, cu_seqlens_k = self.cu_seqlens_q, self.cu_seqlens_k
        if self.has_gaps():
            count = sequence_count(q, cu_seqlens_q)
            if sequence_count(k, cu_seqlens_k) != count:
                raise ValueError(f"k has {sequence_count(k, cu_seqlens_k)} sequences; expected q's {count}")
            q_begin, q_end = used_range(q, cu_seqlens_q, self.seqused_q, "seqused_q")
            k_begin, k_end = used_range(k, cu_seqlens_k, self.seqused_k, "seqused_k")
            if self.leftpad_k is not None:
                require_shape(self.leftpad_k, "leftpad_k", count)
                k_begin = (k_begin + self.leftpad_k.clamp(min=0)).minimum(k_end)
            if count:
                cu_seqlens_q = interleaved(q_begin, q_end, q_end)[:-1]
                cu_seqlens_k = interleaved(k_begin, k_end, k_begin.roll(-1))[:-1]
            else:
                cu_seqlens_q = cu_seqlens_k = q_begin.new_zeros(1)
            if slopes is not None and slopes.dim() == 2:
                slopes = self.by_sequence(slopes)
        return {
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_k": cu_seqlens_k,
            "max_seqlen_q": self.max_seqlen_q,
            "max_seqlen_k": self.max_seqlen_k,
            "alibi_slopes": slopes,
        }


def tokens(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1) if tensor.dim() == 4 else tensor


def shaped_as(q: Tensor, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Reshapes the results of a call on `tokens(q)` to match q."""
    if out.dim() == q.dim():
        return out, lse
    if lse is not None:
        lse = lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return out.unflatten(0, q.shape[:2]), lse


def sequence_count(tensor: Tensor, cu_seqlens: Tensor | None) -> int:
    return tensor.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def used_range(tensor: Tensor, cu_seqlens: Tensor | None, used: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
    """Where each sequence begins and ends in `tokens(tensor)`."""
    require_shape(used, name, sequence_count(tensor, cu_seqlens))
    if cu_seqlens is None:
        cu_seqlens = torch.arange(tensor.shape[0] + 1, dtype=torch.int32, device=tensor.device) * tensor.shape[1]
    begin, end = cu_seqlens[:-1], cu_seqlens[1:]
    return begin, end if used is None else (begin + used.clamp(min=0)).minimum(end)


def sequence_of_each_token(tensor: Tensor, cu_seqlens: Tensor) -> Tensor:
    """A token outside every sequence is assigned to the nearest one."""
    index = torch.arange(tensor.shape[0], dtype=cu_seqlens.dtype, device=tensor.device)
    return torch.searchsorted(cu_seqlens[1:-1].contiguous(), index, right=True)


def positions_of(rows: Tensor, cu_seqlens: Tensor | None, first: Tensor, in_order: bool) -> Tensor:
    """Each token's position. Unless `in_order`, all of a sequence have `first`."""
    if cu_seqlens is None:
        return first[:, None] + torch.arange(rows.shape[1], dtype=torch.int32, device=rows.device) * in_order
    sequence = sequence_of_each_token(rows, cu_seqlens)
    index = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    positions = first[sequence] + (index - cu_seqlens[sequence]) * in_order
    return positions.masked_fill((index < cu_seqlens[0]) | (index >= cu_seqlens[-1]), 0)


def interleaved(*columns: Tensor) -> Tensor:
    return torch.stack(columns, dim=1).flatten()
