"""Fills the kernel cache ahead of time, which needs NVRTC but neither a GPU nor PyTorch."""

import math

from onchip import _core
from onchip._arguments import Gradients, Inputs, Options
from onchip._layout import Layout, readable_row_length

# Kernels do not depend on these sizes, as long as the sequence is so long that a window or a chunk hides something.
_BATCH, _TOKENS, _HEADS = 1, 1 << 24, 2


def precompile(
    *,
    dtype: str,
    head_dim: int,
    v_head_dim: int | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    softcap: bool = False,
    alibi: bool = False,
    dropout: bool = False,
    backward: bool = False,
    deterministic: bool = False,
) -> None:
    """Compiles what `attention` needs for such calls in "bfloat16" or "float16"; with `backward`, its gradient too."""
    v_head_dim = head_dim if v_head_dim is None else v_head_dim
    qk_shape, v_shape = ((_BATCH, _TOKENS, _HEADS, dim) for dim in (head_dim, v_head_dim))
    qk, v = (_on_gpu(dtype, shape, readable_row_length(shape[-1])) for shape in (qk_shape, v_shape))
    # Results are contiguous, so at an odd head dim they need other kernels than padded ones would.
    d_qk, out = (_on_gpu(dtype, shape) for shape in (qk_shape, v_shape))
    lse = _on_gpu("float32", (_BATCH, _HEADS, _TOKENS))
    left, right = window or (None, None)
    options = Options(
        causal=causal,
        window_left=left,
        window_right=right,
        chunk=chunk,
        softcap=30.0 if softcap else None,
        dropout=0.1 if dropout else 0.0,
        deterministic=deterministic,
    )
    inputs = Inputs(qk, qk, v, alibi_slopes=_on_gpu("float32", (_HEADS,)) if alibi else None)
    gradients = Gradients(d_out=v, d_q=d_qk, d_k=d_qk, d_v=out) if backward else None
    _core.precompile(inputs, options, out, lse, gradients)


def _on_gpu(dtype: str, shape: tuple[int, ...], row_length: int | None = None) -> Layout:
    extents = (*shape[:-1], row_length or shape[-1])
    strides = tuple(math.prod(extents[side + 1 :]) for side in range(len(shape)))
    return Layout(0, dtype, 0, shape, strides)
