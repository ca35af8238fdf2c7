"""Which calls take 8 bits, where a precision is turned on for all the calls of a model."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onchip._info import HOPPER
from onchip._layout import LARGEST_8_BIT_HEAD_DIM
from onchip._torch import internals
from onchip._torch.routing import needs_gradient

# Each call quantises all of its keys and values, and so few queries a sequence cannot win that time back.
FEWEST_QUERIES = 256
# On an H100, quantising a row of Q, or one of K with its V, takes as long as 8 bits save on this many scores.
SCORES_PER_ROW = 1024
# The call's further launches, and the SMs that its taller tiles leave idle, cost as much as this many rows.
ROWS_PER_CALL = 2**17

_RUNS_OWN_KERNELS = os.environ.get("ONCHIP_ARCH", "") in ("", HOPPER)


class Work(NamedTuple):
    """That of a call. The lengths of a packed batch are averages."""

    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    leaves_fast_loop: bool = False  # for a softcap or the LSE, which take back what 8 bits save

    def keys_seen(self) -> int:
        """By a query, roughly and on average."""
        seen = self.kv_len - min(self.q_len, self.kv_len) // 2 if self.causal else self.kv_len
        left, right = self.window or (None, None)
        right = 0 if self.causal else right
        if left is not None and right is not None:
            seen = min(seen, left + right + 1)
        return min(seen, self.chunk // 2 if self.causal else self.chunk) if self.chunk else seen

    def repays_quantizing(self) -> bool:
        q_rows, kv_rows = self.batch * self.heads * self.q_len, self.batch * self.kv_heads * self.kv_len
        cost = SCORES_PER_ROW * (q_rows + kv_rows + ROWS_PER_CALL)
        return not self.leaves_fast_loop and q_rows * self.keys_seen() >= cost


def has_fp8(tensor: Tensor) -> bool:
    """Whether its device has kernels for FP8 attention. Unlike onchip's own list of GPUs, this can be compiled."""
    return not tensor.is_cuda or (_RUNS_OWN_KERNELS and torch.cuda.get_device_properties(tensor.device).major == 9)


def takes_head_dims(q: Tensor, v: Tensor) -> bool:
    return q.shape[-1] <= LARGEST_8_BIT_HEAD_DIM and v.shape[-1] <= LARGEST_8_BIT_HEAD_DIM


def suits(precision: str, tensors: Sequence[Tensor | None], work: Work, dropout: float, bias: Tensor | None) -> bool:
    """`tensors` are q, k and v, and then any others that could need a gradient."""
    q, v = tensors[0], tensors[2]
    assert q is not None
    assert v is not None
    if dropout or bias is not None or work.q_len < FEWEST_QUERIES or not takes_head_dims(q, v):
        return False
    # On the CPU no call saves time: a precision is there to judge its error.
    if q.is_cuda and not work.repays_quantizing():
        return False
    # A tensor does not tell whether an outer transform wants its gradient.
    is_transformed = not torch.compiler.is_compiling() and internals.has_func_transforms()
    if is_transformed or any(needs_gradient(tensor) for tensor in tensors):
        return False
    return precision != "fp8" or has_fp8(q)
