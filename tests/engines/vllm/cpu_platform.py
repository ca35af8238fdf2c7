"""Lets vLLM's CUDA wheel run on a CPU. vLLM finds this by the entry point in the .dist-info folder beside it."""

from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


def find():
    return "cpu_platform.Platform"


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """vLLM's CPU platform ignores the choice of backend. This checks and takes it, as its CUDA platform does."""
        backend = selected_backend.get_class()
        reasons = backend.validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend.name} is refused: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """For the sake of its own MLA backend, the CPU platform turns off chunked prefill and prefix caching."""
        with mock.patch.object(type(vllm_config.model_config), "use_mla", False):
            super().check_and_update_config(vllm_config)

    @classmethod
    def import_kernels(cls):
        """The wheel has no CPU kernels. These bind memory to a NUMA node, and gather the context of MLA's prefill."""
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C_cache_ops.cp_gather_cache = gather_tokens
        torch.ops._C_cache_ops.cp_gather_and_upconvert_fp8_kv_cache = gather_fp8_tokens


def gather_tokens(cache, into, table, offsets, count, starts):
    for pages, start, first, end in zip(table, starts, offsets, offsets[1:], strict=False):
        into[first:end] = cache[pages].flatten(0, 1)[start : start + end - first]


def gather_fp8_tokens(cache, into, table, offsets, count, starts, *host_cache):
    stored = cache.new_empty(len(into), 656)
    gather_tokens(cache, stored, table, offsets, count, starts)
    numbers, scales, rotary = stored.split([512, 16, 128], dim=1)
    into[:, :512] = numbers.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    into[:, 512:] = rotary.view(torch.bfloat16)
