"""The arguments of a call on their way to the library.

The extension and the PyTorch operators take these fields by position: keep binding/arguments.cpp and _torch/ops.py
in the same order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Inputs(NamedTuple):
    """PyTorch tensors, NumPy arrays or Layouts. In a paged call, k and v are the caches."""

    q: Any
    k: Any
    v: Any
    sinks: Any = None
    alibi_slopes: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    dropout_seed: Any = None
    mask: Any = None
    bias: Any = None


class Options(NamedTuple):
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    scale: float | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    dropout_seed: int = 0
    deterministic: bool = False
    max_multiprocessors: int | None = None
    precision: str | None = None
    # With one of these, the inputs that it describes are arrays of opaque bytes.
    quantized_shapes: Sequence[int] | None = None  # those of q, k and v, end to end
    prepared_mask_shape: Sequence[int] | None = None


class Gradients(NamedTuple):
    """What the backward pass reads (d_out, d_lse) and writes (the rest)."""

    d_out: Any
    d_lse: Any = None
    d_q: Any = None
    d_k: Any = None
    d_v: Any = None
    d_sinks: Any = None
    d_bias: Any = None


class Pages(NamedTuple):
    """Where the tokens of two caches lie, and what their numbers are multiplied by."""

    page_table: Any
    kv_lens: Any
    k_scale: Any = None
    v_scale: Any = None


class NewTokens(NamedTuple):
    """What append_kv reads."""

    k: Any
    v: Any
    q: Any = None
    cu_seqlens: Any = None
    positions: Any = None
    rotary_cos: Any = None
    rotary_sin: Any = None
