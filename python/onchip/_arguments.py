"""The arguments of a call on their way to the library.

The extension and the PyTorch operators take these fields by position: keep binding/arguments.cpp and _torch/ops.py
in the same order.
"""

from typing import Any, NamedTuple


class Inputs(NamedTuple):
    """PyTorch tensors, NumPy arrays or Layouts; those that can have a gradient come first."""

    q: Any
    k: Any
    v: Any
    sinks: Any = None
    alibi_slopes: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    dropout_seed: Any = None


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


class Gradients(NamedTuple):
    """What the backward pass reads (d_out, d_lse) and writes (the rest)."""

    d_out: Any
    d_lse: Any = None
    d_q: Any = None
    d_k: Any = None
    d_v: Any = None
    d_sinks: Any = None
