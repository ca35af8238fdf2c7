"""The one declaration of what a call passes to the library.

The extension reads these fields by name, and the schemas of the PyTorch operators are generated from them.
"""

from typing import Any, NamedTuple, TypedDict, TypeVar

Fields = TypeVar("Fields", bound=NamedTuple)
# A named tuple, or a plain tuple of its first fields, which is several times faster to build. The extension takes both.
FirstFields = tuple[Any, ...]


class Inputs(NamedTuple):
    """PyTorch tensors, NumPy arrays or Layouts. In a paged call, k and v are the caches."""

    q: Any
    k: Any
    v: Any
    sinks: Any = None
    alibi_slopes: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    dropout_seed_tensor: Any = None
    mask: Any = None
    bias: Any = None
    indices: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None


class Options(TypedDict, total=False):
    """An absent option has the library's default. A dict is built several times faster than any class by keyword."""

    max_seqlen_q: int | None
    max_seqlen_k: int | None
    scale: float | None
    causal: bool
    window_left: int | None
    window_right: int | None
    chunk: int | None
    softcap: float | None
    dropout: float | None
    dropout_seed: int | None
    deterministic: bool
    max_multiprocessors: int | None
    precision: str | None
    # With one of these, the inputs that it describes are arrays of opaque bytes.
    quantized_shapes: tuple[int, ...] | None  # those of q, k and v, end to end
    prepared_mask_shape: tuple[int, ...] | None
    quantized_to: str | None  # with quantized_shapes: the precision of the operands, "fp8" by default
    # With this, q, k, v, the output and their gradients are [batch, heads, length, dim]. It says how new ones lie in
    # memory: "contiguous", or "transposed" from [batch, length, heads, dim].
    heads_first: str | None


class QuantizeOptions(TypedDict, total=False):
    precision: str | None


class Form(NamedTuple):
    """A traced function. The extension takes one as the option "score_mod" or "mask_mod"."""

    nodes: list[int]  # the fields of each onchip_node, end to end: the structure, which holds no value
    integers: list[int]
    reals: list[float]
    tensors: list[Any]


class CacheOptions(TypedDict, total=False):
    unit_scales: bool  # in place of k_scale and v_scale: both are 1


class PagedOptions(Options, CacheOptions, total=False):
    share_prefixes: bool


class AppendOptions(CacheOptions, total=False):
    rotary_interleaved: bool
    rotary_offset: int | None


class Gradients(NamedTuple):
    """What the backward pass reads (d_out, d_lse) and writes (the rest, where a bool says whether to make one)."""

    d_out: Any
    d_lse: Any = None
    d_q: Any = None
    d_k: Any = None
    d_v: Any = None
    d_sinks: Any = None
    d_bias: Any = None
    d_score_tensors: Any = None  # a list with a float32 tensor or None for each tensor of score_mod


class Pages(NamedTuple):
    """What a KV cache has besides k_cache and v_cache."""

    page_table: Any
    kv_lens: Any
    k_scale: Any = None
    v_scale: Any = None
    k_rope_cache: Any = None
    k_offset: Any = None


class NewTokens(NamedTuple):
    """The inputs of append_kv."""

    k: Any
    v: Any
    q: Any = None
    cu_seqlens: Any = None
    positions: Any = None
    rotary_cos: Any = None
    rotary_sin: Any = None
    slots: Any = None


def replaced(fields: Fields, **changes: Any) -> Fields:
    """`fields._replace`, which torch.compile cannot trace in the oldest PyTorch versions."""
    kind: Any = type(fields)
    values = [*fields]
    for name, value in changes.items():
        values[kind._fields.index(name)] = value
    result: Fields = kind(*values)
    return result
