"""Tells vLLM which MLA layers the backends serve."""

from typing import Any

import torch
from vllm.platforms import current_platform

from onchip.integrations.vllm._backend import CommonBackend, cache_dtype_problem
from onchip.integrations.vllm._mla.cache import FP8_TOKEN, FP8_TOKEN_DIM
from onchip.integrations.vllm._mla.impl import OnchipMLAImpl, OnchipSparseMLAImpl
from onchip.integrations.vllm._mla.metadata import OnchipMLAMetadataBuilder, OnchipSparseMLAMetadataBuilder


class OnchipMLABackend(CommonBackend):
    @staticmethod
    def get_impl_cls() -> type[Any]:
        return OnchipMLAImpl

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return OnchipMLAMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        """Left to `supports_combination`, which can say what to pass instead."""
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        if kv_cache_dtype in (None, "auto", "float16", "bfloat16"):
            return cache_dtype_problem(kv_cache_dtype, dtype)
        if kv_cache_dtype != FP8_TOKEN:
            return f"the KV cache is {kv_cache_dtype}; for MLA, pass --kv-cache-dtype {FP8_TOKEN} or auto"
        if head_size != FP8_TOKEN_DIM:
            return f"{FP8_TOKEN} holds {FP8_TOKEN_DIM} channels a token, and this model has {head_size}"
        if dtype != torch.bfloat16 and not current_platform.is_cpu():
            return f"{FP8_TOKEN} holds rotary channels in bfloat16, so the model must be bfloat16, not {dtype}"
        return None


class OnchipSparseMLABackend(OnchipMLABackend):
    @staticmethod
    def get_impl_cls() -> type[Any]:
        return OnchipSparseMLAImpl

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return OnchipSparseMLAMetadataBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True
