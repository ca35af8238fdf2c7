from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar, overload

from numpy import integer

from onchip._api.framework import calls_for, function_calls_for
from onchip._arguments import Inputs, Options
from onchip._layout import out_shape
from onchip._opaque import PreparedMask, QuantizedOperand, TiledMask, opened
from onchip._scalars import Precision, checked_scale, flag

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor
    from typing_extensions import TypedDict, Unpack

    Array = TypeVar("Array", NDArray[Any], Tensor)

    ScoreMod: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    MaskMod: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

    class SharedKeywords(TypedDict, Generic[Array], total=False):
        """The keywords that paged_attention has too."""

        scale: float | None
        causal: bool
        window: tuple[int | None, int | None] | None
        chunk: int | None
        softcap: float | None
        alibi_slopes: Array | None
        sinks: Array | None
        indices: Array | None
        score_mod: ScoreMod | None
        mask_mod: MaskMod | None
        cu_seqlens_q: Array | None
        max_seqlen_q: int | None
        max_seqlen_k: int | None
        deterministic: bool
        max_multiprocessors: int | None
        out: Array | None

    class Keywords(SharedKeywords[Array], total=False):
        mask: Array | PreparedMask[Array] | None
        bias: Array | None
        dropout: float
        dropout_seed: int | Array | None
        cu_seqlens_k: Array | None
        precision: Precision | None
        q_descale: Array | float | None
        k_descale: Array | float | None
        v_descale: Array | float | None

    Operand: TypeAlias = Array | QuantizedOperand[Array]


