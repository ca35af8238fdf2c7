"""The entrants of a case with a paged cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any, cast

import torch
from torch import Tensor

import onchip
from onchip._tools.bench import flash_attention
from onchip._tools.bench.cases import Case
from onchip._tools.bench.entrants import Call, Forward, Inputs, Lineup, offsets, ours, sdpa
from onchip._tools.bench.results import APART, CHAIN, CONTIGUOUS, OURS, PLAIN_PAGES, UNQUANTIZED, UNSHARED

# A small KV cache would stay in L2, so calls cycle through copies that total ten times an H100's L2.
ROTATED_BYTES, MOST_COPIES = 512 << 20, 32
LARGEST_E4M3 = 448
PLAIN_PAGE_SIZE = 16


@dataclass(frozen=True)
class Step:
    """The tensors of one call, by the names that `paged_attention` and `append_kv` give them."""

    q: Tensor  # [tokens, heads, dim]
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    kv_lens: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    k_offset: Tensor | None = None


def lineup(case: Case, device: str) -> Lineup:
    generator = torch.Generator(device).manual_seed(0)
    copies = min(math.ceil(ROTATED_BYTES / case.cache_bytes), MOST_COPIES)
    unquantized = [_random_step(case, generator) for _ in range(copies)]
    steps = [_quantized(case, step) for step in unquantized] if case.cache_scales else unquantized

    def rotating(
        make: Callable[[Case, Step], Forward], steps: list[Step] = steps, *, compared: bool = True
    ) -> Callable[[], Call]:
        def prepare() -> Call:
            forwards = cycle([make(case, step) for step in steps])

            def call() -> tuple[Tensor, ...]:
                out = next(forwards)()
                return (out,) if compared else ()

            return call

        return prepare

    if case.measure == "append":
        return {OURS: rotating(_append)}
    if case.tree:
        tree = partial(_attend, mask=_binary_tree(case.q_len, device))
        return {OURS: rotating(tree), CHAIN: rotating(_attend, compared=False)}
    found = {OURS: rotating(partial(_attend, share_prefixes=case.shared_keys > 0))}
    if case.shared_keys:
        found[UNSHARED] = rotating(_attend)
    elif not case.is_bound_by_memory:
        found |= {APART: rotating(_attend_apart)} if case.mix else {CONTIGUOUS: rotating(_contiguous, unquantized)}
        if case.cache_scales or case.page_size < PLAIN_PAGE_SIZE:
            plain = replace(case, page_size=PLAIN_PAGE_SIZE, cache_scales=None, int8_cache=False)
            found[PLAIN_PAGES] = rotating(_attend, [_random_step(plain, generator) for _ in steps], compared=False)
    elif case.cache_scales:
        found[UNQUANTIZED] = rotating(_attend, unquantized)
    elif case.q_len == 1 and not case.mix:
        found |= {peer: rotating(partial(_contiguous, backend=peer)) for peer in ("cudnn", "fused")}
    if not case.cache_scales:  # FA3 reads an FP8 cache only with FP8 queries
        found["fa3"] = rotating(_fa3)
    return found


def _random_step(case: Case, generator: torch.Generator) -> Step:
    """The pages are shuffled, and the cache has no spare ones."""
    device = generator.device
    normal = partial(torch.randn, generator=generator, device=device, dtype=getattr(torch, case.dtype))
    q_lens, kv_lens = zip(*case.lengths, strict=True)
    shared = case.shared_keys // case.page_size
    own = [math.ceil(keys / case.page_size) - shared for keys in kv_lens]
    pages = shared + sum(own)

    starts, columns = offsets(own, device)[:, None], torch.arange(shared + max(own), device=device)
    unshuffled = torch.where(columns < shared, columns, starts[:-1] + columns)
    order = torch.randperm(pages, generator=generator, device=device, dtype=torch.int32)
    return Step(
        q=normal(sum(q_lens), case.heads, case.head_dim),
        k_cache=normal(pages, case.page_size, case.kv_heads, case.head_dim),
        v_cache=normal(pages, case.page_size, case.kv_heads, case.v_head_dim),
        page_table=order[unshuffled % pages].masked_fill(unshuffled >= shared + starts[1:], -1),
        kv_lens=torch.tensor(kv_lens, dtype=torch.int32, device=device),
    )


def _quantized(case: Case, step: Step) -> Step:
    if case.int8_cache:
        return _in_int8(case, step)
    sides = (0, 1, 3) if case.cache_scales == "static" else (3,)

    def quantize(cache: Tensor) -> tuple[Tensor, Tensor]:
        scale = cache.abs().amax(sides).float() / LARGEST_E4M3
        return (cache / scale[..., None]).to(torch.float8_e4m3fn), scale

    (k_cache, k_scale), (v_cache, v_scale) = quantize(step.k_cache), quantize(step.v_cache)
    return replace(step, k_cache=k_cache, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale)


def _in_int8(case: Case, step: Step) -> Step:
    """append_kv fills it, because K is stored rotated."""
    k, v = step.k_cache, step.v_cache
    k_cache, v_cache = (torch.empty_like(x, dtype=torch.int8) for x in (k, v))
    k_scale, v_scale = (x.new_empty(x.shape[:3], dtype=torch.float32) for x in (k, v))
    slots = torch.arange(k.shape[0] * k.shape[1], device=k.device)
    offset = k[0].float().mean(0) if case.k_offset else None
    cache: dict[str, Any] = {"k_cache": k_cache, "v_cache": v_cache, "k_scale": k_scale, "v_scale": v_scale}
    onchip.append_kv(k.flatten(0, 1), v.flatten(0, 1), slots=slots, k_offset=offset, **cache)
    return replace(step, k_offset=offset, **cache)


def _binary_tree(drafts: int, device: str) -> Tensor:
    """Numbered from 1, a draft's ancestors are its leading bits."""
    numbers = torch.arange(1, drafts + 1, device=device)
    ancestors = numbers[:, None] >> torch.arange(drafts.bit_length(), device=device)
    return (ancestors[..., None] == numbers).any(1)


