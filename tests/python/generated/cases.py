"""What a drawn call is. A case prints as the Python that makes it, and gives the same inputs on every device."""

from dataclasses import dataclass, fields

import torch

from paged import E4M3


def _short(value):
    repeats = isinstance(value, tuple) and len(value) > 2 and len(set(value)) == 1
    return f"{value[:1]!r} * {len(value)}" if repeats else repr(value)


class _Brief:
    def __repr__(self):
        values = ((entry, getattr(self, entry.name)) for entry in fields(self))
        changed = (f"{entry.name}={_short(value)}" for entry, value in values if value != entry.default)
        return f"{type(self).__name__}({', '.join(changed)})"


@dataclass(frozen=True, repr=False)
class Kind(_Brief):
    """What GPU kernels are specialised on. The cases of one kind share their kernels."""

    call: str  # attention, fp8, int8, paged, append or merge
    dim: int
    v_dim: int
    options: tuple[str, ...] = ()

    def __contains__(self, option):
        return option in self.options

    @property
    def name(self):
        return "-".join([self.call, f"d{self.dim}v{self.v_dim}", *self.options])

    @property
    def dtype(self):
        return torch.float16 if "float16" in self else torch.float32 if "float32" in self else torch.bfloat16

    @property
    def precision(self):
        return self.call if self.call in ("fp8", "int8") else None

    @property
    def cache_dtype(self):
        return torch.int8 if "int8_cache" in self else E4M3 if self.has_scaled_cache else self.dtype

    @property
    def has_scaled_cache(self):
        return "static_fp8" in self or self.has_token_scales

    @property
    def has_token_scales(self):
        return "dynamic_fp8" in self or "int8_cache" in self


@dataclass(frozen=True, repr=False)
class Pattern(_Brief):
    """The pairs of a row and a key that a mask or a bias hides, and how that tensor lies in memory."""

    shape: str = "nothing"
    sides: str = "bhqk"  # those that are not broadcast
    layout: str | None = None
    prepared: bool = False  # a mask
    lowest: bool = False  # a bias hides with finfo.min, not -inf


@dataclass(frozen=True, repr=False)
class Cache(_Brief):
    page_size: int | None = 16
    layout: str = "contiguous"
    scales: str = "head"  # static ones: "one", "head" or "sequence"
    exact_scales: bool = False  # powers of two, so that widening to 16 bits rounds nothing
    shared_tokens: int = 0  # how long a prefix sequences may have in common
    share_prefixes: bool = False


@dataclass(frozen=True, repr=False)
class Rotary(_Brief):
    pairs: int = 1
    interleaved: bool = False
    float32: bool = False
    positions: bool = False


@dataclass(frozen=True, repr=False)
class Case(_Brief):
    """A call ignores the fields that it has no use for. In a merge, `kv_lens` has an entry for each part."""

    kind: Kind
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    margins: tuple[int, int] | None = None  # of a packed batch: the tokens before and after its sequences
    kv_heads: int = 1
    group: int = 1
    seed: int = 0
    hazards: tuple[str, ...] = ()
    poison: str | None = None  # NaN at the keys that "bounds", "mask" or "all" hide from every row
    layouts: tuple[str, ...] = ("contiguous",) * 4  # of q, k, v and d_out
    out: str | None = None  # the layout of out=, which rules out gradients
    float32_out: bool = False
    int64: bool = False

    scale: float | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi: str | None = None  # slopes by "head" or by "sequence"
    sinks: bool = False
    dropout: float = 0.0
    mask: Pattern | None = None
    bias: Pattern | None = None
    top_k: int | None = None  # of indices
    hint: int | None = None  # max_seqlen_q and max_seqlen_k, as a percentage of the truth
    deterministic: bool = False
    max_multiprocessors: int | None = None

    wanted: tuple[str, ...] = ("q", "k", "v", "sinks", "bias")
    d_lse: bool = False
    loss_scale: int = 0  # its logarithm to base 2
    two_steps: bool = False  # 8 bits through onchip.quantize
    cache: Cache | None = None
    rotary: Rotary | None = None

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def packed(self):
        return self.margins is not None


def parse(text):
    """The case that prints as `text`."""
    return eval(text, {known.__name__: known for known in (Kind, Pattern, Cache, Rotary, Case)})
