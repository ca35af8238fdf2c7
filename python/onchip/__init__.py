"""Exact attention on Hopper GPUs and on CPUs, for PyTorch tensors and NumPy arrays."""

from onchip import _core, _nvrtc
from onchip._attention import attention
from onchip._merge import merge

__all__ = ["__version__", "attention", "merge"]
__version__: str = _core.VERSION

_nvrtc.announce_pip_directories()
