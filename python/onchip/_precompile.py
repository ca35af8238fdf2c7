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
    int8: bool = False,
    e4m3: bool = False,
    backward: bool = False,
    **shared: Any,
) -> None:
    """Compiles what `attention` needs for the call that `_call(**shared)` describes; with `backward`, its gradient too.

    `bias` is the type of the bias. `fp8` and `int8` each cover that precision, `quantize` and attention on its results.
    `e4m3` is for plain E4M3 inputs, with an output of the given type.
    """
    for described in _readings(shared):
        inputs, options, out, lse = _call(_TOKENS, **described)
        scores = (1, 1, _TOKENS, _TOKENS)
        if dense_mask:
            inputs = inputs._replace(mask=_on_gpu("bool", scores))
        if bias:
            inputs = inputs._replace(bias=_on_gpu(bias, scores))
        options["dropout"] = 0.1 if dropout else None
        d_qk = _on_gpu(out.dtype, inputs.q.shape)
        gradients = Gradients(d_out=inputs.v, d_q=d_qk, d_k=d_qk, d_v=out) if backward else None
        for call in _in_eight_bits(inputs, options, fp8, int8, e4m3) or [(inputs, options)]:
            _core.precompile(*call, out, lse, gradients)
        if gradients and bias:
            _core.precompile(inputs, options, out, lse, gradients._replace(d_bias=inputs.bias))


def precompile_paged(
    *,
    page_size: int = 16,
    fp8_scales: str | None = None,
    int8_cache: bool = False,
    k_offset: bool = False,
    share_prefixes: bool = False,
    **shared: Any,
) -> None:
    """Likewise for `paged_attention`, causal by default. `fp8_scales` is "static" or "dynamic" for an FP8 cache.

    "latent" is DeepSeek V3.2's token. An INT8 cache has dynamic scales.
    """
    if int8_cache and fp8_scales:
        raise ValueError("a cache is either INT8 or FP8, and both are asked for")
    cache_dtype = "int8" if int8_cache else "float8_e4m3fn" if fp8_scales else shared["dtype"]
    for described in [shared] if fp8_scales == "latent" else _readings(shared):
        scales = "dynamic" if int8_cache else fp8_scales
        _compile_paged(page_size, cache_dtype, scales, k_offset, share_prefixes, {"causal": True} | described)


def _compile_paged(
    page_size: int, dtype: str, scales: str | None, k_offset: bool, share_prefixes: bool, shared: dict[str, Any]
) -> None:
    page_count = _TOKENS // page_size
    inputs, options, out, lse = _call(page_count * page_size, **shared)
    slots = (page_count, page_size, _HEADS)
    k_cache, v_cache = _keys_and_values(
        dtype, slots, inputs.k.shape[-1], inputs.v.shape[-1], shared.get("absorbed", True)
    )
    shapes = {"static": (_HEADS,), "dynamic": slots, "latent": (*slots, v_cache.shape[-1] // SCALED_CHANNELS)}
    scale = _on_gpu("float32", shapes[scales]) if scales else None
    pages = Pages(_on_gpu("int32", (_BATCH, page_count)), _on_gpu("int32", (_BATCH,)), scale, scale)
    if k_offset:
        pages = pages._replace(k_offset=_on_gpu("float32", (_HEADS, k_cache.shape[-1])))
    if scales == "latent" and (rope_dim := k_cache.shape[-1] - v_cache.shape[-1]):
        k_cache, pages = v_cache, pages._replace(k_rope_cache=_readable(out.dtype, (*slots, rope_dim)))
    paged_options: PagedOptions = {**options, "share_prefixes": share_prefixes, "unit_scales": False}
    _core.precompile_paged(inputs._replace(k=k_cache, v=v_cache), paged_options, pages, out, lse)


def _readings(shared: dict[str, Any]) -> list[dict[str, Any]]:
    """Heads of 512 are a latent in some models, and have values of their own in others."""
    dim = shared["head_dim"]
    may_be_either = "absorbed" not in shared and shared.get("v_head_dim") in (None, dim) and (dim, dim) in LATENT_DIMS
    return [shared | {"absorbed": absorbed} for absorbed in (False, True)] if may_be_either else [shared]


def _in_eight_bits(inputs: Inputs, options: Options, fp8: bool, int8: bool, e4m3: bool) -> list[tuple[Inputs, Options]]:
    """A call that quantises rounds Q in its attention kernel, so one on quantised operands needs another."""
    calls: list[tuple[Inputs, Options]] = []
    q, k, v = inputs[:3]
    for precision in ["fp8"] * fp8 + ["int8"] * int8:
        shapes = (*q.shape, *k.shape, *v.shape)
        calls.append((inputs, {**options, "precision": precision}))
        calls.append((inputs, {**options, "quantized_shapes": shapes, "quantized_to": precision}))
    if e4m3:
        k, v = _keys_and_values("float8_e4m3fn", k.shape[:-1], k.shape[-1], v.shape[-1], absorbed=False)
        one = _on_gpu("float32", (1, 1))
        calls.append((inputs._replace(q=k, k=k, v=v, q_descale=one, k_descale=one, v_descale=one), options))
    return calls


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
    return without_memory(
        dtype, 0, shape, aligned_row_length(shape[-1], 1 if dtype in ("float8_e4m3fn", "int8") else 2)
    )


def _on_gpu(dtype: str, shape: tuple[int, ...]) -> Layout:
    return without_memory(dtype, 0, shape)
