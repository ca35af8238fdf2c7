"""The torch.library operators, through which autograd, torch.compile and tensor subclasses reach the library.

They are defined with a plain Library because torch.library.custom_op imports Dynamo on its first call, which takes
seconds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Gradients, Inputs, Options
from onchip._torch import gradients, launch

# The fields of Inputs, then those of Options.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi_slopes, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? dropout_seed_tensor, SymInt? max_seqlen_q, SymInt? max_seqlen_k, float? scale, bool causal, "
    "SymInt? window_left, SymInt? window_right, SymInt? chunk, float? softcap, float dropout, SymInt dropout_seed, "
    "bool deterministic"
)
_INPUTS = len(Inputs._fields)

_library = torch.library.Library("onchip", "DEF")


def _define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onchip::{name}", fake, lib=_library)
    return getattr(torch.ops.onchip, name).default


def _unpack(call: Sequence[Any]) -> tuple[Inputs, Options]:
    return Inputs(*call[:_INPUTS]), Options(*call[_INPUTS:])


def _new_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return launch.new_out(q, v), launch.new_lse(q)


def _attention(*call: Any) -> tuple[Tensor, Tensor]:
    out, lse = _new_results(*call)
    launch.attention(*_unpack(call), out, lse)
    return out, lse


def _new_lse(out: Tensor, q: Tensor, *rest: Any) -> Tensor:
    return launch.new_lse(q)


def _attention_into(out: Tensor, *call: Any) -> Tensor:
    lse = _new_lse(out, *call)
    launch.attention(*_unpack(call), out, lse)
    return lse


def _new_gradients(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *call: Any
) -> list[Tensor]:
    """One for each of q, k, v and sinks that is wanted."""
    return [launch.new_empty(tensor, tensor.shape) for tensor, want in zip(call, wanted, strict=False) if want]


def _attention_backward(
    wanted: Sequence[bool], d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *call: Any
) -> list[Tensor]:
    results = _new_gradients(wanted, d_out, d_lse, out, lse, *call)
    launch.backward(*_unpack(call), out, lse, Gradients(d_out, d_lse, *gradients.spread(results, wanted)))
    return results


def _new_merged(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape, dtype=launch.merged_dtype(outs)), launch.new_lse(outs[0])


attention = _define("attention", f"({_CALL}) -> (Tensor, Tensor)", _attention, _new_results)
attention_into = _define("attention_into", f"(Tensor(a!) out, {_CALL}) -> Tensor", _attention_into, _new_lse)
attention_backward = _define(
    "attention_backward",
    f"(bool[] wanted, Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, {_CALL}) -> Tensor[]",
    _attention_backward,
    _new_gradients,
)
merge = _define("merge", "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", launch.merge, _new_merged)

torch.library.register_autograd(attention, gradients.of_attention, setup_context=gradients.save_attention, lib=_library)
torch.library.register_autograd(attention_backward, gradients.refuse_second_order, lib=_library)
torch.library.register_autograd(merge, gradients.of_merge, setup_context=gradients.save_merge, lib=_library)
