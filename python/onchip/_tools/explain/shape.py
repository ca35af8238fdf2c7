"""The sizes and options of one attention call."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What an explained call and a benchmark case have in common."""

    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: str = "bfloat16"  # of a Shape, "fp8" means quantised operands
    causal: bool = False
    window: int | None = None  # of a causal call: how many keys before its own a row sees


@dataclass(frozen=True, kw_only=True)
class Shape(Sizes):
    chunk: int | None = None
    backward: bool = False
    page_size: int = 0  # 0: no pages
    fp8_cache: bool = False
    absorbed: bool = False  # MLA: V is the first channels of K
    top_k: int = 0  # the keys that each query lists; 0: all

    @property
    def io_dtype(self) -> str:
        """The type of the tensors before any quantisation."""
        return "bfloat16" if self.dtype == "fp8" else self.dtype

    def __str__(self) -> str:
        dims = self.head_dim if self.v_head_dim == self.head_dim else f"{self.head_dim}/{self.v_head_dim}"
        optional = {
            "absorbed MLA": self.absorbed,
            f"top {self.top_k:,}": self.top_k,
            "causal": self.causal,
            f"window {self.window}": self.window is not None,
            f"chunks of {self.chunk}": self.chunk,
            "backward": self.backward,
            f"pages of {self.page_size}": self.page_size,
            "FP8 cache": self.fp8_cache,
        }
        sizes = f"batch {self.batch:,}, {self.q_len:,} x {self.kv_len:,} tokens, {self.heads}/{self.kv_heads} heads"
        return ", ".join([f"{sizes} of {dims}", self.dtype, *(word for word, applies in optional.items() if applies)])
