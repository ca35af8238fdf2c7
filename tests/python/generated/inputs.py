"""The tensors of a case, made on the device without waiting for it. Sequences are padded until they are handed over."""

import functools
import itertools
import math
import random

import torch

import layouts
import masks
from problems import randn

HAZARDS = ("peaked", "q_mean", "k_mean", "v_mean", "d_out_mean", "sink_key", "rising", "wild_channels", "wild_values")
PATTERNS = ("nothing", "scattered", "blocks", "documents", "left_padding", "right_padding", "sparse")
_POOL = 4_194_319  # a prime, so that no two rows of a longer tensor are equal


@functools.cache
def _pool(device):
    return randn(_POOL, seed=0, device=device, dtype=torch.float32).repeat(2)


class Source:
    """Random numbers for one purpose, so that a change to one field of a case leaves its other tensors alone."""

    def __init__(self, case, purpose, device):
        self.rng, self.device = random.Random(f"{case.seed} {purpose}"), device

    def normal(self, *shape):
        count, first = math.prod(shape), self.rng.randrange(_POOL)
        pool = _pool(self.device)
        return (pool if count <= _POOL else pool.repeat(count // len(pool) + 2))[first : first + count].view(shape)


def upload(values, device, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def storage(tensor):
    """All the memory that a view lies in."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def power_of_two_below(values):
    return (values.float().view(torch.int32) & 0x7F80_0000).view(torch.float32)


def index_dtype(case):
    return torch.int64 if case.int64 else torch.int32


class Tokens:
    """The queries or the keys of a batch: turns [sequences, longest, ...] into what a call takes and gives."""

    def __init__(self, case, lengths, device):
        self.case, self.device, self.lengths, self.longest = case, device, lengths, max(lengths)
        self.counts = upload(lengths, device)
        self.exist = torch.arange(self.longest, device=device) < self.counts[:, None]
        if case.packed:
            owned = torch.arange(self.longest) < torch.tensor(lengths)[:, None]
            self._owned = upload(owned.flatten().nonzero().flatten(), device)

    def offsets(self):
        starts = list(itertools.accumulate(self.lengths, initial=self.case.margins[0]))
        return upload(starts, self.device, index_dtype(self.case))

    def gathered(self, padded, stray):
        """Tokens outside every sequence hold `stray`."""
        if not self.case.packed:
            return padded
        tokens = padded.flatten(0, 1)[self._owned]
        before, after = (tokens.new_zeros(count, *tokens.shape[1:]) + stray for count in self.case.margins)
        return torch.cat([before, tokens, after])

    def padded(self, gathered):
        if not self.case.packed:
            return gathered
        padded = gathered.new_zeros(len(self.lengths) * self.longest, *gathered.shape[1:])
        padded.index_copy_(0, self._owned, gathered.narrow(0, self.case.margins[0], len(self._owned)))
        return padded.unflatten(0, (len(self.lengths), self.longest))

    def given(self, padded, layout):
        """Amid NaN, wherever the layout leaves room for that."""
        return laid_out(self.gathered(padded, torch.nan), layout)


def laid_out(tensor, layout):
    lay = layouts.LAYOUTS[layout]
    return lay(tensor) if tensor.dim() == 4 else lay(tensor[None])[0]


def qkv(case, device):
    """In float32."""
    count, kind, hazards = len(case.q_lens), case.kind, case.hazards
    source, keys = Source(case, "qkv", device), max(case.kv_lens)
    q = source.normal(count, max(case.q_lens), case.heads, kind.dim)
    k, v = (source.normal(count, keys, case.kv_heads, dim) for dim in (kind.dim, kind.v_dim))
    q_mean, k_mean, direction = source.normal(3, kind.dim)
    if "peaked" in hazards:
        q = 4 * q
    if "q_mean" in hazards:
        q = q + 2 * q_mean
    if "k_mean" in hazards:
        k = k + 8 * k_mean
    if "v_mean" in hazards:
        v = v + 30 * source.normal(case.kv_heads, kind.v_dim)
    if "sink_key" in hazards or "rising" in hazards:
        # All queries lean one way, and a key that leans the same way gains about `lift` in every score.
        place = torch.arange(keys, device=device)
        lift = 12.0 * (place == source.rng.choice([0, 0, keys // 2, keys - 1])) * ("sink_key" in hazards)
        lift = lift + 30.0 * place / max(keys, 1) * ("rising" in hazards)
        q = q + 4 * kind.dim**-0.5 * direction.sign()
        k = k + lift[:, None, None] / 4 * direction.sign()
    if "wild_channels" in hazards:
        q, k = (tensor * (1 + 9 * (source.normal(kind.dim) > 2)) for tensor in (q, k))
    if "wild_values" in hazards:
        v = v + 60 * v.roll(1, 1).sign() * (source.normal(count, keys, case.kv_heads, 1) > 2.5)
    return q, k, k[..., : kind.v_dim] if "v_in_k" in kind else v


def score_options(case, device):
    """The keywords that describe scores, but for a mask and a bias."""
    source = Source(case, "scores", device)
    options = {name: getattr(case, name) for name in ("scale", "causal", "window", "chunk", "softcap")}
    if case.alibi:
        slopes = 0.05 * source.normal(len(case.q_lens), case.heads).abs()
        options["alibi_slopes"] = slopes[0] if case.alibi == "head" else slopes
    if case.sinks:
        options["sinks"] = 2 + 3 * source.normal(case.heads)
    return options


def running_options(case):
    """The keywords that may change speed alone."""
    options = {"deterministic": case.deterministic, "max_multiprocessors": case.max_multiprocessors}
    if case.hint:
        options["max_seqlen_q"] = max(max(case.q_lens) * case.hint // 100, 1)
        options["max_seqlen_k"] = max(max(case.kv_lens) * case.hint // 100, 1)
    return options


def new_out(case, queries):
    shape = (len(case.q_lens), queries.longest, case.heads, case.kind.v_dim)
    dtype = torch.float32 if case.float32_out else case.kind.dtype
    return queries.given(torch.full(shape, torch.nan, dtype=dtype, device=queries.device), case.out)


def mask(case, device):
    return _in_layout(_kept(case, case.mask, Source(case, "mask", device)), case.mask)


def indices(case, queries, keys):
    """Lists in any order, with -1 anywhere in them, and the mask that says the same."""
    source = Source(case, "indices", queries.device)
    heads = source.rng.choice([case.kv_heads, 1])
    shuffled = source.normal(len(case.q_lens), queries.longest, heads, keys.longest + case.top_k // 4 + 1).argsort()
    chosen = shuffled[..., : case.top_k]
    mask = torch.zeros_like(shuffled, dtype=torch.bool).scatter_(-1, chosen, True)[..., : keys.longest]
    listed = chosen.where(chosen < keys.counts.view(-1, 1, 1, 1), -1).to(index_dtype(case))
    return queries.gathered(listed, 7_000_000), mask.transpose(1, 2).repeat_interleave(case.heads // heads, 1)


def tree(case, queries, keys):
    """A mask over the new tokens, in which each sees itself, and the mask over all keys that says the same."""
    new, device = queries.longest, queries.device
    given = Source(case, "tree", device).normal(len(case.q_lens), new, new) > 0
    given |= torch.eye(new, dtype=torch.bool, device=device)
    column = torch.arange(keys.longest, device=device) - (keys.counts - queries.counts)[:, None, None]
    among_new = given.gather(-1, column.clamp(0, max(new - 1, 0)).expand(-1, new, -1))
    return given, (among_new | (column < 0))[:, None]


def bias(case, device):
    source = Source(case, "bias", device)
    dtype = torch.float32 if "float32_bias" in case.kind else case.kind.dtype
    kept = _kept(case, case.bias, source)
    hidden = torch.finfo(dtype).min if case.bias.lowest else -torch.inf
    return _in_layout(source.normal(*kept.shape).to(dtype).masked_fill(~kept, hidden), case.bias)


def _in_layout(tensor, pattern):
    return masks.LAYOUTS[pattern.layout](tensor) if pattern.layout else tensor


def _kept(case, pattern, source):
    whole = (len(case.q_lens), case.heads, case.q_lens[0], case.kv_lens[0])
    shape = [length if side in pattern.sides else 1 for side, length in zip("bhqk", whole, strict=True)]
    batch, heads, rows, keys = shape
    row, key = torch.arange(rows, device=source.device)[:, None], torch.arange(keys, device=source.device)
    noise, side = source.normal(*shape), source.rng.choice([32, 100, 128, 157, 256])
    match pattern.shape:
        case "nothing":
            kept = noise < torch.inf
        case "scattered":
            kept = noise > -0.4
        case "sparse":
            kept = noise > 2.5
        case "blocks":  # empty, partial or full
            squares = source.normal(batch, heads, rows // side + 1, keys // side + 1)[:, :, row // side, key // side]
            kept = (squares > 0.4) | ((squares > -0.4) & (noise > 0))
        case "documents":
            kept = (row + keys - rows) // side == key // side
        case "left_padding" | "right_padding":
            padding = keys * source.normal(batch, 1, 1, 1).abs() / 2.5
            kept = (key if pattern.shape == "left_padding" else keys - 1 - key) >= padding
    return kept.expand(shape).contiguous()


def dropout_keeps(seed, shape, share, device):
    """As kernels/common/dropout.h defines it, for [sequences, heads, rows, keys]."""

    def scrambled(bits):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits %= 2**64
            bits = (bits ^ bits >> shift) * factor
        return bits % 2**64 ^ bits % 2**64 >> 31

    sequences, heads, rows, keys = shape
    base, word = scrambled(seed + 0x9E3779B97F4A7C15), 2**32 - 1
    head_keys = [scrambled(base + (sequence << 32 | head)) for sequence in range(sequences) for head in range(heads)]
    high, low = upload([divmod(key, 2**32) for key in head_keys], device).T.reshape(2, sequences, heads, 1, 1)
    bits = (torch.arange(rows, device=device)[:, None] * 0x9E3779B1 + low) & word
    bits = (bits ^ bits >> 16) * 0x7FEB352D & word
    start = (bits ^ bits >> 15 ^ high) * 0x846CA68B & word
    flips = ((start ^ start >> 16) * 0xC2B2AE35 + low) & word
    bits = (torch.arange(keys, device=device) * 0x9E3779B1 + start) & word
    return (bits ^ bits >> 16 ^ flips) * 0x85EBCA6B & word >= int(torch.tensor(share).item() * 2**32)
