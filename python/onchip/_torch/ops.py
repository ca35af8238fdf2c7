"""The torch.library operators, through which autograd, torch.compile and tensor subclasses reach the library.

They are defined with a plain Library because torch.library.custom_op imports Dynamo on its first call, which takes
seconds.
"""

from collections.abc import Callable
from typing import Any

import torch

from onchip._torch import gradients, kernels, launch

# The fields of Inputs, then those of Options.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi_slopes, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? dropout_seed_tensor, SymInt? max_seqlen_q, SymInt? max_seqlen_k, float? scale, bool causal, "
    "SymInt? window_left, SymInt? window_right, SymInt? chunk, float? softcap, float dropout, SymInt dropout_seed, "
    "bool deterministic"
)

_library = torch.library.Library("onchip", "DEF")


def _define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onchip::{name}", fake, lib=_library)
    return getattr(torch.ops.onchip, name).default


attention = _define("attention", f"({_CALL}) -> (Tensor, Tensor)", kernels.attention, kernels.new_results)
attention_into = _define(
    "attention_into", f"(Tensor(a!) out, {_CALL}) -> Tensor", kernels.attention_into, kernels.new_lse
)
attention_backward = _define(
    "attention_backward",
    f"(bool[] wanted, Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, {_CALL}) -> Tensor[]",
    kernels.attention_backward,
    kernels.new_gradients,
)
merge = _define("merge", "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", launch.merge, kernels.new_merged)

torch.library.register_autograd(attention, gradients.of_attention, setup_context=gradients.save_attention, lib=_library)
torch.library.register_autograd(attention_backward, gradients.refuse_second_order, lib=_library)
torch.library.register_autograd(merge, gradients.of_merge, setup_context=gradients.save_merge, lib=_library)
