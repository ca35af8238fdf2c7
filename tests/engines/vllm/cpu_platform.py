"""Lets vLLM's CUDA wheel run on a CPU. vLLM finds this by the entry point in the .dist-info folder beside it."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


def find():
    return "cpu_platform.Platform"


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """vLLM's CPU platform ignores the choice of backend. This checks and takes it, as its CUDA platform does."""
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend.name} is refused: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def import_kernels(cls):
        """The wheel has no CPU kernels, and the worker needs only this one, which binds memory to a NUMA node."""
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
