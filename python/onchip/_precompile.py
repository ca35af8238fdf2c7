"""Fills the kernel cache ahead of time, which needs NVRTC but neither a GPU nor PyTorch."""

from typing import Any

from onchip import _core
from onchip._arguments import Gradients, Inputs, Options, PagedOptions, Pages
from onchip._layout import LATENT_DIMS, SCALED_CHANNELS, Layout, aligned_row_length, without_memory

# Kernels do not depend on these sizes, but the sequence must be long enough for any window or chunk to hide keys.
_BATCH, _TOKENS, _HEADS = 1, 1 << 24, 2


def precompile(
    *,
    dropout: bool = False,
    dense_mask: bool = False,
    bias: str | None = None,
    fp8: bool = False,
    backward: bool = False,
    **shared: Any,
) -> None:
    """Compiles what `attention` needs for the call that `_call(**shared)` describes; with `backward`, its gradient too.

    `bias` is the type of the bias, and `fp8` covers both `quantize` and attention on its results.
    """
    if _may_be_either(shared):
        for absorbed in (False, True):
            precompile(
                dropout=dropout,
                dense_mask=dense_mask,
                bias=bias,
                fp8=fp8,
                backward=backward,
                absorbed=absorbed,
                **shared,
            )
        return
    inputs, options, out, lse = _call(_TOKENS, **shared)
    scores = (1, 1, _TOKENS, _TOKENS)
    if dense_mask:
        inputs = inputs._replace(mask=_on_gpu("bool", scores))
    if bias:
        inputs = inputs._replace(bias=_on_gpu(bias, scores))
    options["dropout"], options["precision"] = 0.1 if dropout else None, "fp8" if fp8 else None
    d_qk = _on_gpu(out.dtype, inputs.q.shape)
    gradients = Gradients(d_out=inputs.v, d_q=d_qk, d_k=d_qk, d_v=out) if backward else None
    _core.precompile(inputs, options, out, lse, gradients)
    if gradients and bias:
        _core.precompile(inputs, options, out, lse, gradients._replace(d_bias=inputs.bias))


def precompile_paged(
    *, page_size: int = 16, fp8_scales: str | None = None, share_prefixes: bool = False, **shared: Any
) -> None:
    """Likewise for `paged_attention`, causal by default. `fp8_scales` is "static" or "dynamic" for an FP8 cache.

    "latent" is DeepSeek V3.2's token.
    """
    if _may_be_either(shared) and fp8_scales != "latent":
        for absorbed in (False, True):
            precompile_paged(
                page_size=page_size, fp8_scales=fp8_scales, share_prefixes=share_prefixes, absorbed=absorbed, **shared
            )
        return
    page_count = _TOKENS // page_size
    shared.setdefault("causal", True)
    inputs, options, out, lse = _call(page_count * page_size, **shared)
    slots, dtype = (page_count, page_size, _HEADS), "float8_e4m3fn" if fp8_scales else out.dtype
    k_cache, v_cache = _keys_and_values(
        dtype, slots, inputs.k.shape[-1], inputs.v.shape[-1], shared.get("absorbed", True)
    )
    shapes = {"static": (_HEADS,), "dynamic": slots, "latent": (*slots, v_cache.shape[-1] // SCALED_CHANNELS)}
    scale = _on_gpu("float32", shapes[fp8_scales]) if fp8_scales else None
    pages = Pages(_on_gpu("int32", (_BATCH, page_count)), _on_gpu("int32", (_BATCH,)), scale, scale)
    if fp8_scales == "latent" and (rope_dim := k_cache.shape[-1] - v_cache.shape[-1]):
        k_cache, pages = v_cache, pages._replace(k_rope_cache=_readable(out.dtype, (*slots, rope_dim)))
    paged_options: PagedOptions = {**options, "share_prefixes": share_prefixes, "unit_scales": False}
    _core.precompile_paged(inputs._replace(k=k_cache, v=v_cache), paged_options, pages, out, lse)


def _may_be_either(shared: dict[str, Any]) -> bool:
    """Heads of 512 are a latent in some models, and have values of their own in others."""
    dim = shared["head_dim"]
    return "absorbed" not in shared and shared.get("v_head_dim") in (None, dim) and (dim, dim) in LATENT_DIMS


def _call(
    tokens: int,
    dtype: str,  # "bfloat16" or "float16"
    head_dim: int,
    v_head_dim: int | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    softcap: bool = False,
    alibi: bool = False,
    deterministic: bool = False,
    indices: bool = False,
    absorbed: bool = True,  # if the dims are those of a latent
) -> tuple[Inputs, Options, Layout, Layout]:
    """The inputs, options, output and LSE of such a call."""
    qk, v = _keys_and_values(
        dtype, (_BATCH, tokens, _HEADS), head_dim, head_dim if v_head_dim is None else v_head_dim, absorbed
    )
    inputs = Inputs(qk, qk, v, alibi_slopes=_on_gpu("float32", (_HEADS,)) if alibi else None)
    if indices:
        inputs = inputs._replace(indices=_on_gpu("int32", (_BATCH, tokens, 1, 1)))
    options = Options(causal=causal, chunk=chunk, softcap=30.0 if softcap else None, deterministic=deterministic)
    options["window_left"], options["window_right"] = window or (None, None)
    # Results are contiguous, so at an odd head dim they need other kernels than padded ones would.
    return inputs, options, _on_gpu(dtype, v.shape), _on_gpu("float32", (_BATCH, _HEADS, tokens))


def _keys_and_values(
    dtype: str, rows: tuple[int, ...], head_dim: int, v_head_dim: int, absorbed: bool
) -> tuple[Layout, Layout]:
    k, v = (_readable(dtype, (*rows, dim)) for dim in (head_dim, v_head_dim))
    is_view = absorbed and (head_dim, v_head_dim) in LATENT_DIMS
    widest = k if head_dim >= v_head_dim else v
    # Neither has an address, so only its strides can tell that V is no view of K.
    return k, v._replace(strides=k.strides if is_view else (*(2 * stride for stride in widest.strides[:-1]), 1))


def _readable(dtype: str, shape: tuple[int, ...]) -> Layout:
    return without_memory(dtype, 0, shape, aligned_row_length(shape[-1], 1 if dtype == "float8_e4m3fn" else 2))


def _on_gpu(dtype: str, shape: tuple[int, ...]) -> Layout:
    return without_memory(dtype, 0, shape)
