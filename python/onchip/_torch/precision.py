"""Which calls take 8 bits, where a precision is turned on for all the calls of a model."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from onchip._info import HOPPER
from onchip._layout import LARGEST_8_BIT_HEAD_DIM
from onchip._torch import internals
from onchip._torch.routing import needs_gradient

# Each call quantises all of its keys and values, and so few queries a sequence cannot win that time back.
FEWEST_QUERIES = 256

_RUNS_OWN_KERNELS = os.environ.get("ONCHIP_ARCH", "") in ("", HOPPER)


def has_fp8(tensor: Tensor) -> bool:
    """Whether its device has kernels for FP8 attention. Unlike onchip's own list of GPUs, this can be compiled."""
    return not tensor.is_cuda or (_RUNS_OWN_KERNELS and torch.cuda.get_device_properties(tensor.device).major == 9)


def takes_head_dims(q: Tensor, v: Tensor) -> bool:
    return q.shape[-1] <= LARGEST_8_BIT_HEAD_DIM and v.shape[-1] <= LARGEST_8_BIT_HEAD_DIM


def suits(precision: str, tensors: Sequence[Tensor | None], q_len: int, dropout: float, bias: Tensor | None) -> bool:
    """`tensors` are q, k and v, and then any others that could need a gradient."""
    q, v = tensors[0], tensors[2]
    assert q is not None
    assert v is not None
    if dropout or bias is not None or q_len < FEWEST_QUERIES or not takes_head_dims(q, v):
        return False
    # A tensor does not tell whether an outer transform wants its gradient.
    is_transformed = not torch.compiler.is_compiling() and internals.has_func_transforms()
    if is_transformed or any(needs_gradient(tensor) for tensor in tensors):
        return False
    return precision != "fp8" or has_fp8(q)
