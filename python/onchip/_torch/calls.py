"""The public calls on PyTorch tensors. Each goes straight to the library where it can, or else through an operator."""

from typing import Any

from torch import Tensor, int32
from torch.autograd.graph import increment_version

from onchip._arguments import AppendOptions, Inputs, NewTokens, Options, PagedOptions, Pages, QuantizeOptions, replaced
from onchip._layout import unexpand_index
from onchip._opaque import PreparedMask, Quantized
from onchip._torch import internals, launch, ops, transforms
from onchip._torch.conversions import as_int32, is_dynamic, prepared, prepared_pages, require_tensor, with_side_inputs
from onchip._torch.gradients import eager_attention
from onchip._torch.routing import (
    AUTOGRAD,
    DIRECT,
    is_dtensor,
    needs_gradient,
    refuse_gradient_of_slopes,
    refuse_gradients,
    refuse_gradients_into,
    route,
)
from onchip._torch.schemas import for_operator


def attention(inputs: Inputs, options: Options, out: Any, return_lse: bool, draw_seed: bool) -> Any:
    inputs = prepared(inputs, draw_seed)
    way = route(inputs if out is None else (*inputs, out))
    if way != DIRECT:
        return _through_pytorch(way, inputs, options, out, return_lse)
    if out is not None:
        increment_version(out)
    return launch.attention(inputs, options, True if out is None else out, return_lse)


def plain_attention(q: Any, k: Any, v: Any, options: Options, return_lse: bool) -> Any:
    """`attention` with no other tensors and no seed to draw, as most calls are. A precision rules out gradients."""
    qkv = q, k, v
    way = None if k is None or v is None or internals.is_any_autocast_enabled() else route(qkv)
    if way == DIRECT:
        return launch.attention(qkv, options, True, return_lse)
    if way == AUTOGRAD:
        results = eager_attention(q, k, v, qkv, options, return_lse)
        return results if return_lse else (results, None)
    return attention(Inputs(q, k, v), options, None, return_lse, False)


def quantize(given: Inputs, options: QuantizeOptions) -> Quantized:
    inputs = prepared(given)
    if route(inputs) == DIRECT:
        parts = launch.quantize(inputs, options)
    else:
        refuse_gradients(inputs, "onchip.quantize")
        parts = ops.quantize(*inputs, **options)
    return Quantized(parts, inputs.q.dtype, given.cu_seqlens_q, given.cu_seqlens_k, options["precision"])


def prepare_mask(mask: Tensor) -> PreparedMask[Tensor]:
    if 0 in mask.stride():
        mask = mask[unexpand_index(mask.stride())]
    prepare = launch.prepare_mask if route((mask,)) == DIRECT else ops.prepare_mask
    return PreparedMask(prepare(mask), tuple(mask.shape))


def paged_attention(inputs: Inputs, options: PagedOptions, pages: Pages, out: Any, return_lse: bool) -> tuple[Any, Any]:
    """Autocast affects neither this nor append_kv, because a cache's type is fixed."""
    q, v_cache = inputs.q, inputs.v
    if not (isinstance(q, Tensor) and isinstance(v_cache, Tensor) and isinstance(pages.kv_lens, Tensor)):
        require_tensor(q, "q")
        require_tensor(v_cache, "v_cache")
        require_tensor(pages.kv_lens, "kv_lens")
    pages = prepared_pages(inputs.k, pages)
    inputs = with_side_inputs(inputs)
    tensors = (*inputs, *pages, out)
    if route(tensors) == DIRECT:
        if out is not None:
            increment_version(out)
        return launch.paged_attention(inputs, options, pages, True if out is None else out, return_lse)
    out = launch.new_out(q, v_cache) if out is None else out
    require_tensor(out, "out")
    lse = launch.new_lse(q) if return_lse else None
    refuse_gradients(tensors, "onchip.paged_attention")
    ops.paged_attention(out, lse, *pages, *inputs, **for_operator(options))
    return out, lse


