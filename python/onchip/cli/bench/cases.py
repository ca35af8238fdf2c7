"""One attention problem to time, and the work it holds."""

from dataclasses import dataclass
from typing import Literal

from onchip.cli.arguments import DTYPE_NAMES, head_dims_label

Measure = Literal["forward", "backward", "host"]

# The backward pass has five matrix products to the forward's two.
BACKWARD_FLOPS = 2.5


@dataclass(frozen=True, kw_only=True)
class Case:
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: str = "bfloat16"
    causal: bool = False
    window: int | None = None  # of a causal case: how many keys before its own a row sees
    packed: tuple[int, ...] = ()  # sequence lengths; batch is then their count, and q_len and kv_len the longest
    measure: Measure = "forward"

    @property
    def is_sparse(self) -> bool:
        return bool(self.packed) or self.window is not None

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Queries and keys of each sequence."""
        return [(length, length) for length in self.packed] or [(self.q_len, self.kv_len)] * self.batch

    @property
    def flops(self) -> float:
        scores = sum(self._scores(queries, keys) for queries, keys in self.lengths)
        forward = 2 * scores * self.heads * (self.head_dim + self.v_head_dim)
        return forward * (BACKWARD_FLOPS if self.measure == "backward" else 1)

    @property
    def bytes_moved(self) -> int:
        """The least traffic: Q, K, V and the output once each, and in the backward pass their gradients too."""
        rows = sum(queries * self.heads + keys * self.kv_heads for queries, keys in self.lengths)
        element_bytes = 4 if self.dtype == "float32" else 2
        return rows * (self.head_dim + self.v_head_dim) * element_bytes * (2 if self.measure == "backward" else 1)

    @property
    def kind(self) -> str:
        """Names everything but the lengths."""
        words = [head_dims_label(self.head_dim, self.v_head_dim)]
        if self.dtype != "bfloat16":
            words.append(DTYPE_NAMES[self.dtype])
        if self.kv_heads != self.heads:
            words.append(f"h{self.heads}/{self.kv_heads}")
        words.append(f"window {self.window}" if self.window is not None else "causal" if self.causal else "full")
        return " ".join(words)

    @property
    def size(self) -> str:
        """Batch x tokens, or batch x queries:keys."""
        if self.packed:
            shortest = f"{min(self.packed)}.." if min(self.packed) != self.q_len else ""
            return f"packed {self.batch}x{shortest}{self.q_len}"
        return f"{self.batch}x{self.q_len}" + (f":{self.kv_len}" if self.kv_len != self.q_len else "")

    @property
    def label(self) -> str:
        return f"{self.kind} {self.size}"

    def _scores(self, queries: int, keys: int) -> float:
        if not self.causal:
            return queries * keys
        if queries == keys and not self.is_sparse:
            return queries * keys / 2  # as published figures count it
        reach = keys if self.window is None else self.window + 1
        return sum(min(position + 1, reach) for position in range(max(keys - queries, 0), keys))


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
