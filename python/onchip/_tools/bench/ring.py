"""The entrants of a ring: what each rank computes, on one device and with nothing sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from onchip import _arguments
from onchip._tools.bench.cases import Case
from onchip._tools.bench.entrants import Call, Lineup, ours, random_inputs, timed_pass
from onchip._tools.bench.results import OURS, RANK, SINGLE
from onchip.distributed import _ring
from onchip.distributed._ranks import Arrival
from onchip.distributed._shards import pieces_by_rank


@dataclass
class LocalRing:
    """A ring without transfers: a rank gets the K and V that would arrive. dK and dV do not move, so they are wrong."""

    rank: int
    size: int
    kv_shards: list[tuple[Tensor, Tensor]]

    def pass_on(self, tensors: Sequence[Tensor], hops: int) -> Arrival:
        behind = (self.kv_shards[owner - hops] for owner, (k, _) in enumerate(self.kv_shards) if k is tensors[0])
        arriving = next(behind, tensors)
        return lambda: arriving


def lineup(case: Case, device: str) -> Lineup:
    """Each call returns the output, or dQ, cut into the ranks' pieces so that entrants can be compared."""
    whole = random_inputs(case, device)
    options = _arguments.Options(causal=case.causal)

    def shards(tensor: Tensor) -> list[Tensor]:
        return [torch.cat(pieces, dim=1) for pieces in pieces_by_rank(tensor.detach(), case.ranks)]

    queries, kv_shards = shards(whole.q), list(zip(shards(whole.k), shards(whole.v), strict=True))
    d_outs = None if whole.d_out is None else shards(whole.d_out)

    def work_of(rank: int) -> Call:
        arguments = (
            _arguments.Inputs(queries[rank], *kv_shards[rank]),
            options,
            LocalRing(rank, case.ranks, kv_shards),
        )
        if d_outs is None:
            return partial(_ring.forward, *arguments)
        out, lse = _ring.forward(*arguments)
        return lambda: _ring.backward(*arguments, out, lse, d_outs[rank])[:1]

    def in_turn() -> Call:
        works = [work_of(rank) for rank in range(case.ranks)]
        return lambda: [piece for work in works for piece in work()[0].chunk(2, dim=1)]

    def single() -> Call:
        call = timed_pass(ours(case, whole), whole)
        return lambda: [piece for pieces in pieces_by_rank(call()[0], case.ranks) for piece in pieces]

    def alone(rank: int) -> Call:
        work = work_of(rank)
        return lambda: work()[:0]

    return {OURS: in_turn, SINGLE: single, **{f"{RANK}{rank}": partial(alone, rank) for rank in range(case.ranks)}}
