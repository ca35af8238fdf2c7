"""Calls on NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onchip import _core
from onchip._arguments import AppendOptions, Inputs, NewTokens, Options, PagedOptions, Pages, QuantizeOptions
from onchip._layout import lse_shape, out_shape
from onchip._numpy.conversions import (
    addressable,
    as_float32,
    converted,
    in_place,
    layout,
    layouts,
    require_array,
    unexpanded,
)
from onchip._opaque import PreparedMask, Quantized


def attention(inputs: Inputs, options: Options, out: Any, return_lse: bool, draw_seed: bool) -> tuple[Any, Any]:
    inputs = _prepared(inputs)
    if draw_seed:
        options["dropout_seed"] = int(np.random.randint(2**62))
    out, lse = _results(inputs, out, return_lse)
    _core.attention(Inputs(*layouts(inputs)), options, layout(out), layout(lse))
    return out, lse


def plain_attention(q: Any, k: Any, v: Any, options: Options, return_lse: bool) -> tuple[Any, Any]:
    return attention(Inputs(q, k, v), options, None, return_lse, False)


def quantize(given: Inputs, options: QuantizeOptions) -> Quantized:
    inputs = _prepared(given)
    described = Inputs(*layouts(inputs))
    q, k, v = (np.empty(size, np.uint8) for size in _core.quantized_bytes(described, options))
    _core.quantize(described, options, layout(q), layout(k), layout(v))
    return Quantized((q, k, v), inputs.q.dtype, given.cu_seqlens_q, given.cu_seqlens_k, options["precision"])


def prepare_mask(mask: NDArray[Any]) -> PreparedMask[NDArray[Any]]:
    mask = unexpanded(mask)
    prepared = np.empty(_core.prepared_mask_bytes(layout(mask)), np.uint8)
    _core.prepare_mask(layout(mask), layout(prepared))
    return PreparedMask(prepared, mask.shape)


def paged_attention(inputs: Inputs, options: PagedOptions, pages: Pages, out: Any, return_lse: bool) -> tuple[Any, Any]:
    require_array(pages.kv_lens, "kv_lens")
    require_array(inputs.v, "v_cache")
    pages = _prepared_pages(inputs.k, inputs.v, pages, written=False)
    inputs = _prepared(inputs)
    out, lse = _results(inputs, out, return_lse)
    described = Inputs(*layouts(inputs)), options, Pages(*layouts(pages))
    _core.paged_attention(*described, layout(out), layout(lse))
    return out, lse


def plain_paged_attention(qkv: Any, page_table: Any, kv_lens: Any, options: PagedOptions, return_lse: bool) -> Any:
    return paged_attention(Inputs(*qkv), options, Pages(page_table, kv_lens), None, return_lse)


def append_kv(tokens: NewTokens, k_cache: Any, v_cache: Any, pages: Pages, options: AppendOptions) -> Any:
    pages = _prepared_pages(k_cache, v_cache, pages, written=True)
    tokens = NewTokens(*map(converted, tokens, NewTokens._fields))
    q_out = None if tokens.q is None else np.empty(tokens.q.shape, tokens.q.dtype)
    described = NewTokens(*layouts(tokens)), layout(k_cache), layout(v_cache), Pages(*layouts(pages))
    _core.append_kv(*described, options, layout(q_out))
    return q_out


def merge(outs: list[Any], lses: list[Any]) -> tuple[Any, Any]:
    outs = [addressable(part, f"outs[{index}]") for index, part in enumerate(outs)]
    lses = [addressable(part, f"lses[{index}]") for index, part in enumerate(lses)]
    dtype = outs[0].dtype if all(part.dtype == outs[0].dtype for part in outs) else np.float32
    # With more parts than one call takes, the result so far is read back, and must not be rounded in between.
    out = np.empty(outs[0].shape, np.float32 if len(outs) > _core.MAX_MERGE_PARTS else dtype)
    lse = np.empty(lse_shape(out.shape), np.float32)
    _core.merge(layouts(outs), layouts(lses), layout(out), layout(lse))
    return out.astype(dtype, copy=False), lse


def new_empty(like: NDArray[Any], shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    return np.empty(shape, dtype)


def _prepared(inputs: Inputs) -> Inputs:
    require_array(inputs.k, "k")
    require_array(inputs.v, "v")
    inputs = Inputs(*map(converted, inputs, Inputs._fields))
    if inputs.bias is None or inputs.bias.dtype == inputs.q.dtype:
        return inputs
    return inputs._replace(bias=as_float32(inputs.bias))


def _prepared_pages(k_cache: Any, v_cache: Any, pages: Pages, *, written: bool) -> Pages:
    def scale(array: Any, name: str) -> Any:
        dynamic = isinstance(array, np.ndarray) and array.ndim >= 3
        return in_place(array, name, written=written) if dynamic else converted(array, name)

    in_place(k_cache, "k_cache", written=written)
    for name, cache in (("v_cache", v_cache), ("k_rope_cache", pages.k_rope_cache)):
        if cache is not None:
            in_place(cache, name, written=written)
    table, lengths = converted(pages.page_table, "page_table"), converted(pages.kv_lens, "kv_lens")
    scales = scale(pages.k_scale, "k_scale"), scale(pages.v_scale, "v_scale")
    return Pages(table, lengths, *scales, pages.k_rope_cache, converted(pages.k_offset, "k_offset"))


def _results(inputs: Inputs, out: Any, return_lse: bool) -> tuple[Any, Any]:
    if out is None:
        # The package that gave NumPy E4M3 has given it bfloat16 too.
        dtype = "bfloat16" if inputs.q.dtype.name == "float8_e4m3fn" else inputs.q.dtype
        out = np.empty(out_shape(inputs.q.shape, inputs.v.shape), dtype)
    else:
        in_place(out, "out", written=True)
    return out, np.empty(lse_shape(out.shape), np.float32) if return_lse else None
