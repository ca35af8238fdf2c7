"""The zigzag layout: which tokens a rank holds.

A sequence is cut into two pieces for each rank, and rank r holds piece r and the r-th from the end. Under a causal
mask, every such pair has the same work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from onchip.distributed._ranks import Ranks


def shard(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """This rank's tokens of a whole [batch, seq, ...] tensor. Nothing is sent, and the result is differentiable."""
    ranks = Ranks(group)
    require_length(x, "x", 2 * ranks.size, f"two pieces for each of {ranks.size} ranks")
    return torch.cat(pieces_by_rank(x, ranks.size)[ranks.rank], dim=1)


def unshard(x: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """The whole [batch, seq, ...] tensor, on every rank, from each rank's shard.

    The gradient of a shard is its part of the gradient on its own rank, so all ranks should compute the same loss.
    """
    ranks = Ranks(group)
    ranks.require_agreement({"the function": "unshard", "x": x})
    require_shard(x, "x")
    return _unshard(x, ranks)


def require_length(x: object, name: str, multiple: int, reason: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; expected a PyTorch tensor")
    if x.dim() < 2:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected [batch, seq, ...]")
    if x.shape[1] % multiple:
        raise ValueError(f"{name} has {x.shape[1]} tokens; expected a multiple of {multiple}: {reason}")


def require_shard(x: object, name: str) -> None:
    require_length(x, name, 2, "the two pieces that shard() gives a rank")


def pieces_by_rank(whole: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """Views of each rank's early and late piece."""
    pieces = whole.unflatten(1, (2 * size, whole.shape[1] // (2 * size))).unbind(1)
    return [(pieces[rank], pieces[-1 - rank]) for rank in range(size)]


def stacked_pieces(x: Tensor) -> Tensor:
    """A shard, viewed as [2, batch, tokens of a piece, ...]."""
    return torch.unflatten(x, 1, (2, x.shape[1] // 2)).transpose(0, 1)


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """The whole, from each rank's stacked pieces."""
    return torch.cat([*(early for early, _ in pieces), *(late for _, late in reversed(pieces))], dim=1)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return joined(ranks.gather(stacked_pieces(x)).unbind())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return shard(gradient, ctx.ranks.group), None


_unshard: Callable[[Tensor, Ranks], Tensor] = _Unshard.apply
