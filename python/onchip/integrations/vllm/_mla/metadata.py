"""vLLM's own builders divide a step between absorbed and expanded heads. These say where, and prepare the layers."""

from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder, QueryLenSupport
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport

from onchip.integrations.vllm._mla.start_up import prepare_layers

# At DeepSeek's dims, expanding a cached token takes as many FLOPs as expanded heads save on 170 queries.
MOST_ABSORBED_QUERIES = 128


class OnchipMLAMetadataBuilder(MLACommonMetadataBuilder):
    # The host plans the chunks of a prefill's context, so a graph can hold only absorbed requests.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        prepare_layers(layer_names, vllm_config, device)
        self.reorder_batch_threshold = MOST_ABSORBED_QUERIES
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)


class OnchipSparseMLAMetadataBuilder(SparseMLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    metadata_cls = SparseMLACommonMetadata

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        prepare_layers(layer_names, vllm_config, device)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MOST_ABSORBED_QUERIES, supports_spec_as_decode=True)
