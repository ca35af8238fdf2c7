"""Seeded inputs, the same on every device, with NaN wherever the library has no business reading."""

import itertools
import zlib
from dataclasses import dataclass, field, fields

import torch


def randn(*shape, seed, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(device)


def random_parts(count, device, shape=(2, 37, 3, 72), dtype=torch.bfloat16):
    outs = randn(count, *shape, seed=0, device=device, dtype=dtype)
    return outs, 3 * randn(count, *shape[:-1], seed=1, device=device, dtype=torch.float32).mT


def offsets(lengths, device, first=0):
    return torch.tensor(list(itertools.accumulate(lengths, initial=first)), dtype=torch.int32, device=device)


def amid_nan(tensor, tokens=2, heads=0, channels=0):
    """A copy that is a view into a NaN-filled buffer, with these margins on both ends of the last three sides."""
    *batch, length, head_count, dim = tensor.shape
    buffer = tensor.new_full((*batch, length + 2 * tokens, head_count + 2 * heads, dim + 2 * channels), torch.nan)
    return buffer[..., tokens : tokens + length, heads : heads + head_count, channels : channels + dim].copy_(tensor)


@dataclass(frozen=True)
class Problem:
    """Lengths that are tuples make a packed batch, with `margins` unused tokens before and after its sequences."""

    q_len: int | tuple[int, ...] = 200
    kv_len: int | tuple[int, ...] | None = None
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    dim: int = 128
    v_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    margins: tuple[int, int] = (0, 0)
    peak: float = 1.0  # the standard deviation of the scores

    scale: float | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi: str | None = None  # slopes by "head" or by "sequence"
    sinks: bool = False
    dropout: float = 0.0

    small: bool = field(default=False, repr=False)

    def __str__(self):
        return describe(self)

    def make(self, device):
        """Gives q, k, v and the keyword arguments of onchip.attention."""
        seed = zlib.crc32(str(self).encode()) // 2
        kv_len = self.q_len if self.kv_len is None else self.kv_len
        q = self._tokens(self.q_len, self.heads, self.dim, seed, device, self.peak)
        k = self._tokens(kv_len, self.kv_heads, self.dim, seed + 1, device)
        v = self._tokens(kv_len, self.kv_heads, self.v_dim or self.dim, seed + 2, device)

        options = {"causal": self.causal}
        options |= {name: getattr(self, name) for name in ("scale", "window", "chunk", "softcap")}
        sequences = self.batch
        if isinstance(self.q_len, tuple):
            sequences = len(self.q_len)
            options["cu_seqlens_q"] = offsets(self.q_len, device, self.margins[0])
            options["cu_seqlens_k"] = offsets(kv_len, device, self.margins[0])
        if self.alibi:
            shape = (self.heads,) if self.alibi == "head" else (sequences, self.heads)
            options["alibi_slopes"] = 0.05 * randn(*shape, seed=seed + 3, device=device, dtype=torch.float32).abs()
        if self.sinks:
            options["sinks"] = 2 + 2 * randn(self.heads, seed=seed + 4, device=device, dtype=torch.float32)
        if self.dropout:
            options |= {"dropout": self.dropout, "dropout_seed": seed * 0x1_0000_0001}
        return q, k, v, options

    def _tokens(self, length, heads, dim, seed, device, deviation=1.0):
        packed = isinstance(length, tuple)
        sides = (sum(length) + sum(self.margins),) if packed else (self.batch, length)
        tensor = deviation * randn(*sides, heads, dim, seed=seed, dtype=torch.float32)
        if packed:
            tensor[: self.margins[0]] = torch.nan
            tensor[self.margins[0] + sum(length) :] = torch.nan
        return amid_nan(tensor.to(self.dtype).to(device))


def describe(case):
    """Names a dataclass by the fields that differ from their defaults."""
    values = ((entry, getattr(case, entry.name)) for entry in fields(case) if entry.repr)
    changed = (f"{entry.name}={_brief(value)}" for entry, value in values if value != entry.default)
    return "-".join(changed) or "default"


def _brief(value):
    if isinstance(value, tuple):
        return f"{len(value)}x..{max(value)}" if len(value) > 5 else ",".join(map(str, value))
    return str(value).removeprefix("torch.")