@overload
def attention(
    q: Operand[Array],
    k: Operand[Array],
    v: Operand[Array],
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[Keywords[Array]],
) -> Array: ...
@overload
def attention(
    q: Operand[Array],
    k: Operand[Array],
    v: Operand[Array],
    *,
    return_lse: Literal[True],
    **keywords: Unpack[Keywords[Array]],
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Operand[Array], k: Operand[Array], v: Operand[Array], *, return_lse: bool, **keywords: Unpack[Keywords[Array]]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    bias: Any = None,
    indices: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    dropout: float = 0.0,
    dropout_seed: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    precision: str | None = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    deterministic: bool = False,
    max_multiprocessors: int | None = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Exact attention, on the device of its inputs: all PyTorch tensors, or all NumPy arrays.

    q, k and v may also be the three results of `quantize`, or float8_e4m3fn with their three descales.

    Row i is at position p = i + kv_len - q_len. A row that sees no key gives output 0 and LSE -inf.

    Args:
        q: [batch, q_len, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`; any strides.
        k: As q, with a length of its own and a number of heads that divides q's.
        v: As k, with a dim of its own.
        scale: The factor on q.k; dim ** -0.5 by default.
        causal: Keep keys j <= p.
        window: (left, right) keeps p - left <= j <= p + right; None leaves a side open.
        chunk: Keep keys with j // chunk == p // chunk.
        softcap: Replace each scaled score s by softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]; subtracts slope * |p - j| after the cap.
        sinks: [heads]; one extra logit for each head, which joins the softmax but has no value vector.
        mask: Bool, broadcast against [batch, heads, q_len, kv_len], or from `prepare_mask`; False hides a key.
        bias: Broadcast likewise; added to the scores after the cap.
        indices: [batch, q_len, kv_heads or 1, top_k], or without the batch if packed: each query sees only these keys
            of its sequence; -1 is none. See docs/mla.md for the limits on a GPU.
        score_mod: A function of (score, batch, head, i, j) that gives the new score, after the cap.
        mask_mod: A function of (batch, head, i, j); False hides a key. See docs/functions.md for both.
        dropout: The share of probabilities to drop.
        dropout_seed: An integer, or an int64 tensor of shape [1]; drawn from the framework's generator by default.
        cu_seqlens_q: [sequences + 1]; where each sequence of a packed batch starts, and the last one ends.
        cu_seqlens_k: The same for k and v.
        max_seqlen_q: The longest packed sequence of queries, as a hint; a wrong one costs only speed.
        max_seqlen_k: The same for keys.
        precision: "fp8" or "int8" rounds q, k and v to 8 bits first, as `quantize` does.
        q_descale: What the numbers of a float8_e4m3fn q are multiplied by: a number, or a tensor that broadcasts
            against [batch or sequences, kv_heads]. The output is then bfloat16, unless `out` is given.
        k_descale: The same for k.
        v_descale: The same for v.
        deterministic: Give gradients with identical bits on every run, as the output always has.
        max_multiprocessors: How many SMs the kernels may use, in both passes; all by default.
        return_lse: Also return the natural log of each row's softmax denominator.
        out: Where to write the output, in q's type or float32.

    Returns:
        The output, shaped as q with v's dim. With `return_lse`, also a float32 [batch, heads, q_len] or
        [heads, tokens].
    """
    return_lse = flag(return_lse, "return_lse")
    options: Options = {
        "scale": scale,
        "causal": causal,
        "chunk": chunk,
        "softcap": softcap,
        "dropout": None if dropout is False else dropout,  # `training and p` gives False
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "precision": precision,
        "deterministic": deterministic,
        "max_multiprocessors": max_multiprocessors,
    }
    if window is not None:
        options["window_left"], options["window_right"] = window_sides(window)
    draw_seed = dropout_seed is None and dropout is not None and dropout != 0
    if dropout_seed is not None:
        options["dropout_seed"], dropout_seed = _split_seed(dropout_seed)
    if isinstance(mask, PreparedMask) and not isinstance(mask, TiledMask):
        mask, options["prepared_mask_shape"] = mask._data, mask.shape
    if isinstance(q, QuantizedOperand):
        parts, dtype, cu_seqlens_q, cu_seqlens_k, options["quantized_to"] = opened(q, k, v, cu_seqlens_q, cu_seqlens_k)
        options["quantized_shapes"] = (*q.shape, *k.shape, *v.shape)
        if out is None:
            out = calls_for(parts[0], "q").new_empty(parts[0], out_shape(q.shape, v.shape), dtype)
        q, k, v = parts
    is_alone = sinks is alibi_slopes is cu_seqlens_q is cu_seqlens_k is dropout_seed is mask is bias is indices is None
    is_plain = out is precision is score_mod is mask_mod is q_descale is k_descale is v_descale is None
    if is_alone and is_plain and not draw_seed:
        out, lse = calls_for(q, "q").plain_attention(q, k, v, options, return_lse)
    else:
        sides = sinks, alibi_slopes, cu_seqlens_q, cu_seqlens_k, dropout_seed, mask, bias, indices
        if not (q_descale is k_descale is v_descale is None):
            q_descale = checked_scale(q_descale, "q_descale")
            k_descale = checked_scale(k_descale, "k_descale")
            v_descale = checked_scale(v_descale, "v_descale")
        inputs = Inputs(q, k, v, *sides, q_descale, k_descale, v_descale)
        if score_mod is None and mask_mod is None and not isinstance(mask, TiledMask):
            out, lse = calls_for(q, "q").attention(inputs, options, out, return_lse, draw_seed)
        else:
            out, lse = function_calls_for(q).attention(inputs, options, score_mod, mask_mod, out, draw_seed)
    return (out, lse) if return_lse else out


def window_sides(window: tuple[int | None, int | None]) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; expected (left, right), each an integer or None")
    return window


def _split_seed(seed: Any) -> tuple[int, Any]:
    """Returns (number, None) or (0, tensor). The number is signed, because an operator's integers are."""
    if isinstance(seed, (int, integer)) and not isinstance(seed, bool):
        number = int(seed)
        if not -(2**63) <= number < 2**64:
            raise ValueError(f"dropout_seed is {number}; expected an integer that fits 64 bits")
        return (number - 2**64 if number >= 2**63 else number), None
    return 0, seed
