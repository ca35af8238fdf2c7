"""The public calls that take score and mask functions. Each traces them and goes through an operator."""

from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Form, Inputs, Options, PagedOptions, Pages, replaced
from onchip._opaque import TiledMask
from onchip._torch import internals, launch, ops, tiles
from onchip._torch.conversions import prepared, prepared_pages, require_tensor, with_side_inputs
from onchip._torch.routing import (
    is_dtensor,
    needs_gradient,
    refuse_gradient_of_slopes,
    refuse_gradients,
    refuse_gradients_into,
    route,
)
from onchip._torch.schemas import for_operator
from onchip._tracing.trace import trace_mask, trace_score

prepare_mask = tiles.prepare


def attention(inputs: Inputs, options: Options, score_mod: Any, mask_mod: Any, out: Any, draw_seed: bool) -> Any:
    """The mask of `inputs` may be a TiledMask."""
    tiled = inputs.mask if isinstance(inputs.mask, TiledMask) else None
    inputs = prepared(inputs if tiled is None else replaced(inputs, mask=None), draw_seed)
    score, mask = _forms(score_mod, mask_mod, inputs.q.device, "row")
    if tiled is not None:
        if mask_mod is not None:
            raise ValueError("mask_mod is given with a mask prepared from a function; join the two functions into one")
        tiles.check_fit(tiled.shape, tiled._broadcasts, _scores_shape(inputs, options), "the prepared mask")
        if (device := tiled._any_kept.device) != inputs.q.device:
            raise ValueError(
                f"the mask was prepared on {device}, but q is on {inputs.q.device}; prepare it with device="
            )
        mask = tiled._form
    _check_route((*inputs, *score.tensors, *mask.tensors))
    if needs_gradient(inputs.alibi_slopes):
        refuse_gradient_of_slopes()
    keywords = _keywords(options, score, mask)
    if out is None:
        return ops.attention_with_functions(score.tensors, mask.tensors, *inputs, **keywords)
    require_tensor(out, "out")
    refuse_gradients_into(out, (*inputs, *score.tensors))
    return out, ops.attention_with_functions_into(score.tensors, mask.tensors, out, *inputs, **keywords)


def paged_attention(
    inputs: Inputs, options: PagedOptions, pages: Pages, score_mod: Any, mask_mod: Any, out: Any
) -> tuple[Tensor, Tensor]:
    for name, tensor in (("q", inputs.q), ("v_cache", inputs.v), ("kv_lens", pages.kv_lens)):
        require_tensor(tensor, name)
    pages, inputs = prepared_pages(inputs.k, pages), with_side_inputs(inputs)
    score, mask = _forms(score_mod, mask_mod, inputs.q.device, "position")
    out, lse = launch.new_out(inputs.q, inputs.v) if out is None else out, launch.new_lse(inputs.q)
    require_tensor(out, "out")
    tensors = (*inputs, *pages, out, *score.tensors, *mask.tensors)
    _check_route(tensors)
    refuse_gradients(tensors, "onchip.paged_attention")
    keywords = _keywords(options, score, mask)
    ops.paged_attention_with_functions(score.tensors, mask.tensors, out, lse, *pages, *inputs, **keywords)
    return out, lse


def _forms(score_mod: Any, mask_mod: Any, device: torch.device, row: str) -> tuple[Form, Form]:
    """A function that is absent has no nodes."""
    score = Form([], [], [], []) if score_mod is None else trace_score(score_mod, device, row)
    mask = Form([], [], [], []) if mask_mod is None else trace_mask(mask_mod, device, row)
    return score, Form(mask.nodes, mask.integers, mask.reals, [tensor.detach() for tensor in mask.tensors])


def _keywords(options: Options, score: Form, mask: Form) -> dict[str, Any]:
    keywords = for_operator(options)
    for name, form in (("score", score), ("mask", mask)):
        keywords[f"{name}_nodes"] = form.nodes
        keywords[f"{name}_integers"] = form.integers
        keywords[f"{name}_reals"] = form.reals
    return keywords


def _scores_shape(inputs: Inputs, options: Options) -> tuple[int, ...]:
    q, k = inputs.q.shape, inputs.k.shape
    if len(q) != 4 or len(k) != 4:
        raise ValueError(
            f"q has shape {list(q)} and k {list(k)}; a prepared mask needs 4 dimensions, not a packed batch"
        )
    return (q[0], q[1], q[2], k[2]) if options.get("heads_first") else (q[0], q[2], q[1], k[1])


def _check_route(tensors: tuple[Any, ...]) -> None:
    route(tensors)  # refuses tangents, and tells a FLOP counter about the operators
    if any(is_dtensor(tensor) for tensor in tensors):
        raise NotImplementedError("score and mask functions cannot be used with DTensors; pass local tensors")
    if torch.compiler.is_compiling() or not internals.has_func_transforms():
        return
    if any(tensor is not None and internals.is_func_wrapper(tensor) for tensor in tensors):
        raise NotImplementedError("score and mask functions cannot be used under torch.func transforms")
