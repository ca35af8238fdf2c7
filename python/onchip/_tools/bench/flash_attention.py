"""Finds an installed FlashAttention-3, FlashAttention-4 or FlashMLA."""

from importlib import import_module
from types import ModuleType

MODULES = {"fa3": ("flash_attn_3.flash_attn_interface", "flash_attn_interface"), "fa4": ("flash_attn.cute",)}


def interface(peer: str) -> ModuleType:
    """The module that holds the peer's `flash_attn_func`. Raises ImportError with the cause if there is none."""
    causes = []
    for name in MODULES[peer]:
        try:
            module = import_module(name)
        except Exception as error:  # a build for another PyTorch or CuTe DSL fails in many ways
            causes.append(str(error))
            continue
        if not module.flash_attn_func.__module__.startswith("onchip."):
            return module
        causes.append(f"{name} is onchip.compat's")
    raise ImportError("; ".join(causes))


def flash_mla() -> ModuleType:
    """Its own package, or else the copy in vLLM. Raises ImportError if there is neither."""
    try:
        return import_module("flash_mla")
    except ImportError:
        return import_module("vllm.third_party.flashmla.flash_mla_interface")


def is_missing(peer: str) -> bool:
    """False for the peers that come with PyTorch."""
    try:
        if peer in MODULES:
            interface(peer)
        elif peer == "flashmla":
            flash_mla()
    except ImportError:
        return True
    return False
