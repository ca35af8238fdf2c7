"""The bodies of the operators, and their fakes (new_*). `call` is the fields of Inputs, then those of Options."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onchip._arguments import Gradients, Inputs, Options
from onchip._torch import launch

INPUTS = len(Inputs._fields)


def _unpack(call: Sequence[Any]) -> tuple[Inputs, Options]:
    return Inputs(*call[:INPUTS]), Options(*call[INPUTS:])


def new_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return launch.new_out(q, v), launch.new_lse(q)


def attention(*call: Any) -> tuple[Tensor, Tensor]:
    out, lse = new_results(*call)
    launch.attention(*_unpack(call), out, lse)
    return out, lse


def new_lse(out: Tensor, q: Tensor, *rest: Any) -> Tensor:
    return launch.new_lse(q)


def attention_into(out: Tensor, *call: Any) -> Tensor:
    lse = new_lse(out, *call)
    launch.attention(*_unpack(call), out, lse)
    return lse


def new_gradients(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *call: Any
) -> list[Tensor]:
    """One for each of q, k, v and sinks that is wanted."""
    return [launch.new_empty(tensor, size=tensor.shape) for tensor, want in zip(call, wanted, strict=False) if want]


def attention_backward(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *call: Any
) -> list[Tensor]:
    results = new_gradients(wanted, d_out, d_lse, out, lse, *call)
    launch.backward(*_unpack(call), out, lse, Gradients(d_out, d_lse, *spread(results, wanted)))
    return results


def new_merged(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape, dtype=launch.merged_dtype(outs)), launch.new_lse(outs[0])


def spread(results: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Puts None wherever a gradient was not wanted."""
    remaining = iter(results)
    return [next(remaining) if want else None for want in wanted]
