"""Turns SGLang's batches, with a slot for each token, into the tables and lengths of `paged_attention`."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor


@dataclass
class Step:
    cu_seqlens_q: Tensor
    kv_lens: Tensor
    page_table: Tensor
    # Layers with a window may have a smaller pool of their own, with other slots.
    window_table: Tensor | None
    max_seqlen_q: int = 1
    max_seqlen_k: int | None = None
    window_slots: Tensor | None = None

    def first(self, requests: int) -> "Step":
        window_table = None if self.window_table is None else self.window_table[:requests]
        return Step(
            self.cu_seqlens_q[: requests + 1], self.kv_lens[:requests], self.page_table[:requests], window_table
        )


class Steps:
    def __init__(self, runner: Any) -> None:
        self._slots, self._ids = runner.req_to_token_pool.req_to_token, runner.runner_ids
        self.page_size: int = runner.page_size
        self._has_window_pool = runner.token_to_kv_pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)
        self._static: Step | None = None

    def reserve(self, requests: int) -> None:
        """CUDA graphs need buffers that stay where they are."""
        self._static = self._new(requests, self._slots.shape[1])

    def of(self, batch: Any) -> Step:
        requests, decodes = len(batch.seq_lens), batch.forward_mode.is_decode_or_idle()
        longest = self._slots.shape[1] if batch.seq_lens_cpu is None else max(batch.seq_lens_cpu.tolist(), default=0)
        if decodes and self._static is not None and requests <= len(self._static.kv_lens):
            step = self._static.first(requests)  # with no hint of the length, since a graph would keep it
        else:
            step = self._new(requests, longest)
            step.max_seqlen_k = longest
        if not decodes:
            torch.cumsum(batch.extend_seq_lens, 0, out=step.cu_seqlens_q[1:])
            step.max_seqlen_q = max(batch.extend_seq_lens_cpu, default=0)
        step.kv_lens.copy_(batch.seq_lens)
        first_slots = self._slots[batch.req_pool_indices, : longest : self.page_size]
        step.page_table[:, : first_slots.shape[1]] = first_slots // self.page_size
        if step.window_table is not None:
            step.window_table[:, : first_slots.shape[1]] = self.in_window_pool(first_slots) // self.page_size
        return step

    def in_window_pool(self, slots: Tensor) -> Tensor:
        found: Tensor = self._ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.flatten())
        return found.view(slots.shape)

    def _new(self, requests: int, tokens: int) -> Step:
        def table() -> Tensor:
            return offsets.new_zeros(requests, -(-tokens // self.page_size))

        offsets = torch.arange(requests + 1, dtype=torch.int32, device=self._slots.device)
        return Step(offsets, offsets.new_zeros(requests), table(), table() if self._has_window_pool else None)
