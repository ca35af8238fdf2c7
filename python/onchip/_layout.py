"""Shapes of results, and a description of memory that needs no framework."""

import math
from collections.abc import Sequence
from typing import NamedTuple

CPU = -1
LARGEST_HEAD_DIM = 256  # as ONCHIP_MAX_HEAD_DIM
INT32_MAX = 2**31 - 1


class Layout(NamedTuple):
    """An onchip_tensor. It does not keep its memory alive."""

    address: int
    dtype: str
    device: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


# These two accept any rank, so that a wrong one reaches the library and gets its error message. They slice
# plain tuples, because slicing a torch.Size is slow.
def out_shape(q_shape: Sequence[int], v_shape: Sequence[int]) -> tuple[int, ...]:
    return (*q_shape,)[:-1] + (*v_shape,)[-1:]


def lse_shape(q_shape: Sequence[int]) -> tuple[int, ...]:
    sides = (*q_shape,)
    return sides[:-3] + sides[-2:-1] + sides[-3:-2]


def without_repeats(strides: Sequence[int]) -> tuple[slice, ...]:
    """The index that cuts each expanded side back to length 1."""
    return tuple([slice(1) if stride == 0 else slice(None) for stride in strides])


def imagined(dtype: str, device: int, shape: Sequence[int], row_length: int | None = None) -> Layout:
    """A tensor without memory, for questions that depend on shapes alone; contiguous but for its `row_length`."""
    extents = (*shape[:-1], row_length) if row_length else shape
    strides = tuple(math.prod(extents[side + 1 :]) for side in range(len(shape)))
    return Layout(0, dtype, device, tuple(shape), strides)


def readable_row_length(head_dim: int) -> int:
    """The shortest row of 16-bit elements that holds `head_dim` and keeps the next row aligned for the GPU."""
    return (head_dim + 7) // 8 * 8
