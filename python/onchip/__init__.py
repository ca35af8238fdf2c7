"""Exact attention on NVIDIA GPUs and on CPUs, for PyTorch tensors and NumPy arrays."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from onchip import _core, _nvrtc
from onchip._api.attention import attention
from onchip._api.flex import flex_attention
from onchip._api.merge import merge
from onchip._api.operands import prepare_mask, quantize
from onchip._api.paged import append_kv, paged_attention
from onchip._api.sdpa import override_sdpa, scaled_dot_product_attention
from onchip._paths import get_include, get_library
from onchip._tools.explain import explain

__all__ = [
    "__version__",
    "append_kv",
    "attention",
    "explain",
    "flex_attention",
    "get_include",
    "get_library",
    "merge",
    "override_sdpa",
    "paged_attention",
    "prepare_mask",
    "quantize",
    "scaled_dot_product_attention",
]
__version__: str = _core.VERSION

_nvrtc.announce_pip_directories()


def __getattr__(name: str) -> _ModuleType:
    """Imports a subpackage on first use, as it may need PyTorch."""
    if name in ("compat", "distributed", "integrations"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