def plain_paged_attention(qkv: Any, page_table: Any, kv_lens: Any, options: PagedOptions, return_lse: bool) -> Any:
    """`paged_attention` with no other tensors. Most calls are such, and need no conversions."""
    q, k_cache, v_cache = qkv
    if (
        not (k_cache is None or v_cache is None or kv_lens is None)
        and route((q, k_cache, v_cache, page_table, kv_lens)) == DIRECT
        and kv_lens.dtype == int32
        and (page_table is None or page_table.dtype == int32)
    ):
        return launch.paged_attention(qkv, options, (page_table, kv_lens), True, return_lse)
    return paged_attention(Inputs(*qkv), options, Pages(page_table, kv_lens), None, return_lse)


def append_kv(tokens: NewTokens, k_cache: Any, v_cache: Any, pages: Pages, options: AppendOptions) -> Tensor | None:
    k, v, q, cu_seqlens, positions, cos, sin, slots = tokens
    require_tensor(k, "k")
    pages = prepared_pages(k_cache, pages)
    optional = (("v", v), ("v_cache", v_cache), ("q", q), ("rotary_cos", cos), ("rotary_sin", sin), ("slots", slots))
    for name, tensor in optional:
        if tensor is not None:
            require_tensor(tensor, name)
    if not (cu_seqlens is positions is None):
        cu_seqlens, positions = as_int32(cu_seqlens, "cu_seqlens"), as_int32(positions, "positions")
        tokens = NewTokens(k, v, q, cu_seqlens, positions, cos, sin, slots)
    q_out = None if q is None else launch.new_out(q, q)
    dynamic = is_dynamic(pages.k_scale)
    scales = (pages.k_scale, pages.v_scale) if dynamic else (None, None)
    written = (k_cache, v_cache, *scales, pages.k_rope_cache)
    tensors = (*tokens, k_cache, v_cache, *pages)
    if route(tensors) == DIRECT:
        increment_version([tensor for tensor in written if tensor is not None])
        launch.append_kv(tokens, k_cache, v_cache, pages, options, q_out)
        return q_out
    refuse_gradients(tensors, "onchip.append_kv")
    read = replaced(pages, k_rope_cache=None)
    if dynamic:
        read = replaced(read, k_scale=None, v_scale=None)
    ops.append_kv(*written, q_out, *read, *tokens, **for_operator(options))
    return q_out


def merge(outs: list[Any], lses: list[Any]) -> Any:
    for name, parts in (("outs", outs), ("lses", lses)):
        for index, part in enumerate(parts):
            require_tensor(part, f"{name}[{index}]")
    return (launch.merge if route((*outs, *lses)) == DIRECT else transforms.merge)(outs, lses)


def new_empty(like: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return launch.new_empty(like, size=shape, dtype=dtype)


def _through_pytorch(way: int, inputs: Inputs, options: Options, out: Any, return_lse: bool) -> Any:
    if options.get("precision") is not None or "quantized_shapes" in options or inputs.q_descale is not None:
        refuse_gradients(inputs, "8-bit attention")
    if needs_gradient(inputs.alibi_slopes):
        refuse_gradient_of_slopes()
    if way != AUTOGRAD and any(is_dtensor(tensor) for tensor in inputs):
        return _sharded(inputs, options, out)
    if out is not None:
        require_tensor(out, "out")
        refuse_gradients_into(out, inputs)
        return out, ops.attention_into(out, *inputs, **for_operator(options))
    if way == AUTOGRAD:
        results = eager_attention(inputs.q, inputs.k, inputs.v, inputs.sinks, inputs.bias, inputs, options, return_lse)
        return results if return_lse else (results, None)
    return transforms.attention(inputs, for_operator(options))


def _sharded(inputs: Inputs, options: Options, out: Any) -> Any:
    from onchip._torch import sharding

    if not is_dtensor(inputs.q):
        raise TypeError("q is a plain tensor beside a DTensor; make q a DTensor too, or pass only local tensors")
    if out is not None:
        raise NotImplementedError("out= cannot be used with DTensors; omit it")
    return sharding.attention(attention, inputs, options)
