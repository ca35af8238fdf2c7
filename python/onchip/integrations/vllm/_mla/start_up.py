"""Refuses the MLA layers that vLLM's own checks let through, and compiles the kernels, before the first request."""

from typing import Any

import torch

from onchip.integrations._limits import head_dim_problem, latent_problem
from onchip.integrations.vllm._mla.prefill import OnchipMLAPrefill

_PREFILL_FIELDS = ("num_heads", "scale", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def prepare_layers(layer_names: list[str], config: Any, device: torch.device) -> None:
    for name in layer_names:
        layer = config.compilation_config.static_forward_context[name]
        if problem := _problem(layer, config):
            raise NotImplementedError(f"onchip cannot serve {name}: {problem}")
        layer.impl.prepare(layer.act_dtype, device)
        if _expands_with_onchip(layer, config):
            # vLLM chooses this apart from the attention backend, and its builder copies the layer's.
            fields = {field: getattr(layer.impl, field) for field in _PREFILL_FIELDS}
            layer.prefill_backend = OnchipMLAPrefill(**fields, vllm_config=config)
            layer.prefill_backend.prepare(layer.act_dtype, device)


def _expands_with_onchip(layer: Any, config: Any) -> bool:
    """Some sparse layers never expand their heads, and a user may name another backend for those that do."""
    return layer.prefill_backend is not None and config.attention_config.mla_prefill_backend is None


def _problem(layer: Any, config: Any) -> str | None:
    impl = layer.impl
    if getattr(layer, "non_causal_multi_token_decode", False):
        return "its draft tokens attend in both directions, which onchip does not serve with MLA"
    if problem := latent_problem(impl.head_size, impl.kv_lora_rank):
        return problem
    if _expands_with_onchip(layer, config):
        return head_dim_problem(impl.qk_head_dim, fp8=False) or head_dim_problem(impl.v_head_dim, fp8=False)
    return None
