"""Fills the kernel cache ahead of time, which needs NVRTC but neither a GPU nor PyTorch."""

from onchip import _core
from onchip._arguments import Gradients, Inputs, Options, PagedOptions, Pages
from onchip._layout import Layout, aligned_row_length, without_memory

# Kernels do not depend on these sizes, but the sequence must be long enough for any window or chunk to hide keys.
_BATCH, _TOKENS, _HEADS = 1, 1 << 24, 2

_Window = tuple[int | None, int | None] | None


def precompile(
    *,
    dtype: str,
    head_dim: int,
    v_head_dim: int | None = None,
    causal: bool = False,
    window: _Window = None,
    chunk: int | None = None,
    softcap: bool = False,
    alibi: bool = False,
    dropout: bool = False,
    dense_mask: bool = False,
    bias: str | None = None,
    fp8: bool = False,
    backward: bool = False,
    deterministic: bool = False,
) -> None:
    """Compiles what `attention` needs for such calls in "bfloat16" or "float16"; with `backward`, its gradient too.

    `bias` is the type of the bias, and `fp8` covers both `quantize` and attention on its results.
    """
    v_head_dim = head_dim if v_head_dim is None else v_head_dim
    qk_shape, v_shape = ((_BATCH, _TOKENS, _HEADS, dim) for dim in (head_dim, v_head_dim))
    qk, v = _readable(dtype, qk_shape), _readable(dtype, v_shape)
    # Results are contiguous, so at an odd head dim they need other kernels than padded ones would.
    d_qk, out = _on_gpu(dtype, qk_shape), _on_gpu(dtype, v_shape)
    scores = (1, 1, _TOKENS, _TOKENS)
    inputs = Inputs(
        qk,
        qk,
        v,
        alibi_slopes=_slopes(alibi),
        mask=_on_gpu("bool", scores) if dense_mask else None,
        bias=_on_gpu(bias, scores) if bias else None,
    )
    options = _options(causal, window, chunk, softcap, deterministic)
    options["dropout"], options["precision"] = 0.1 if dropout else None, "fp8" if fp8 else None
    lse = _on_gpu("float32", (_BATCH, _HEADS, _TOKENS))
    gradients = Gradients(d_out=v, d_q=d_qk, d_k=d_qk, d_v=out) if backward else None
    _core.precompile(inputs, options, out, lse, gradients)
    if gradients and bias:
        _core.precompile(inputs, options, out, lse, gradients._replace(d_bias=inputs.bias))


def precompile_paged(
    *,
    dtype: str,
    head_dim: int,
    v_head_dim: int | None = None,
    causal: bool = True,
    window: _Window = None,
    chunk: int | None = None,
    softcap: bool = False,
    alibi: bool = False,
    page_size: int = 16,
    fp8_scales: str | None = None,
    share_prefixes: bool = False,
    deterministic: bool = False,
) -> None:
    """Compiles what `paged_attention` needs. `fp8_scales` is "static" or "dynamic" for an FP8 cache."""
    v_head_dim = head_dim if v_head_dim is None else v_head_dim
    page_count = _TOKENS // page_size
    slots, rows = (page_count, page_size, _HEADS), (_BATCH, page_count * page_size, _HEADS)
    if fp8_scales is None:
        scale = None
        caches = [_readable(dtype, (*slots, dim)) for dim in (head_dim, v_head_dim)]
    else:
        scale = _on_gpu("float32", {"static": (_HEADS,), "dynamic": slots}[fp8_scales])
        caches = [
            without_memory("float8_e4m3fn", 0, (*slots, dim), -(-dim // 16) * 16) for dim in (head_dim, v_head_dim)
        ]
    inputs = Inputs(_readable(dtype, (*rows, head_dim)), caches[0], caches[1], alibi_slopes=_slopes(alibi))
    options: PagedOptions = {
        **_options(causal, window, chunk, softcap, deterministic),
        "share_prefixes": share_prefixes,
        "unit_scales": False,
    }
    pages = Pages(_on_gpu("int32", (_BATCH, page_count)), _on_gpu("int32", (_BATCH,)), scale, scale)
    out, lse = _on_gpu(dtype, (*rows, v_head_dim)), _on_gpu("float32", (_BATCH, _HEADS, rows[1]))
    _core.precompile_paged(inputs, options, pages, out, lse)


def _options(causal: bool, window: _Window, chunk: int | None, softcap: bool, deterministic: bool) -> Options:
    left, right = window or (None, None)
    return Options(
        causal=causal,
        window_left=left,
        window_right=right,
        chunk=chunk,
        softcap=30.0 if softcap else None,
        deterministic=deterministic,
    )


def _slopes(alibi: bool) -> Layout | None:
    return _on_gpu("float32", (_HEADS,)) if alibi else None


def _readable(dtype: str, shape: tuple[int, ...]) -> Layout:
    return without_memory(dtype, 0, shape, aligned_row_length(shape[-1]))


def _on_gpu(dtype: str, shape: tuple[int, ...]) -> Layout:
    return without_memory(dtype, 0, shape)
