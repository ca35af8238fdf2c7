"""Ring attention: queries stay where they are, and each rank's keys and values visit every other rank in turn."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from onchip._arguments import Gradients, Inputs, Options
from onchip._layout import out_shape
from onchip._torch import launch
from onchip.distributed._ranks import Arrival

ALL = slice(None)
# Merging this many results at once moves half the bytes that merging after each step would.
UNMERGED_RESULTS = 4


class Ring(Protocol):
    rank: int
    size: int

    def pass_on(self, tensors: Sequence[Tensor], hops: int) -> Arrival: ...


def forward(inputs: Inputs, options: Options, ring: Ring) -> tuple[Tensor, Tensor]:
    q = inputs.q
    early, late = _Results(), _Results()
    half = q.shape[1] // 2

    def attend(_step: int, block: Inputs, block_options: Options, rows: slice, _keys: slice) -> None:
        out = launch.new_empty(q, size=out_shape(block.q.shape, block.v.shape), dtype=torch.float32)
        lse = launch.new_lse(block.q)
        launch.attention(block, block_options, out, lse)
        if rows == ALL:
            early.add(out[:, :half], lse[..., :half])
            out, lse = out[:, half:], lse[..., half:]
        late.add(out, lse)

    _for_each_step(inputs, options, ring, attend)
    out, lse = launch.new_out(q, inputs.v), launch.new_lse(q)
    early.merge_into(out[:, :half], lse[..., :half])
    late.merge_into(out[:, half:], lse[..., half:])
    return out, lse


def backward(
    inputs: Inputs, options: Options, ring: Ring, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, k and v, and what this rank's rows add to that of the sinks.

    The float32 accumulators of dK and dV go round the ring with their keys. With one pair, the GPU would idle while it
    is sent, or an extra kernel would have to add to it. So there are two pairs, for even and for odd steps. Each skips
    a rank, and is sent during the step that does not use it.
    """
    q, k, v = inputs.q, inputs.k, inputs.v
    d_q = _new_sum(q)
    d_sinks = None if inputs.sinks is None else _new_sum(inputs.sinks)
    travelling: list[Arrival] = []

    def differentiate(step: int, block: Inputs, block_options: Options, rows: slice, keys: slice) -> None:
        d_k, d_v = sums = travelling.pop(0)() if step >= 2 else (_new_sum(k), _new_sum(v))
        if step == 1:  # the first step overwrites its sums instead
            d_k.zero_()
            d_v.zero_()
        gradients = Gradients(
            d_out=d_out[:, rows],
            d_lse=None if d_lse is None else d_lse[..., rows],
            d_q=d_q[:, rows],
            d_k=d_k[:, keys],
            d_v=d_v[:, keys],
            d_sinks=d_sinks if step == 0 else None,
        )
        launch.backward(block, block_options, out[:, rows], lse[..., rows], gradients, shard=True, accumulate=step > 0)
        hops = min(2, ring.size - step)  # the last one ends at the keys' owner
        travelling.append(ring.pass_on(sums, hops) if hops < ring.size else lambda: sums)

    _for_each_step(inputs, options, ring, differentiate)
    d_q = d_q.to(q.dtype)
    d_k, d_v = (_total(sums, q.dtype) for sums in zip(*(arrival() for arrival in travelling), strict=True))
    return d_q, d_k, d_v, d_sinks


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: Options, ring: Ring
    ) -> tuple[Tensor, Tensor]:
        out, lse = forward(Inputs(q, k, v, sinks=sinks), options, ring)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.options, ctx.ring = options, ring
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        return *backward(Inputs(q, k, v, sinks=sinks), ctx.options, ctx.ring, out, lse, d_out, d_lse), None, None


attention: Callable[..., tuple[Tensor, Tensor]] = _RingAttention.apply


def _for_each_step(
    inputs: Inputs, options: Options, ring: Ring, compute: Callable[[int, Inputs, Options, slice, slice], None]
) -> None:
    """Calls `compute` for each step, with the rows and keys that see each other, while the next keys travel."""
    q, k, v = inputs.q, inputs.k.contiguous(), inputs.v.contiguous()
    half = q.shape[1] // 2
    for step in range(ring.size):
        rows, keys = ALL, ALL
        if options.get("causal") and step > 0:
            # In the zigzag layout, all our rows see a lower rank's first half and none its second. Only our second
            # half sees a higher rank's keys.
            rows, keys = (ALL, slice(half)) if step <= ring.rank else (slice(half, None), ALL)
        block = Inputs(q[:, rows], k[:, keys], v[:, keys], sinks=inputs.sinks if step == 0 else None)
        arrival = ring.pass_on((k, v), 1) if step + 1 < ring.size else None
        try:
            compute(step, block, options if step == 0 else {**options, "causal": False}, rows, keys)
        finally:  # an error must not leave a transfer pending
            if arrival:
                k, v = arrival()


class _Results:
    """Float32 results of the same rows over disjoint keys."""

    def __init__(self) -> None:
        self._outs: list[Tensor] = []
        self._lses: list[Tensor] = []

    def add(self, out: Tensor, lse: Tensor) -> None:
        if len(self._outs) > UNMERGED_RESULTS:
            self.merge_into(self._outs[0], self._lses[0])
            del self._outs[1:], self._lses[1:]
        self._outs.append(out)
        self._lses.append(lse)

    def merge_into(self, out: Tensor, lse: Tensor) -> None:
        launch.merge_into(self._outs, self._lses, out, lse)


def _new_sum(like: Tensor) -> Tensor:
    return launch.new_empty(like, size=like.shape, dtype=torch.float32)


def _total(sums: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return sums[0].to(dtype) if len(sums) == 1 else torch.add(*sums, out=torch.empty_like(sums[0], dtype=dtype))
