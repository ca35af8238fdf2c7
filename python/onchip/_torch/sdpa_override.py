"""Registers onchip as the kernel of aten::scaled_dot_product_attention.

A kernel in the dispatcher is reached under any Python name, from C++ and from every thread, and costs other
operators nothing. Replacing the function or entering a TorchFunctionMode would miss some of those callers.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from onchip._info import info
from onchip._layout import LARGEST_HEAD_DIM
from onchip._torch import internals, sdpa
from onchip._torch.routing import is_dtensor

_HALF_TYPES = (torch.bfloat16, torch.float16)

_installation: contextlib.ExitStack | None = None
_precision: str | None = None  # of that installation
_reasons_given: set[str] = set()


def switch(enabled: bool, precision: str | None) -> contextlib.ExitStack:
    restore = contextlib.ExitStack()
    restore.callback(_set, _installation is not None, _precision)
    _set(enabled, precision)
    return restore


def _set(enabled: bool, precision: str | None) -> None:
    global _installation, _precision
    if _installation is not None and not (enabled and precision == _precision):
        _installation.close()
        _installation = None
    if enabled and _installation is None:
        _installation, _precision = _install(precision), precision


def _install(precision: str | None) -> contextlib.ExitStack:
    dispatch = internals.SdpaDispatch()
    served_types: set[type] = {Tensor, torch.nn.Parameter, type(None), *dispatch.tracing_types}
    attend = sdpa.attention if precision is None else functools.partial(sdpa.attention, precision=precision)
    with contextlib.ExitStack() as undo:
        dispatch.replace(functools.partial(_kernel, dispatch, served_types, attend), undo)
        # The compiler's caches on disk would otherwise mix up graphs traced with and without this.
        config = torch.compiler.config
        undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
        config.cache_key_tag += f"onchip{precision or ''}"
        return undo.pop_all()


def _kernel(
    dispatch: internals.SdpaDispatch,
    served_types: set[type],
    attend: Callable[..., Tensor],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    if _only_math_is_enabled():
        return dispatch.call_original(*arguments, **keywords)
    reason = _obstacle(served_types, *arguments[:5])
    if reason is None:
        try:
            return attend(*arguments, **keywords)
        except (TypeError, ValueError, NotImplementedError) as refusal:
            reason = str(refusal)
    # PyTorch goes first, so that arguments that are simply wrong get its error and no warning.
    out = dispatch.call_original(*arguments, **keywords)
    if reason not in _reasons_given:
        _reasons_given.add(reason)
        warnings.warn(f"onchip leaves scaled_dot_product_attention to PyTorch where {reason}", stacklevel=2)
    return out


def _only_math_is_enabled() -> bool:
    """As under sdpa_kernel(MATH), which people ask for to get second derivatives."""
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def _obstacle(
    served_types: set[type], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0
) -> str | None:
    """Why onchip cannot serve a valid call. The library's own refusal would come too late for a compiled graph."""
    for tensor in (q, k, v, mask):
        if type(tensor) not in served_types and not (is_dtensor(tensor) and _is_split_by_batch_and_heads(q)):
            return f"a tensor is a {type(tensor).__name__}"
    if q.dtype not in _HALF_TYPES and not (q.is_cpu and q.dtype == torch.float32):
        return f"the type is {q.dtype} on {q.device.type}"
    if q.is_cuda and not _has_kernels(q.get_device()):
        return "the GPU is older than the A100"
    q_shape, v_shape = q.shape, v.shape
    if not (q_shape and v_shape and 1 <= q_shape[-1] <= LARGEST_HEAD_DIM and 1 <= v_shape[-1] <= LARGEST_HEAD_DIM):
        return f"a head dim is not from 1 to {LARGEST_HEAD_DIM}"
    if not 0 <= dropout < 1:
        return "dropout_p is not in [0, 1)"
    if internals.has_func_transforms() or internals.is_forward_mode():
        return "a torch.func transform or forward-mode differentiation is active"
    return None


def _is_split_by_batch_and_heads(q: Tensor) -> bool:
    from onchip._torch import sharding

    return sharding.is_split_by_batch_and_heads(q)


@functools.cache
def _has_kernels(device: int) -> bool:
    return any(gpu.supported for gpu in info().gpus[device : device + 1])
