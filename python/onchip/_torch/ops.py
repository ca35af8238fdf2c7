"""The torch.library operators, through which autograd, torch.compile and tensor subclasses reach the library.

They are defined with a plain Library because torch.library.custom_op imports Dynamo on its first call, which takes
seconds.
"""

from collections.abc import Callable
from typing import Any

import torch

from onchip._arguments import AppendOptions, Inputs, NewTokens, Options, PagedOptions, Pages
from onchip._torch import batching, flops, gradients, kernels, launch, schemas

_INPUTS, _PAGES = schemas.tensors(Inputs), schemas.tensors(Pages)
_CALL = f"{_INPUTS}, {schemas.options(Options)}"

_library = torch.library.Library("onchip", "DEF")


def _define(kernel: Callable[..., Any], signature: str, fake: Any = lambda *_, **__: None) -> Any:
    """The operator takes its kernel's name. One that only writes into its arguments needs no `fake`."""
    name = kernel.__name__
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onchip::{name}", fake, lib=_library)
    return getattr(torch.ops.onchip, name).default


attention = _define(kernels.attention, f"({_CALL}) -> (Tensor, Tensor)", kernels.new_results)
attention_into = _define(kernels.attention_into, f"(Tensor(a!) out, {_CALL}) -> Tensor", kernels.new_lse)
attention_backward = _define(
    kernels.attention_backward,
    f"(bool[] wanted, Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, {_CALL}) -> Tensor[]",
    kernels.new_gradients,
)
merge = _define(launch.merge, "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", kernels.new_merged)
quantize = _define(kernels.quantize, f"({_INPUTS}) -> Tensor[]", kernels.new_quantized)
prepare_mask = _define(launch.prepare_mask, "(Tensor mask) -> Tensor", kernels.new_prepared_mask)
paged_attention = _define(
    kernels.paged_attention,
    f"(Tensor(a!) out, Tensor(b!)? lse, {_PAGES}, {_INPUTS}, {schemas.options(PagedOptions)}) -> ()",
)
# The fields of Pages that are written have arguments of their own, so that static scales may be shared or expanded.
append_kv = _define(
    kernels.append_kv,
    "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor(c!)? dynamic_k_scale, Tensor(d!)? dynamic_v_scale, "
    "Tensor(e!)? written_rope_cache, Tensor(f!)? q_out, "
    f"{_PAGES}, {schemas.tensors(NewTokens)}, {schemas.options(AppendOptions)}) -> ()",
)

torch.library.register_autograd(attention, gradients.of_attention, setup_context=gradients.save_attention, lib=_library)
torch.library.register_autograd(attention_backward, gradients.refuse_second_order, lib=_library)
torch.library.register_autograd(merge, gradients.of_merge, setup_context=gradients.save_merge, lib=_library)

torch.library.register_vmap(attention, batching.attention, lib=_library)
torch.library.register_vmap(attention_backward, batching.attention_backward, lib=_library)
torch.library.register_vmap(merge, batching.merge, lib=_library)
torch.library.register_vmap(prepare_mask, batching.prepare_mask, lib=_library)
flops.register()
