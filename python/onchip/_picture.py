"""Draws the tiles of a mask as text."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onchip._scalars import require_integer

# Two characters make a cell about square.
_EMPTY, _PARTIAL, _FULL = " ·", "░░", "██"


def draw_tiles(any_kept: NDArray[Any], all_kept: NDArray[Any], tile: int, width: int) -> str:
    """A cell that stands for several tiles is empty or full only if all of them are."""
    require_integer(width, "width")
    if width < 1:
        raise ValueError(f"width is {width}; expected at least 1")
    full, kept = np.count_nonzero(all_kept), np.count_nonzero(any_kept)
    counts = f"{any_kept.size - kept:,} empty, {kept - full:,} partial and {full:,} full tiles of {tile} x {tile}"
    if any_kept.size == 0:
        return counts
    step = -(-max(any_kept.shape) // width)
    for side, length in enumerate(any_kept.shape):
        any_kept = np.logical_or.reduceat(any_kept, range(0, length, step), side)
        all_kept = np.logical_and.reduceat(all_kept, range(0, length, step), side)
    cells = np.where(all_kept, _FULL, np.where(any_kept, _PARTIAL, _EMPTY))
    return "\n".join([*map("".join, cells), counts])
