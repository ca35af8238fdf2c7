"""Refuses what vLLM's own checks let through, and compiles the kernels, before the first request."""

from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType

from onchip.integrations._limits import head_dim_problem


def prepare_layers(layer_names: list[str], config: Any, device: torch.device, sharded: bool) -> None:
    for name, layer in get_layers_from_vllm_config(config, Attention, layer_names).items():
        if problem := _problem(layer, config) or (sharded and _context_parallel_problem(layer)):
            raise NotImplementedError(f"onchip cannot serve {name}: {problem}")
        layer.impl.prepare(layer, device, sharded)


def _problem(layer: Any, config: Any) -> str | None:
    if config.diffusion_config is not None:
        return "a diffusion language model mixes causal and bidirectional requests in one batch"
    if config.model_config.is_mm_prefix_lm and layer.use_mm_prefix and layer.attn_type == AttentionType.DECODER:
        return "its multimodal tokens attend in both directions (mm_prefix)"
    if layer.impl.deterministic and (problem := _batch_invariance_problem(layer, config)):
        return problem
    return head_dim_problem(layer.head_size, layer.impl.fp8) or head_dim_problem(layer.head_size_v, layer.impl.fp8)


def _context_parallel_problem(layer: Any) -> str | None:
    features = {
        "a sliding window": layer.impl.window is not None,
        "ALiBi": layer.impl.slopes is not None,
        "another layer's cache": layer.kv_sharing_target_layer_name is not None,
        f"{layer.attn_type} attention": layer.attn_type != AttentionType.DECODER,
        f"a head dim of {layer.head_size_v}, as vLLM merges only powers of two": layer.head_size_v.bit_count() != 1,
        "batch invariance": layer.impl.deterministic,
    }
    found = next((feature for feature, applies in features.items() if applies), None)
    return found and f"decode context parallelism (DCP) does not go with {found}"


def _batch_invariance_problem(layer: Any, config: Any) -> str | None:
    if layer.attn_type == AttentionType.ENCODER_ONLY:
        return "batch invariance needs a KV cache, which an encoder does not have"
    # A token's bits depend on how many new tokens its request has in that step, and these let other requests decide.
    remedies = {
        "pass --no-enable-chunked-prefill": config.scheduler_config.enable_chunked_prefill,
        "pass --no-enable-prefix-caching": config.cache_config.enable_prefix_caching,
        "leave out --speculative-config": config.speculative_config is not None,
    }
    needed = " and ".join(remedy for remedy, applies in remedies.items() if applies)
    return (
        f"for batch invariance, other requests must not change how one is cut into steps; {needed}" if needed else None
    )
