"""Attention over a paged KV cache, and appending to that cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Literal, overload

from onchip._api.attention import window_sides
from onchip._api.framework import calls_for, function_calls_for
from onchip._arguments import AppendOptions, CacheOptions, Inputs, NewTokens, PagedOptions, Pages
from onchip._scalars import checked_scale, flag

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    from onchip._api.attention import Array, SharedKeywords

    class PagedKeywords(SharedKeywords[Array], total=False):
        k_scale: Array | float | None
        v_scale: Array | float | None
        k_rope_cache: Array | None
        k_offset: Array | None
        mask: Array | None
        share_prefixes: bool

    class AppendKeywords(TypedDict, Generic[Array], total=False):
        cu_seqlens: Array | None
        k_scale: Array | float | None
        v_scale: Array | float | None
        k_rope_cache: Array | None
        k_offset: Array | None
        slots: Array | None
        rotary_cos: Array | None
        rotary_sin: Array | None
        rotary_interleaved: bool
        rotary_offset: int | None
        positions: Array | None


@overload
def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array | None,
    kv_lens: Array,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[PagedKeywords[Array]],
) -> Array: ...
@overload
def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array | None,
    kv_lens: Array,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[PagedKeywords[Array]],
) -> tuple[Array, Array]: ...
@overload
def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array | None,
    kv_lens: Array,
    *,
    return_lse: bool,
    **keywords: Unpack[PagedKeywords[Array]],
) -> Array | tuple[Array, Array]: ...
def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    cu_seqlens_q: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    indices: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    k_rope_cache: Any = None,
    k_offset: Any = None,
    share_prefixes: bool = False,
    deterministic: bool = False,
    max_multiprocessors: int | None = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """One step of continuous batching: attention of new tokens over cached keys and values. It has no gradients.

    The keywords that are not listed here, and the results, are those of `attention`, but `causal` is the default.

    Args:
        q: [sequences, q_len, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`: each sequence's last tokens.
        k_cache: [pages, page_size, kv_heads, dim], of q's type or float8_e4m3fn. It is read where it lies.
        v_cache: As k_cache, with a dim of its own.
        page_table: [sequences, most pages]: the pages of each sequence, in order. None gives sequence i page i alone.
        kv_lens: [sequences]: the tokens in the cache, including the new ones.
        mask: Bool [sequences, q_len, q_len]: which new tokens each new token sees; older keys stay visible.
        score_mod: As for `attention`, but its row is the token's position in its sequence, cached tokens included.
        mask_mod: Likewise. `causal` applies too, unless it is False.
        k_scale: What the numbers of an FP8 cache are multiplied by; such a cache requires it. Static: a number, or a
            tensor of shape [], [kv_heads] or [sequences, kv_heads]. Dynamic: [pages, page_size, kv_heads], in float32.
            By block: [pages, page_size, kv_heads, blocks], in float32 or float8_e8m0fnu; on a GPU, see docs/mla.md.
        v_scale: The same for v_cache.
        k_rope_cache: As k_cache: the last channels of K, if they are kept apart. On a GPU, of q's type.
        k_offset: [kv_heads, dim], for a cache of 8 bits: a key is what the cache holds plus this.
        share_prefixes: Look for sequences that begin with the same pages, and read those pages once.
        deterministic: Make each sequence's bits independent of the rest of the batch.
    """
    return_lse = flag(return_lse, "return_lse")
    options: PagedOptions = {
        "scale": scale,
        "causal": causal,
        "chunk": chunk,
        "softcap": softcap,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "share_prefixes": share_prefixes,
        "deterministic": deterministic,
        "max_multiprocessors": max_multiprocessors,
    }
    if window is not None:
        options["window_left"], options["window_right"] = window_sides(window)
    qkv = q, k_cache, v_cache
    is_alone = sinks is alibi_slopes is cu_seqlens_q is mask is indices is k_scale is v_scale is k_rope_cache is None
    if is_alone and k_offset is None and out is None and score_mod is None and mask_mod is None:
        out, lse = calls_for(q, "q").plain_paged_attention(qkv, page_table, kv_lens, options, return_lse)
    else:
        inputs = Inputs(*qkv, sinks, alibi_slopes, cu_seqlens_q, None, None, mask, None, indices)
        pages = _pages(page_table, kv_lens, k_scale, v_scale, k_rope_cache, k_offset, options)
        if score_mod is None and mask_mod is None:
            out, lse = calls_for(q, "q").paged_attention(inputs, options, pages, out, return_lse)
        else:
            out, lse = function_calls_for(q).paged_attention(inputs, options, pages, score_mod, mask_mod, out)
    return (out, lse) if return_lse else out


@overload
def append_kv(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    page_table: Array | None = None,
    kv_lens: Array | None = None,
    *,
    q: None = None,
    **keywords: Unpack[AppendKeywords[Array]],
) -> None: ...
@overload
def append_kv(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    page_table: Array | None = None,
    kv_lens: Array | None = None,
    *,
    q: Array,
    **keywords: Unpack[AppendKeywords[Array]],
) -> Array: ...
def append_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any = None,
    kv_lens: Any = None,
    *,
    cu_seqlens: Any = None,
    slots: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    k_rope_cache: Any = None,
    k_offset: Any = None,
    q: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    rotary_interleaved: bool = False,
    rotary_offset: int | None = None,
    positions: Any = None,
) -> Any:
    """Rotates new tokens, quantises them if the cache is FP8, and writes them into their pages, in one pass.

    Args:
        k: [sequences, new tokens, kv_heads, dim], or [tokens, kv_heads, dim] with `cu_seqlens`.
        v: As k, with a dim of its own. It may be None, with v_cache, as for the latent of MLA.
        k_cache: As for `paged_attention`; written in place.
        v_cache: Likewise.
        page_table: Likewise.
        kv_lens: [sequences]: the lengths with the new tokens counted, which become the last of each sequence.
        cu_seqlens: [sequences + 1]; where each sequence's new tokens start, and the last one's end.
        slots: [sequences, new tokens] or [tokens], in place of page_table, kv_lens and cu_seqlens: each token's
            page * page_size + offset, or -1 to skip it.
        k_scale: As for `paged_attention`. Static scales are read, and the others written.
        v_scale: Likewise.
        k_rope_cache: As for `paged_attention`; written in place.
        k_offset: As for `paged_attention`; subtracted from k after the rotary embedding.
        q: The queries of the new tokens, to be rotated as k is.
        rotary_cos: [positions, pairs], of k's type or float32; rotates 2 * pairs channels of k and q.
        rotary_sin: Likewise.
        rotary_interleaved: Pair channel 2i with 2i + 1, rather than i with i + pairs.
        rotary_offset: The first channel that is rotated; 0 by default. On a GPU, a multiple of 8.
        positions: [sequences, new tokens] or [tokens]: rows of the rotary tables; by default, indices in the sequence.

    Returns:
        The rotated q in a new tensor, or None without q.
    """
    options: AppendOptions = {"rotary_interleaved": rotary_interleaved, "rotary_offset": rotary_offset}
    if kv_lens is slots is None:
        raise TypeError("kv_lens and slots are both None; expected one of them, to say where the tokens go")
    tokens = NewTokens(k, v, q, cu_seqlens, positions, rotary_cos, rotary_sin, slots)
    pages = _pages(page_table, kv_lens, k_scale, v_scale, k_rope_cache, k_offset, options)
    return calls_for(k, "k").append_kv(tokens, k_cache, v_cache, pages, options)


def _pages(
    page_table: Any, kv_lens: Any, k_scale: Any, v_scale: Any, k_rope_cache: Any, k_offset: Any, options: CacheOptions
) -> Pages:
    if k_scale is not None or v_scale is not None:
        k_scale, v_scale = checked_scale(k_scale, "k_scale"), checked_scale(v_scale, "v_scale")
        if isinstance(k_scale, float) and isinstance(v_scale, float) and k_scale == 1 and v_scale == 1:
            # The option saves the two kernels that would fill tensors with 1.
            k_scale, v_scale, options["unit_scales"] = None, None, True
    return Pages(page_table, kv_lens, k_scale, v_scale, k_rope_cache, k_offset)
