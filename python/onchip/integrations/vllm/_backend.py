"""Tells vLLM what the backend serves. vLLM refuses the rest as it builds each layer."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from onchip._info import OLDEST_CAPABILITY
from onchip.integrations._limits import head_dim_problem
from onchip.integrations.vllm import NAME
from onchip.integrations.vllm._impl import CACHE_DTYPES, FP8_CACHE_DTYPES, OnchipImpl
from onchip.integrations.vllm._metadata import OnchipMetadataBuilder


class CommonBackend(AttentionBackend):
    """What holds for ordinary attention and for MLA."""

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        # Prefill is fastest from these, and they all take the same kernels.
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return (capability.major, capability.minor) >= OLDEST_CAPABILITY

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return dtype in cls.supported_dtypes or (dtype == torch.float32 and current_platform.is_cpu())


class OnchipBackend(CommonBackend):
    supported_kv_cache_dtypes = CACHE_DTYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[OnchipImpl]:
        return OnchipImpl

    @staticmethod
    def get_builder_cls() -> type[OnchipMetadataBuilder]:
        return OnchipMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_dim_problem(head_size, fp8=False) is None

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size) and cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        fp8 = kv_cache_dtype in FP8_CACHE_DTYPES
        return cache_dtype_problem(kv_cache_dtype, dtype) or head_dim_problem(head_size, fp8)


def cache_dtype_problem(kv_cache_dtype: str | None, dtype: torch.dtype) -> str | None:
    if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
        return f"the KV cache is {kv_cache_dtype} and the model {dtype}; onchip needs the model's type, or fp8"
    return None
