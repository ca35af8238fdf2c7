"""onchip.paged_attention and onchip.append_kv on PyTorch tensors. Autocast leaves both alone: a cache has its type."""

from typing import Any

from torch import Tensor, float32
from torch.autograd.graph import increment_version

from onchip._arguments import AppendOptions, Inputs, NewTokens, PagedOptions, Pages
from onchip._torch import launch, ops
from onchip._torch.conversions import as_float32, as_int32
from onchip._torch.routing import DIRECT, refuse_gradients, require_tensor, route
from onchip._torch.schemas import for_operator


def paged_attention(inputs: Inputs, options: PagedOptions, pages: Pages, out: Any, return_lse: bool) -> tuple[Any, Any]:
    q, k_cache, v_cache = inputs.q, inputs.k, inputs.v
    sinks, slopes, cu_seqlens_q = inputs.sinks, inputs.alibi_slopes, inputs.cu_seqlens_q
    require_tensor(q, "q")
    pages = _prepared(k_cache, v_cache, pages)
    if not (sinks is slopes is cu_seqlens_q is None):
        sinks, slopes = as_float32(sinks, "sinks"), as_float32(slopes, "alibi_slopes")
        cu_seqlens_q = as_int32(cu_seqlens_q, "cu_seqlens_q")
        inputs = Inputs(q, k_cache, v_cache, sinks=sinks, alibi_slopes=slopes, cu_seqlens_q=cu_seqlens_q)
    tensors = (q, k_cache, v_cache, sinks, slopes, cu_seqlens_q, *pages, out)
    direct = route(tensors) == DIRECT
    if out is None:
        out = launch.new_out(q, v_cache)
    elif direct:
        increment_version(out)
    else:
        require_tensor(out, "out")
    lse = launch.new_lse(q) if return_lse else None
    if direct:
        launch.paged_attention(inputs, options, pages, out, lse)
    else:
        refuse_gradients(tensors, "onchip.paged_attention")
        ops.paged_attention(out, lse, *pages, *inputs, **for_operator(options))
    return out, lse


def append_kv(tokens: NewTokens, k_cache: Any, v_cache: Any, pages: Pages, options: AppendOptions) -> Tensor | None:
    k, v, q, cu_seqlens, positions, cos, sin = tokens
    require_tensor(k, "k")
    require_tensor(v, "v")
    pages = _prepared(k_cache, v_cache, pages)
    for name, tensor in (("q", q), ("rotary_cos", cos), ("rotary_sin", sin)):
        if tensor is not None:
            require_tensor(tensor, name)
    if not (cu_seqlens is positions is None):
        tokens = NewTokens(k, v, q, as_int32(cu_seqlens, "cu_seqlens"), as_int32(positions, "positions"), cos, sin)
    q_out = None if q is None else launch.new_out(q, q)
    dynamic = _is_dynamic(pages.k_scale) and _is_dynamic(pages.v_scale)
    tensors = (*tokens, k_cache, v_cache, *pages)
    if route(tensors) == DIRECT:
        increment_version((k_cache, v_cache, pages.k_scale, pages.v_scale) if dynamic else (k_cache, v_cache))
        launch.append_kv(tokens, k_cache, v_cache, pages, options, q_out)
        return q_out
    refuse_gradients(tensors, "onchip.append_kv")
    written = (pages.k_scale, pages.v_scale) if dynamic else (None, None)
    read = Pages(pages.page_table, pages.kv_lens) if dynamic else pages
    ops.append_kv(k_cache, v_cache, *written, q_out, *read, *tokens, **for_operator(options))
    return q_out


def _prepared(k_cache: Any, v_cache: Any, pages: Pages) -> Pages:
    table, lengths, k_scale, v_scale = pages
    require_tensor(k_cache, "k_cache")
    require_tensor(v_cache, "v_cache")
    require_tensor(lengths, "kv_lens")
    if not (k_scale is v_scale is None):
        k_scale, v_scale = _scale(k_scale, "k_scale", k_cache), _scale(v_scale, "v_scale", v_cache)
    return Pages(as_int32(table, "page_table"), as_int32(lengths, "kv_lens"), k_scale, v_scale)


def _scale(scale: Any, name: str, cache: Tensor) -> Any:
    if isinstance(scale, float):
        # A fill, unlike a copy from the host, does not synchronise and can be captured in a CUDA graph.
        return cache.new_full((), scale, dtype=float32)
    # Dynamic scales are part of the cache, and so are never copied.
    return scale if _is_dynamic(scale) else as_float32(scale, name)


def _is_dynamic(scale: Any) -> bool:
    return isinstance(scale, Tensor) and scale.dim() == 3
