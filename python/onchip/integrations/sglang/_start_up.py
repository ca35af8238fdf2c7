"""Refuses what the backend cannot serve, before the first request."""

from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa
from sglang.srt.dllm.config import DllmConfig
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_parallel

from onchip.integrations._limits import head_dim_problem, latent_problem


def check(runner: Any) -> None:
    fp8, parallel = runner.kv_cache_dtype == torch.float8_e4m3fn, get_parallel()
    is_plain = runner.kv_cache_dtype == runner.dtype or (fp8 and runner.kv_cache_dtype_str != "mxfp8")
    latent = latent_dims(runner)
    _refuse(
        {
            "sparse MLA": is_deepseek_dsa(runner.model_config.hf_config),
            "MLA with an FP8 cache": latent and fp8,
            "an encoder-decoder model": runner.model_config.is_encoder_decoder,
            "a diffusion language model": DllmConfig.from_server_args(runner.server_args) is not None,
            "speculative decoding": not runner.spec_algorithm.is_none(),
            "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
            "unified memory": runner.runner_ids.is_translating,
            f"a KV cache of {runner.kv_cache_dtype_str} for a model in {runner.dtype}": not is_plain,
        }
    )
    if latent and (problem := latent_problem(*latent)):
        raise NotImplementedError(f"onchip cannot serve this model: {problem}")
    for layer in runner.model.modules():
        if isinstance(layer, RadixAttention):
            _check_layer(layer, runner, fp8, latent)


def latent_dims(runner: Any) -> tuple[int, int] | None:
    """With MLA, the head dims of K and V in the layers whose heads are absorbed."""
    config = runner.model_config
    if config.attention_arch != AttentionArch.MLA:
        return None
    return config.kv_lora_rank + config.qk_rope_head_dim, config.kv_lora_rank


def _check_layer(layer: Any, runner: Any, fp8: bool, latent: tuple[int, int] | None) -> None:
    _refuse(
        {
            "MLA with a window": latent and layer.sliding_window_size > -1,
            "cross attention": layer.is_cross_attention,
            "a decoder that attends in both directions": layer.attn_type == AttentionType.DECODER_BIDIRECTIONAL,
            "attention within chunks": layer.use_irope and runner.attention_chunk_size is not None,
            "a window that is anchored at a block": layer.window_anchor_at_start,
            "a temperature that depends on the position": layer.xai_temperature_len > 0,
            f"the position encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
            f"a cap by {layer.logit_capping_method}": layer.logit_cap and layer.logit_capping_method != "tanh",
            f"an output in {layer.out_dtype}": layer.out_dtype not in (None, runner.dtype),
        }
    )
    if (layer.qk_head_dim, layer.v_head_dim) == latent:
        return
    if problem := head_dim_problem(layer.qk_head_dim, fp8) or head_dim_problem(layer.v_head_dim, fp8):
        raise NotImplementedError(f"onchip cannot serve layer {layer.layer_id}: {problem}")


def _refuse(features: dict[str, object]) -> None:
    if present := [name for name, is_present in features.items() if is_present]:
        raise NotImplementedError(f"onchip cannot serve {' or '.join(present)}; choose another --attention-backend")
