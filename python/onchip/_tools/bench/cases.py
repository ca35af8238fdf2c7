"""One attention problem to time, with its FLOPs and bytes."""

from dataclasses import dataclass
from itertools import cycle
from math import prod
from typing import Literal

from onchip._layout import SCALED_CHANNELS
from onchip._scalars import Precision
from onchip._tools.explain.call import Sizes
from onchip._tools.text import DTYPE_NAMES, head_dims_label

Measure = Literal["forward", "backward", "host", "append"]
Pattern = Literal["prepared mask", "dense mask", "bias", "learned bias"]
Mask = Literal["documents", "prefix LM", "neighbourhood"]
Variant = Literal[
    "causal", "documents", "prefix LM", "sliding window", "neighbourhood", "ALiBi", "softcap", "relative table"
]
Scales = Literal["static", "dynamic", "latent"]

# "documents" lets a row see the keys of its own document, and the first keys of the sequence.
DOCUMENT_TOKENS, GLOBAL_KEYS = 1000, 500
# "prefix LM" is causal, but every row sees the whole prefix.
PREFIX_KEYS = 2000
# "neighbourhood" takes the tokens as the pixels of an image. Each sees those within this reach along both axes.
IMAGE_WIDTH, PIXEL_REACH = 64, 8
# As a function, "documents" has these lengths, and no keys that every row sees.
UNEVEN_DOCUMENTS = (700, 2300, 310, 1450, 520, 1900, 1012)
# "sliding window" is causal, and a row sees this many keys before its own.
WINDOW_KEYS = 1024
SOFTCAP = 50.0
# Up to this many queries a sequence, reading the KV cache takes longer than the matrix products.
DECODE_QUERIES = 16
# In absorbed MLA the same holds up to this many rows (queries times heads).
LATENT_DECODE_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class Case(Sizes):
    packed: tuple[int, ...] = ()  # sequence lengths; batch is then their count, and q_len and kv_len the longest
    measure: Measure = "forward"
    fp8: bool = False  # whether Q, K and V are quantised first; the other 8-bit modes then race too
    int8: bool = False  # likewise, but to INT8 alone, which every GPU has
    softcap: float | None = None
    pattern: Pattern | None = None
    mask: Mask = "documents"  # if the pattern is a mask
    function: Variant | None = None  # what is given as a score or mask function
    ranks: int = 0  # of ring attention; all of them run on one device
    page_size: int = 0  # of a paged cache, which the remaining fields describe
    mix: tuple[tuple[int, int, int], ...] = ()  # (sequences, queries, keys) of each part of an uneven batch
    cache_scales: Scales | None = None  # of an 8-bit cache
    int8_cache: bool = False  # in place of FP8
    k_offset: bool = False
    shared_keys: int = 0  # the length of a prefix that all sequences share
    tree: bool = False  # the queries are a binary tree of drafts
    deterministic: bool = False
    absorbed: bool = False  # MLA: V is the first channels of K
    top_k: int = 0  # the keys that each query of absorbed MLA lists
    model: str = ""  # that has such a layer

    @property
    def precision(self) -> Precision | None:
        return "fp8" if self.fp8 else "int8" if self.int8 else None

    @property
    def is_sparse(self) -> bool:
        return bool(self.packed) or self.window is not None

    @property
    def is_masked(self) -> bool:
        return self.pattern in ("prepared mask", "dense mask")

    @property
    def is_bound_by_memory(self) -> bool:
        if self.absorbed:
            return not self.top_k and self.q_len * self.heads <= LATENT_DECODE_ROWS
        return bool(self.page_size) and (self.measure == "append" or self.q_len <= DECODE_QUERIES)

    @property
    def is_shown_as_time(self) -> bool:
        """Whether to report each entrant's time rather than its FLOP/s."""
        is_special = self.page_size or self.pattern or self.function or self.ranks or self.absorbed
        return self.measure == "host" or bool(is_special)

    @property
    def parts(self) -> tuple[tuple[int, int, int], ...]:
        """(sequences, queries, keys) of each part of the batch, whether it is even, packed or mixed."""
        return self.mix or tuple((1, n, n) for n in self.packed) or ((self.batch, self.q_len, self.kv_len),)

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Queries and keys of each sequence."""
        return [(queries, keys) for count, queries, keys in self.parts for _ in range(count)]

    @property
    def flops(self) -> float:
        if self.measure == "append":
            return 0
        scores = sum(count * self._scores(queries, keys) for count, queries, keys in self.parts)
        # Forward are Q K^T and P V. Backward are Q K^T again, dQ and dK, and then dP and dV.
        qk_products, v_products = (3, 2) if self.measure == "backward" else (1, 1)
        return 2 * scores * self.heads * (qk_products * self.head_dim + v_products * self.v_head_dim)

    @property
    def bytes_moved(self) -> int:
        """The least HBM traffic: each input and result once. For paged attention, only the KV cache counts."""
        q_tokens, kv_tokens = map(sum, zip(*self.lengths, strict=True))
        if self.measure == "append":
            return q_tokens * ((self.heads + self.kv_heads) * self._row_bytes + self.cached_token_bytes)
        if self.top_k:
            return min(self.cache_bytes, q_tokens * self.top_k * self.cached_token_bytes)
        if self.page_size:
            return self.cache_bytes
        rows = q_tokens * self.heads + kv_tokens * self.kv_heads
        return rows * self._row_bytes * (2 if self.measure == "backward" else 1)

    @property
    def cache_bytes(self) -> int:
        """The keys, values and dynamic scales in use. A shared prefix counts once."""
        return (self.shared_keys + sum(keys - self.shared_keys for _, keys in self.lengths)) * self.cached_token_bytes

    @property
    def kind(self) -> str:
        """The label without the batch size and lengths."""
        mask = f"window {self.window}" if self.window is not None else "causal" if self.causal else "full"
        optional = {
            DTYPE_NAMES[self.dtype]: self.dtype != "bfloat16",
            f"h{self.heads}/{self.kv_heads}": self.kv_heads != self.heads or self.page_size,
            self.mask: self.mask != "documents",
            self.pattern or mask: not (self.page_size or self.function),
            f"{self.function} function": self.function,
            "softcap": self.softcap,
            f"page{self.page_size}": self.page_size,
            f"{'int8' if self.int8_cache else 'fp8'} {self.cache_scales}": self.cache_scales,
            "k_offset": self.k_offset,
            f"top {self.top_k}": self.top_k,
            f"shared {self.shared_keys}": self.shared_keys,
            "tree": self.tree,
            "det.": self.deterministic,
            f"{self.ranks} ranks": self.ranks,
            self.measure: (self.is_shown_as_time or self.model) and self.measure in ("backward", "append"),
        }
        words = [word for word, applies in optional.items() if applies]
        return " ".join([head_dims_label(self.head_dim, self.v_head_dim), *words])

    @property
    def size(self) -> str:
        """Batch x tokens, or batch x queries:keys."""
        if self.packed:
            shortest = f"{min(self.packed)}.." if min(self.packed) != self.q_len else ""
            return f"packed {self.batch}x{shortest}{self.q_len}"
        return "+".join(f"{count}x{rows}" + (f":{keys}" if keys != rows else "") for count, rows, keys in self.parts)

    @property
    def label(self) -> str:
        return (f"{self.model}: " if self.model else "") + f"{self.kind} {self.size}"

    @property
    def _row_bytes(self) -> int:
        """The size of a key and its value, which is also that of a query and its output."""
        return (self.head_dim + self.v_head_dim) * (4 if self.dtype == "float32" else 2)

    @property
    def cached_token_bytes(self) -> int:
        if self.absorbed:
            saved = self.v_head_dim - 4 * self.v_head_dim // SCALED_CHANNELS if self.cache_scales else 0
            return 2 * self.head_dim - saved
        if self.cache_scales is None:
            return self.kv_heads * self._row_bytes
        return self.kv_heads * (self.head_dim + self.v_head_dim + (2 * 4 if self.cache_scales == "dynamic" else 0))

    def _scores(self, queries: int, keys: int) -> float:
        if self.top_k:
            return queries * self.top_k
        if self.is_masked:
            return _kept_scores(self.mask, keys)
        if self.function:
            return _kept_by_function(self.function, keys)
        if not self.causal:
            return queries * keys
        if queries == keys and not self.is_sparse:
            return queries * keys / 2  # as published figures count it
        reach = keys if self.window is None else self.window + 1
        return sum(min(position + 1, reach) for position in range(max(keys - queries, 0), keys))


def _kept_scores(mask: Mask, tokens: int) -> int:
    if mask == "prefix LM":
        return sum(max(row + 1, min(PREFIX_KEYS, tokens)) for row in range(tokens))
    if mask == "neighbourhood":
        shifts = range(-PIXEL_REACH, PIXEL_REACH + 1)
        return prod(sum(max(side - abs(shift), 0) for shift in shifts) for side in (IMAGE_WIDTH, tokens // IMAGE_WIDTH))
    documents = [min(DOCUMENT_TOKENS, tokens - start) for start in range(0, tokens, DOCUMENT_TOKENS)]
    return sum(length**2 for length in documents) + sum(documents[1:]) * GLOBAL_KEYS


def _kept_by_function(variant: Variant, tokens: int) -> int:
    match variant:
        case "prefix LM" | "neighbourhood":
            return _kept_scores(variant, tokens)
        case "documents":
            return sum(length**2 for length in uneven_documents(tokens))
        case "causal" | "sliding window":
            reach = tokens if variant == "causal" else WINDOW_KEYS + 1
            return sum(min(row + 1, reach) for row in range(tokens))
    return tokens**2


def uneven_documents(tokens: int) -> tuple[int, ...]:
    """Lengths that sum to `tokens`."""
    lengths: list[int] = []
    pattern = cycle(UNEVEN_DOCUMENTS)
    while left := tokens - sum(lengths):
        lengths.append(min(next(pattern), left))
    return tuple(lengths)


def dense(batch: int, length: int, heads: int, head_dim: int, *, causal: bool, kv_heads: int | None = None) -> Case:
    """Self-attention over sequences of one length."""
    return Case(
        batch=batch,
        q_len=length,
        kv_len=length,
        heads=heads,
        kv_heads=kv_heads or heads,
        head_dim=head_dim,
        v_head_dim=head_dim,
        causal=causal,
    )
