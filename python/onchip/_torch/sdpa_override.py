"""Registers onchip as the kernel of aten::scaled_dot_product_attention.

A kernel in the dispatcher is reached under any Python name, from C++ and from every thread, and costs other
operators nothing. Replacing the function or entering a TorchFunctionMode would miss some of those callers.
"""

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from onchip._api.sdpa import scaled_dot_product_attention
from onchip._info import info
from onchip._layout import LARGEST_HEAD_DIM
from onchip._torch import internals

_installation: contextlib.ExitStack | None = None
_reasons_given: set[str] = set()


def switch(enabled: bool) -> contextlib.ExitStack:
    restore = contextlib.ExitStack()
    restore.callback(_set, _installation is not None)
    _set(enabled)
    return restore


def _set(enabled: bool) -> None:
    global _installation
    if enabled and _installation is None:
        _installation = _install()
    elif not enabled and _installation is not None:
        _installation.close()
        _installation = None


def _install() -> contextlib.ExitStack:
    dispatch = internals.SdpaDispatch()
    with contextlib.ExitStack() as undo:
        dispatch.replace(functools.partial(_kernel, dispatch), undo)
        # The compiler's caches on disk would otherwise mix up graphs traced with and without this.
        config = torch.compiler.config
        undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
        config.cache_key_tag += "onchip"
        return undo.pop_all()


def _kernel(dispatch: internals.SdpaDispatch, /, *arguments: Any, **keywords: Any) -> Any:
    reason = _obstacle(dispatch.tracing_types, *arguments[:5])
    if reason is None:
        try:
            return scaled_dot_product_attention(*arguments, **keywords)
        except (TypeError, ValueError, NotImplementedError) as refusal:
            reason = str(refusal)
    # PyTorch goes first, so that arguments that are simply wrong get its error and no warning.
    out = dispatch.call_original(*arguments, **keywords)
    if reason not in _reasons_given:
        _reasons_given.add(reason)
        warnings.warn(f"onchip leaves scaled_dot_product_attention to PyTorch where {reason}", stacklevel=2)
    return out


def _obstacle(
    tracing_types: tuple[type, ...], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0
) -> str | None:
    """Why onchip cannot serve a valid call. The library's own refusal would come too late for a compiled graph."""
    for tensor in (q, k, v, mask):
        if tensor is not None and type(tensor) not in (Tensor, torch.nn.Parameter, *tracing_types):
            return f"a tensor is a {type(tensor).__name__}"
    if q.dtype not in (torch.bfloat16, torch.float16) and not (q.is_cpu and q.dtype == torch.float32):
        return f"the type is {q.dtype} on {q.device.type}"
    if q.is_cuda and not _has_kernels(q.get_device()):
        return "the GPU is not Hopper"
    if not all(tensor.dim() > 0 and 1 <= tensor.shape[-1] <= LARGEST_HEAD_DIM for tensor in (q, v)):
        return f"a head dim is not from 1 to {LARGEST_HEAD_DIM}"
    if not 0 <= dropout < 1:
        return "dropout_p is not in [0, 1)"
    if internals.has_func_transforms() or internals.is_forward_mode():
        return "a torch.func transform or forward-mode differentiation is active"
    return None


@functools.cache
def _has_kernels(device: int) -> bool:
    return any(gpu.supported for gpu in info().gpus[device : device + 1])
