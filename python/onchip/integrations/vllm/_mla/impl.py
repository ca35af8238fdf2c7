"""Absorbed attention of one layer. Nothing here reads a tensor on the host, so CUDA graphs can capture all of it."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl
from vllm.v1.attention.backend import MLAAttentionImpl

from onchip.integrations.vllm._mla.cache import FP8_TOKEN, FP8_TOKEN_BYTES, LatentCache

Queries = Tensor | tuple[Tensor, Tensor]


class _AbsorbedImpl(MLAAttentionImpl):
    supports_pcp = False

    def __init__(self, *args: Any, **layer: Any) -> None:
        super().__init__(*args, **layer)
        self.supports_quant_query_input = False

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *others: Any, **named: Any
    ) -> None:
        """The other arguments are for a static scale, which no cache here has."""
        if kv_cache.numel() > 0:  # it is empty while vLLM measures memory
            LatentCache(kv_cache, self.kv_lora_rank).write(kv_c_normed, k_pe, slot_mapping.flatten())

    def prepare(self, dtype: torch.dtype, device: torch.device) -> None:
        """Runs one token on scratch memory. A first call compiles and loads its kernels for every batch and length."""
        q = torch.zeros(1, self.num_heads, self.head_size, dtype=dtype, device=device)
        fp8 = self.kv_cache_dtype == FP8_TOKEN
        pages = q.new_zeros(1, 16, FP8_TOKEN_BYTES, dtype=torch.uint8) if fp8 else q.new_zeros(1, 16, self.head_size)
        offsets, slots = torch.arange(2, dtype=torch.int32, device=device), q.new_zeros(1, dtype=torch.int64)
        self.do_kv_cache_update(q[:, 0, : self.kv_lora_rank], q[:, :1, self.kv_lora_rank :], pages, slots)
        indices = offsets.new_zeros(1, 1, 1) if self.is_sparse else None
        self._attend(q, pages, offsets[None, :1], offsets[1:], offsets, indices=indices)

    def _attend(
        self, q: Queries, pages: Tensor, table: Tensor, lengths: Tensor, offsets: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        cache = LatentCache(pages, self.kv_lora_rank)
        options |= {"cu_seqlens_q": offsets[: lengths.shape[0] + 1], "scale": self.scale}
        if not self.need_to_return_lse_for_decode:
            return cache.attend(q, table, lengths, **options), None
        # Under decode context parallelism a request has one query here, and vLLM merges the shards' results.
        out, lse = cache.attend(q, table, lengths, return_lse=True, **options)
        return out, lse.T.contiguous()


class OnchipMLAImpl(_AbsorbedImpl, MLACommonImpl):
    supports_dcp = can_return_lse_for_decode = True

    def forward_mqa(
        self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        decode = attn_metadata.decode
        return self._attend(q, kv_c_and_k_pe_cache, decode.block_table, decode.seq_lens, attn_metadata.query_start_loc)


class OnchipSparseMLAImpl(_AbsorbedImpl, SparseMLACommonImpl):
    def forward_mqa(
        self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        step, tokens = attn_metadata, (q[0] if isinstance(q, tuple) else q).shape[0]
        # vLLM keeps back the prefills, and expands their heads, if none has more keys than the indexer would choose.
        requests = step.num_decodes if tokens < step.num_actual_tokens else step.num_reqs
        table, lengths = step.block_table[:requests], step.seq_lens[:requests]
        # The indexer lists positions in each sequence, as onchip takes them.
        indices = self.topk_indices_buffer[:tokens, None]
        return self._attend(q, kv_c_and_k_pe_cache, table, lengths, step.query_start_loc, indices=indices)
