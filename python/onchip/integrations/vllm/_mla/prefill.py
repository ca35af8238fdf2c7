"""Prefill on expanded heads, which is ordinary attention over a packed batch."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from onchip import attention
from onchip.integrations.vllm import NAME


class OnchipMLAPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("onchip does not quantise its output (output_scale)")
        new = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        results = self._attend(q, k, v, new, new, causal=True, out=out)
        return results if return_softmax_lse else results[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        queries, keys = (chunk.query_start_loc, chunk.max_query_len), (chunk.cu_seq_lens, chunk.max_seq_len)
        return self._attend(q, k, v, queries, keys, causal=False, out=out)

    def prepare(self, dtype: torch.dtype, device: torch.device) -> None:
        """Runs both calls on one token, which compiles their kernels for every batch and length."""
        qk = torch.zeros(1, self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim, dtype=dtype, device=device)
        v = qk.new_zeros(1, self.num_heads, self.v_head_dim)
        sequence = torch.arange(2, dtype=torch.int32, device=device), 1
        for causal in (False, True):
            self._attend(qk, qk, v, sequence, sequence, causal=causal)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: tuple[Tensor, int], keys: tuple[Tensor, int], **options: Any
    ) -> tuple[Tensor, Tensor]:
        """`queries` and `keys` are the offsets of the sequences, and the longest."""
        return attention(
            q,
            k,
            v,
            cu_seqlens_q=queries[0],
            max_seqlen_q=queries[1],
            cu_seqlens_k=keys[0],
            max_seqlen_k=keys[1],
            scale=self.scale,
            return_lse=True,
            **options,
        )
