"""Ulysses: an all-to-all gives each rank all tokens of some heads, and a second one undoes that after attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import onchip
from onchip.distributed._ranks import Ranks
from onchip.distributed._shards import joined, pieces_by_rank, stacked_pieces

Exchange = Callable[[Tensor, Ranks], Tensor]


def attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ranks: Ranks, return_lse: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    heads, kv_heads = q.shape[2], k.shape[2]
    if heads % ranks.size:
        raise ValueError(f'q has {heads} heads; strategy "ulysses" expects a multiple of the {ranks.size} ranks')
    # The library sees only this rank's heads, so it cannot check these.
    if v.shape[2] != kv_heads or kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads and v {v.shape[2]}; expected one number that divides q's {heads}")
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks has shape {list(sinks.shape)}; expected [{heads}], one for each head of q")

    # A KV head goes to every rank that gets some of its query heads.
    if (copies := ranks.size // math.gcd(ranks.size, kv_heads)) > 1:
        k, v = k.repeat_interleave(copies, dim=2), v.repeat_interleave(copies, dim=2)
    q, k, v = (_all_to_all(x, ranks, _for_heads, _for_tokens) for x in (q, k, v))
    own_sinks = None if sinks is None else sinks.chunk(ranks.size)[ranks.rank]
    out, lse = onchip.attention(q, k, v, sinks=own_sinks, return_lse=True, **options)
    out = _all_to_all(out, ranks, _for_tokens, _for_heads)
    return out, _all_to_all(lse.mT, ranks, _for_tokens, _for_heads).mT if return_lse else None


def _for_heads(x: Tensor, ranks: Ranks) -> Tensor:
    """[batch, seq / ranks, heads, ...] to [batch, seq, heads / ranks, ...]."""
    by_receiver = stacked_pieces(x).unflatten(3, (ranks.size, x.shape[2] // ranks.size)).movedim(3, 0)
    return joined(ranks.swap(by_receiver).unbind())


def _for_tokens(x: Tensor, ranks: Ranks) -> Tensor:
    """The inverse."""
    by_receiver = torch.stack([piece for pieces in pieces_by_rank(x, ranks.size) for piece in pieces])
    by_sender = ranks.swap(by_receiver.unflatten(0, (ranks.size, 2)))  # [sender, piece, batch, token, head, ...]
    return by_sender.movedim((0, 1), (3, 1)).flatten(3, 4).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """An all-to-all only moves elements, so its gradient is the inverse all-to-all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks, there: Exchange, back: Exchange) -> Tensor:
        ctx.way_back = (ranks, back, there)
        return there(x, ranks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


_all_to_all: Callable[[Tensor, Ranks, Exchange, Exchange], Tensor] = _AllToAll.apply
