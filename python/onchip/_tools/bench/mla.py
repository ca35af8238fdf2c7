"""The entrants of a case of absorbed MLA, dense or sparse."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import onchip
from onchip._layout import SCALED_CHANNELS
from onchip._tools.bench import flash_attention
from onchip._tools.bench.cases import Case
from onchip._tools.bench.entrants import Call, Forward, Inputs, Lineup, timed_pass
from onchip._tools.bench.paged import MOST_COPIES, ROTATED_BYTES
from onchip._tools.bench.results import OURS


@dataclass(frozen=True)
class Step:
    q: Tensor
    stored: Tensor  # [pages, page_size, 1, channels or bytes]; without pages, each sequence is one
    page_table: Tensor
    kv_lens: Tensor
    indices: Tensor | None


def lineup(case: Case, device: str) -> Lineup:
    generator = torch.Generator(device).manual_seed(0)
    copies = min(math.ceil(ROTATED_BYTES / case.cache_bytes), MOST_COPIES) if case.page_size else 1
    steps = [random_step(case, generator) for _ in range(copies)]
    if case.measure == "backward":
        return {OURS: partial(_backward, case, steps[0])}

    def rotating(make: Callable[[Case, Step], Forward]) -> Call:
        forwards = cycle([make(case, step) for step in steps])
        return lambda: (next(forwards)(),)

    return {OURS: partial(rotating, attend), "flashmla": partial(rotating, flash_mla)}


def random_step(case: Case, generator: torch.Generator) -> Step:
    """The pages are shuffled, and each query lists keys at random."""
    device = generator.device
    normal = partial(torch.randn, generator=generator, device=device, dtype=getattr(torch, case.dtype))
    page_size = case.page_size or case.kv_len
    pages = case.batch * math.ceil(case.kv_len / page_size)
    table = torch.randperm(pages, generator=generator, device=device, dtype=torch.int32).view(case.batch, -1)
    stored = normal(pages, page_size, 1, case.head_dim)
    if case.cache_scales:
        latents, stored = stored, stored.new_empty(pages, page_size, 1, case.cached_token_bytes, dtype=torch.uint8)
        slots = torch.arange(pages * page_size, device=device).view(pages, page_size)
        onchip.append_kv(latents, None, v_cache=None, slots=slots, **fp8_parts(case, stored))
    indices = None
    if case.top_k:
        seen_by_all = case.kv_len - (case.q_len - 1) * case.causal
        ranks = torch.rand(case.batch, case.q_len, 1, seen_by_all, generator=generator, device=device)
        indices = ranks.topk(case.top_k).indices.int()
    kv_lens = table.new_tensor([keys for _, keys in case.lengths])
    return Step(normal(case.batch, case.q_len, case.heads, case.head_dim), stored, table, kv_lens, indices)


def fp8_parts(case: Case, stored: Tensor) -> dict[str, Any]:
    scale_bytes = 4 * case.v_head_dim // SCALED_CHANNELS
    codes, scales, rope = stored.tensor_split([case.v_head_dim, case.v_head_dim + scale_bytes], -1)
    return {
        "k_cache": codes.view(torch.float8_e4m3fn),
        "k_scale": scales.view(torch.float32),
        "k_rope_cache": rope.view(getattr(torch, case.dtype)),
    }


def attend(case: Case, step: Step) -> Forward:
    options: dict[str, Any] = {"indices": step.indices, "causal": case.causal, "deterministic": case.deterministic}
    if not case.page_size:
        return partial(onchip.attention, step.q, step.stored, step.stored[..., : case.v_head_dim], **options)
    options |= fp8_parts(case, step.stored) if case.cache_scales else {"k_cache": step.stored}
    options |= {"v_cache": options["k_cache"][..., : case.v_head_dim], "v_scale": options.get("k_scale")}
    return partial(onchip.paged_attention, step.q, page_table=step.page_table, kv_lens=step.kv_lens, **options)


def _backward(case: Case, step: Step) -> Call:
    q, k = step.q.requires_grad_(), step.stored.requires_grad_()
    v = k[..., : case.v_head_dim]
    out = onchip.attention(q, k, v, indices=step.indices, causal=case.causal)
    return timed_pass(lambda: out, Inputs(q, k, v, torch.randn_like(out)))


def flash_mla(case: Case, step: Step) -> Forward:
    """Its first call lays out the work for later ones, as it would for a model's other layers."""
    peer = flash_attention.flash_mla()
    if case.deterministic:
        raise NotImplementedError("on Hopper, FlashMLA's results depend on the batch")
    if not case.page_size:
        assert step.indices is not None
        prefill = partial(peer.flash_mla_sparse_fwd, step.q[0], step.stored[0], step.indices[0], case.head_dim**-0.5)
        return lambda: prefill()[0]
    options: dict[str, Any] = {"causal": True}
    if step.indices is not None:  # it takes slots, not positions
        pages = step.page_table.gather(1, step.indices.flatten(1).long() // case.page_size).view_as(step.indices)
        slots = pages * case.page_size + step.indices % case.page_size
        options = {"indices": slots[:, :, 0], "is_fp8_kvcache": True}
    cache = step.stored, step.page_table, step.kv_lens, case.v_head_dim
    decode = partial(peer.flash_mla_with_kvcache, step.q, *cache, *peer.get_mla_metadata(), **options)
    return lambda: decode()[0]