def _by_sequence(case: Case, tokens: Tensor) -> Tensor:
    return torch.unflatten(tokens, 0, (case.batch, case.q_len))


def _queries(case: Case, step: Step) -> dict[str, Any]:
    """As the keywords that onchip and FA3 share: a batch if it is even, and else packed."""
    q_lens = [queries for queries, _ in case.lengths]
    if len(set(q_lens)) == 1:
        return {"q": _by_sequence(case, step.q)}
    return {"q": step.q, "cu_seqlens_q": offsets(q_lens, step.q.device), "max_seqlen_q": case.q_len}


def _attend(case: Case, step: Step, **keywords: Any) -> Forward:
    keywords |= {"max_seqlen_k": case.kv_len, "deterministic": case.deterministic}
    return partial(onchip.paged_attention, **vars(step) | _queries(case, step), **keywords)


def _fa3(case: Case, step: Step) -> Forward:
    attend = flash_attention.interface("fa3").flash_attn_with_kvcache
    cache = {"k_cache": step.k_cache, "v_cache": step.v_cache, "page_table": step.page_table.clamp(min=0)}
    return partial(attend, **_queries(case, step), **cache, cache_seqlens=step.kv_lens, causal=True)


def _attend_apart(case: Case, step: Step) -> Forward:
    out = step.q.new_empty(len(step.q), case.heads, case.v_head_dim)
    forwards, rows, sequences = [], slice(0, 0), slice(0, 0)
    for count, q_len, kv_len in case.mix:
        rows, sequences = slice(rows.stop, rows.stop + count * q_len), slice(sequences.stop, sequences.stop + count)
        part = replace(case, batch=count, q_len=q_len, kv_len=kv_len, mix=())
        page_table = step.page_table[sequences, : math.ceil(kv_len / case.page_size)].contiguous()
        tensors = replace(step, q=step.q[rows], page_table=page_table, kv_lens=step.kv_lens[sequences])
        forwards.append(_attend(part, tensors, out=_by_sequence(part, out[rows])))

    def forward() -> Tensor:
        for attend in forwards:
            attend()
        return out

    return forward


def _contiguous(case: Case, step: Step, backend: str | None = None) -> Forward:
    """onchip, or that PyTorch backend, on a contiguous copy of the cache."""
    k, v = (x[step.page_table].flatten(1, 2)[:, : case.kv_len].contiguous() for x in (step.k_cache, step.v_cache))
    inputs = Inputs(_by_sequence(case, step.q), k, v)
    return sdpa(case, inputs, backend) if backend else ours(case, inputs)


def _append(case: Case, step: Step) -> Forward:
    """With rotary embedding of K and Q."""
    q = _by_sequence(case, step.q)
    k, v = (q.new_empty(*q.shape[:2], case.kv_heads, dim).normal_() for dim in (case.head_dim, case.v_head_dim))
    angles = torch.arange(case.kv_len * case.head_dim // 2, device=q.device).view(case.kv_len, -1)
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    return cast(Forward, partial(onchip.append_kv, k, v, **vars(replace(step, q=q)), rotary_cos=cos, rotary_sin=sin))
