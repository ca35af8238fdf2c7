"""The torch.library operators, through which autograd, torch.compile and tensor subclasses reach the library.

They are defined with a plain Library because torch.library.custom_op imports Dynamo on its first call, which takes
seconds.
"""

from collections.abc import Callable
from typing import Any

import torch

from onchip._arguments import AppendOptions, Inputs, NewTokens, Options, PagedOptions, Pages, QuantizeOptions
from onchip._torch import batching, flops, function_kernels, gradients, kernels, launch, schemas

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
quantize = _define(
    kernels.quantize, f"({_INPUTS}, {schemas.options(QuantizeOptions)}) -> Tensor[]", kernels.new_quantized
)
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

# Calls with a score or mask function have operators of their own, so that other calls pay nothing for their arguments.
_CAPTURED = "Tensor[] score_tensors, Tensor[] mask_tensors"
_FORMS = ", ".join(f"int[] {x}_nodes, SymInt[] {x}_integers, float[] {x}_reals" for x in ("score", "mask"))
attention_with_functions = _define(
    function_kernels.attention_with_functions,
    f"({_CAPTURED}, {_CALL}, {_FORMS}) -> (Tensor, Tensor)",
    function_kernels.new_results,
)
attention_with_functions_into = _define(
    function_kernels.attention_with_functions_into,
    f"({_CAPTURED}, Tensor(a!) out, {_CALL}, {_FORMS}) -> Tensor",
    function_kernels.new_lse,
)
attention_with_functions_backward = _define(
    function_kernels.attention_with_functions_backward,
    f"({_CAPTURED}, bool[] wanted, Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, {_CALL}, {_FORMS}) -> Tensor[]",
    function_kernels.new_gradients,
)
paged_attention_with_functions = _define(
    function_kernels.paged_attention_with_functions,
    f"({_CAPTURED}, Tensor(a!) out, Tensor(b!)? lse, {_PAGES}, {_INPUTS}, "
    f"{schemas.options(PagedOptions)}, {_FORMS}) -> ()",
)
classify_tiles = _define(
    function_kernels.classify_tiles,
    "(Tensor(a!) any_kept, Tensor(b!) all_kept, SymInt q_len, SymInt kv_len, SymInt tile, "
    "int[] nodes, SymInt[] integers, float[] reals, Tensor[] tensors) -> ()",
)

torch.library.register_autograd(
    attention_with_functions, gradients.of_functions, setup_context=gradients.save_functions, lib=_library
)
torch.library.register_autograd(attention_with_functions_backward, gradients.refuse_second_order, lib=_library)
torch.library.register_autograd(attention, gradients.of_attention, setup_context=gradients.save_attention, lib=_library)
torch.library.register_autograd(attention_backward, gradients.refuse_second_order, lib=_library)
torch.library.register_autograd(merge, gradients.of_merge, setup_context=gradients.save_merge, lib=_library)

torch.library.register_vmap(attention, batching.attention, lib=_library)
torch.library.register_vmap(attention_backward, batching.attention_backward, lib=_library)
torch.library.register_vmap(merge, batching.merge, lib=_library)
torch.library.register_vmap(prepare_mask, batching.prepare_mask, lib=_library)
flops.register()
