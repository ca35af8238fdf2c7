"""Seeded paged caches, with NaN in every slot that no sequence owns, and the check of attention over them."""

import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import onchip
import reference
from checks import HINTS, assert_lse, assert_out
from problems import describe, offsets, randn

E4M3 = torch.float8_e4m3fn
SIGNS = 0x932B7FD45111317452FADD7E81081E6A03250C84283761550B7321F1646CF7EB


def key_rotation(dim: int) -> torch.Tensor:
    """The matrix R of an INT8 cache, as docs/serving.md defines it."""
    width = dim & -dim
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(width)] for i in range(width)]).double()
    signs = torch.tensor([(-1.0) ** (SIGNS >> channel & 1) for channel in range(dim)])
    return torch.block_diag(*[hadamard] * (dim // width)) * signs / width**0.5


class Call(NamedTuple):
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    page_table: torch.Tensor | None
    kv_lens: torch.Tensor
    options: dict[str, Any]

    def run(self, **more):
        return onchip.paged_attention(*self[:5], return_lse=True, **self.options | more)

    def check(self, **more):
        results = self.run(**more)
        self.assert_results(*results, **more)
        return results

    def assert_results(self, out, lse, /, **more):
        """Errors are located as in a packed batch, by the token among those of all sequences."""
        ignored = (*HINTS, "k_scale", "v_scale", "k_offset", "share_prefixes", "out")
        options = {
            name: value for name, value in ({"causal": True} | self.options | more).items() if name not in ignored
        }
        options["cu_seqlens_k"] = offsets(self.kv_lens.tolist(), "cpu")
        q = self.q
        assert out.shape == (*q.shape[:-1], self.v_cache.shape[-1])
        if q.dim() == 4:
            options["cu_seqlens_q"] = offsets([q.shape[1]] * len(q), "cpu")
            q, out, lse = q.flatten(0, 1), out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        k, v = self.contents("k"), self.contents("v")
        exact = reference.attention(q, k, v, **options)
        # A scaled key may be rounded to the type of q, which moves a score by up to that share of itself.
        largest = exact[1].nan_to_num(0, 0, 0).abs().max().item() if lse.numel() else 0
        slack = torch.finfo(q.dtype).eps / 2 * max(largest, 3) if torch.is_tensor(self.options.get("k_scale")) else 0.0
        assert_lse(lse, exact[1], q.dtype, options.get("softcap"), slack=slack)
        assert_out(out, exact[0], reference.attention(q, k, v, precision=q.dtype, **options)[0], q.dtype)

    def slots(self):
        """The sequence, the page and the place in that page of every token, end to end."""
        lengths = self.kv_lens.long()
        sequences = torch.repeat_interleave(lengths)
        tokens = torch.arange(len(sequences), device=lengths.device) - (lengths.cumsum(0) - lengths)[sequences]
        size = self.k_cache.shape[1]
        pages = sequences if self.page_table is None else self.page_table[sequences, tokens // size].long()
        return sequences, pages, tokens % size

    def contents(self, name):
        """The keys or values of all sequences, scaled and end to end. A freed page holds zeros."""
        sequences, pages, places = self.slots()
        cache, scale = getattr(self, f"{name}_cache"), self.options.get(f"{name}_scale")
        values = as_integers(cache)[pages, places].view(cache.dtype).double()
        if isinstance(scale, float):
            values *= scale
        elif scale is not None and scale.dim() == 3:
            values *= scale[pages, places, :, None]
        elif scale is not None:
            values *= scale.expand(len(self.kv_lens), cache.shape[2])[sequences, :, None]
        if name == "k" and cache.dtype == torch.int8:
            values = values @ key_rotation(cache.shape[-1]).to(values.device)
        if name == "k" and "k_offset" in self.options:
            values += self.options["k_offset"]
        return values.masked_fill_(pages[:, None, None] < 0, 0)


@dataclass(frozen=True)
class Paged:
    """A `q_len` that is a tuple makes a packed batch."""

    kv_lens: tuple[int, ...] = (1, 63, 129, 200)
    q_len: int | tuple[int, ...] = 1
    page_size: int | None = 16  # None: no table, and one page for each sequence
    group: int = 4
    kv_heads: int = 2
    dim: int = 128
    v_dim: int | None = None
    absorbed: bool = False  # V is a view of K
    dtype: torch.dtype = torch.bfloat16
    fp8: str | None = None  # scales by "head", "sequence" or "token", or "unscaled"
    int8: bool = False
    k_offset: bool = False
    # For each sequence, None or (an earlier sequence, how many of its first pages this one has too).
    follows: tuple[tuple[int, int] | None, ...] | None = field(default=None, repr=False)

    causal: bool = True
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False

    small: bool = field(default=False, repr=False)

    def __str__(self):
        return describe(self)

    def make(self, device):
        seed = zlib.crc32(str(self).encode()) // 2
        heads, sequences = self.group * self.kv_heads, len(self.kv_lens)
        options = {name: getattr(self, name) for name in ("causal", "window", "chunk", "softcap")}
        if isinstance(self.q_len, tuple):
            options["cu_seqlens_q"] = offsets(self.q_len, device)
        if self.alibi:
            options["alibi_slopes"] = 0.02 * _float32(sequences, heads, seed=seed + 1, device=device).abs()
        if self.sinks:
            options["sinks"] = 2 + 2 * _float32(heads, seed=seed + 2, device=device)
        if self.k_offset:
            options["k_offset"] = 0.5 * _float32(self.kv_heads, self.dim, seed=seed + 7, device=device)
        rows = (sum(self.q_len),) if isinstance(self.q_len, tuple) else (sequences, self.q_len)
        # Sharp scores, so that a fault in a few keys shows among many.
        q = 2 * randn(*rows, heads, self.dim, seed=seed, device=device, dtype=self.dtype)

        table, slots = self._table(seed)
        lengths = torch.tensor(self.kv_lens, dtype=torch.int32)
        unused = torch.ones(slots, dtype=torch.bool)
        unused[Call(q, unused, unused, table, lengths, {}).slots()[1:]] = False
        caches = []
        for index, (name, dim) in enumerate([("k", self.dim), ("v", self.v_dim or self.dim)]):
            cache, scale = self._cache(unused.to(device), dim, seed + 3 + 2 * index)
            caches.append(cache)
            if scale is not None:
                options[f"{name}_scale"] = scale
        if self.absorbed:
            caches[1] = caches[0][..., : self.v_dim]
        return Call(q, *caches, None if table is None else table.to(device), lengths.to(device), options)

    def _table(self, seed):
        """Pages are shuffled; the first and the last belong to nobody, and spare entries are -1."""
        if self.page_size is None:
            return None, (len(self.kv_lens), max(self.kv_lens) + 56)
        counts = [-(-length // self.page_size) for length in self.kv_lens]
        table = torch.full((len(counts), max(counts) + 2), -1, dtype=torch.int32)
        taken = 0
        for sequence, count in enumerate(counts):
            leader, shared = (self.follows and self.follows[sequence]) or (0, 0)
            table[sequence, :shared] = table[leader, :shared]
            table[sequence, shared:count] = torch.arange(taken, taken + count - shared)
            taken += count - shared
        shuffled = 1 + torch.randperm(taken, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)
        table[table >= 0] = shuffled[table[table >= 0]]
        return table, (taken + 2, self.page_size)

    def _cache(self, unused, dim, seed):
        slots, device = (*unused.shape, self.kv_heads), unused.device
        generator = torch.Generator(device).manual_seed(seed)
        values = torch.randn(*slots, dim, generator=generator, device=device)
        if self.int8:
            scale = (0.5 + torch.rand(slots, generator=generator, device=device)) / 50
            scale[unused] = torch.nan
            return (50 * values).clamp(-128, 127).to(torch.int8), scale
        values[unused] = torch.nan
        if self.fp8 in (None, "unscaled"):
            return values.to(E4M3 if self.fp8 else self.dtype), 1.0 if self.fp8 else None
        shape = {"head": slots[2:], "sequence": (len(self.kv_lens), self.kv_heads), "token": slots}[self.fp8]
        scale = (0.5 + torch.rand(shape, generator=generator, device=device)) / 50
        if self.fp8 == "token":
            scale[unused] = torch.nan
        return (50 * values).to(E4M3), scale


# What to spoil in the second sequence, and the words of the error.
BAD_CONTENTS = {
    "page past the end": (lambda call: call.page_table[1, 2].fill_(len(call.k_cache)), r"page_table\[1, 2\]"),
    "huge page": (lambda call: call.page_table[1, 0].fill_(2**31 - 1), r"page_table\[1, 0\]"),
    "negative page": (lambda call: call.page_table[1, 3].fill_(-(2**31)), r"page_table\[1, 3\]"),
    "length past the table": (lambda call: call.kv_lens[1].fill_(2**31 - 1), r"kv_lens\[1\]"),
    "negative length": (lambda call: call.kv_lens[1].fill_(-5), r"kv_lens\[1\]"),
}


def as_integers(tensor):
    """PyTorch cannot index or compare E4M3 on every device."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def _float32(*shape, seed, device):
    return randn(*shape, seed=seed, device=device, dtype=torch.float32)


def check_graph_replays(call, packed):
    """Captures at length 1 and replays at others. The call has 5 sequences of 8,000 keys, and if packed 100 queries."""
    call.kv_lens.fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    steps = [((8_000, 0, 1, 4_097, 0), (1, 0, 1, 90, 1)), ((0,) * 5, (1,) * 5), ((8_000,) * 5, (50, 1, 8, 9, 32))]
    for kv_lens, q_lens in steps:
        call.kv_lens.copy_(torch.tensor(kv_lens))
        if packed:
            call.options["cu_seqlens_q"].copy_(offsets(q_lens, "cuda"))
        graph.replay()
        call.assert_results(*results)
