"""The attention of SGLang's layers. SGLang's pool writes the new tokens, and onchip reads it in place."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from torch import Tensor

from onchip import attention, paged_attention
from onchip.integrations.sglang import _start_up
from onchip.integrations.sglang._steps import Step, Steps


class OnchipBackend(AttentionBackend):
    forward_metadata: Step
    # How much of a table is filled depends on lengths on the host, so a graph cannot capture that.
    requires_eager_metadata = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        _start_up.check(runner)
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self._fp8 = runner.kv_cache_dtype == torch.float8_e4m3fn
        self._latent_dims = _start_up.latent_dims(runner)
        self._steps = Steps(runner)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._steps.reserve(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if in_capture and not forward_batch.forward_mode.is_decode_or_idle():
            raise NotImplementedError("onchip cannot serve full CUDA graphs of prefill; use SGLang's breakable ones")
        self.forward_metadata = self._steps.of(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if self.forward_metadata.window_table is not None and forward_batch.out_cache_loc is not None:
            self.forward_metadata.window_slots = self._steps.in_window_pool(forward_batch.out_cache_loc)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None and value is not False:
                raise NotImplementedError(f"onchip cannot serve a layer that passes {name} to its attention")
        step, q = self.forward_metadata, q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim)
        absorbed = (layer.qk_head_dim, layer.v_head_dim) == self._latent_dims
        if self._latent_dims and not absorbed:
            return self._attend_to_expanded_heads(q, k, v, layer, forward_batch, sinks)
        scales = (layer.k_scale, layer.v_scale) if self._fp8 else ()
        if save_kv_cache and k is not None:
            window_slots = window_write_locs(self.runner_ids, step.window_slots)
            slots = KVWriteLoc.for_batch(forward_batch, window_locs=window_slots)
            self.kv_layers.layer(layer.layer_id).store(layer, slots, k, v, *scales)

        cache, table = self.kv_layers.read(layer.layer_id), step.page_table
        if step.window_table is not None and self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW):
            table = step.window_table
        k_scale, v_scale = [1.0 if scale is None else scale for scale in scales] or (None, None)
        window = layer.sliding_window_size
        k_cache = self._in_pages(cache.key())
        out = paged_attention(
            q,
            k_cache,
            k_cache[..., : layer.v_head_dim] if absorbed else self._in_pages(cache.value()),
            table,
            step.kv_lens,
            cu_seqlens_q=step.cu_seqlens_q,
            max_seqlen_q=step.max_seqlen_q,
            max_seqlen_k=step.max_seqlen_k,
            scale=layer.scaling,
            causal=layer.attn_type != AttentionType.ENCODER_ONLY,
            window=(window, window) if window > -1 else None,
            softcap=layer.logit_cap or None,
            sinks=sinks,
            k_scale=k_scale,
            v_scale=v_scale,
        )
        return out.flatten(1)

    # A packed batch serves both, so the kernels that compile for the first CUDA graph serve prefill too.
    forward_decode = forward_extend

    def _attend_to_expanded_heads(self, q: Tensor, k: Any, v: Any, layer: Any, batch: Any, sinks: Any) -> Tensor:
        """SGLang expands MLA's heads for a prefill in which no request has cached tokens. It has stored the latents."""
        if any(batch.extend_prefix_lens_cpu):
            raise NotImplementedError("onchip cannot serve a layer that expands MLA's heads over a cached prefix")
        step = self.forward_metadata
        out = attention(
            q,
            k,
            v,
            cu_seqlens_q=step.cu_seqlens_q,
            cu_seqlens_k=step.cu_seqlens_q,
            max_seqlen_q=step.max_seqlen_q,
            max_seqlen_k=step.max_seqlen_q,
            scale=layer.scaling,
            causal=layer.attn_type != AttentionType.ENCODER_ONLY,
            softcap=layer.logit_cap or None,
            sinks=sinks,
        )
        return out.flatten(1)

    def _in_pages(self, pool: Tensor) -> Tensor:
        if pool.dim() != 3:
            raise NotImplementedError(f"onchip cannot read a KV pool of shape {list(pool.shape)}; expected NHD")
        pages = len(pool) // self._steps.page_size
        return pool[: pages * self._steps.page_size].view(pages, self._steps.page_size, *pool.shape[1:])
