"""Shapes of results, and a description of memory that needs no framework."""

import math
from collections.abc import Sequence
from typing import NamedTuple

CPU = -1
LARGEST_HEAD_DIM = 576  # as ONCHIP_MAX_HEAD_DIM
LARGEST_8_BIT_HEAD_DIM = 256  # as ONCHIP_MAX_FP8_HEAD_DIM
LATENT_DIMS = ((576, 512), (512, 512), (320, 256))  # of absorbed MLA on a GPU
SCALED_CHANNELS = 128  # of an FP8 latent, that share a float32 scale, as in DeepSeek V3.2's token
MOST_TOKENS = 2**29 - 1  # as kMaxTokens
INT32_MAX = 2**31 - 1


class Layout(NamedTuple):
    """An onchip_tensor. It does not keep its memory alive."""

    address: int
    dtype: str
    device: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


# These two accept any rank, so that the library reports a wrong one. They avoid slicing a torch.Size, which is slow.
def out_shape(q_shape: Sequence[int], v_shape: Sequence[int]) -> tuple[int, ...]:
    if len(q_shape) == 4 == len(v_shape):
        return q_shape[0], q_shape[1], q_shape[2], v_shape[3]
    return (*q_shape,)[:-1] + (*v_shape,)[-1:]


def lse_shape(q_shape: Sequence[int]) -> tuple[int, ...]:
    if len(q_shape) == 4:
        return q_shape[0], q_shape[2], q_shape[1]
    shape = (*q_shape,)
    return shape[:-3] + shape[-2:-1] + shape[-3:-2]


def unexpand_index(strides: Sequence[int]) -> tuple[slice, ...]:
    """The index that cuts each expanded dimension back to length 1."""
    return tuple([slice(1) if stride == 0 else slice(None) for stride in strides])


def without_memory(dtype: str, device: int, shape: Sequence[int], row_length: int | None = None) -> Layout:
    """For calls that read shapes alone. It is contiguous, with its rows padded to `row_length` if that is given."""
    extents = (*shape[:-1], row_length) if row_length else shape
    strides = tuple(math.prod(extents[axis + 1 :]) for axis in range(len(shape)))
    return Layout(0, dtype, device, tuple(shape), strides)


def aligned_row_length(head_dim: int, element_bytes: int = 2) -> int:
    """The shortest row that holds `head_dim` elements and keeps the next row aligned for the GPU."""
    return (head_dim * element_bytes + 15) // 16 * 16 // element_bytes
