"""Describes a step to the layers. The kernels plan on the device, so this only passes on vLLM's own buffers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from onchip.integrations.vllm._context_parallel import ContextShard
from onchip.integrations.vllm._start_up import prepare_layers


@dataclass
class OnchipMetadata:
    """The fields have the names of vLLM's own backends, because its wrappers and some of its models use them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    # A CUDA graph keeps these two from its capture. They are hints, so it stays right for any batch.
    max_query_len: int
    max_seq_len: int
    shard: ContextShard | None = None  # under decode context parallelism


class OnchipMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A drafter's cache may be whole on every rank, though its target's is sharded.
        sharded = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)[0] > 1
        self._shard = ContextShard(vllm_config, device) if sharded else None
        self.supports_draft_decode_metadata_update = not sharded
        # vLLM makes its builders after it has loaded the weights, and before it captures graphs or takes requests.
        prepare_layers(layer_names, vllm_config, device, sharded)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> OnchipMetadata:
        step, requests = common_attn_metadata, common_attn_metadata.num_reqs
        if isinstance(step.causal, Tensor):
            raise NotImplementedError("onchip does not serve a batch in which only some requests are causal")
        # Some runners pass buffers with rows to spare. Slices are views, which a graph may replay.
        metadata = OnchipMetadata(
            num_actual_tokens=step.num_actual_tokens,
            query_start_loc=step.query_start_loc[: requests + 1],
            seq_lens=step.seq_lens[:requests],
            block_table=step.block_table_tensor[:requests],
            slot_mapping=step.slot_mapping,
            causal=step.causal,
            max_query_len=step.max_query_len,
            max_seq_len=step.max_seq_len,
            shard=self._shard,
        )
        if self._shard:
            self._shard.update(metadata.seq_lens, metadata.query_start_loc)
        return metadata

    def update_draft_decode_metadata(self, metadata: OnchipMetadata) -> None:
        """A drafter advances the lengths in place, and only a shard derives anything from them."""
