"""Mask functions that come with a table of their tiles: from prepare_mask, or from PyTorch's BlockMask."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Form
from onchip._layout import MOST_TOKENS
from onchip._opaque import TiledMask
from onchip._scalars import require_integer
from onchip._torch import ops
from onchip._tracing.builder import NODE_WORDS, OP_CODES
from onchip._tracing.trace import device_of_mask, trace_mask

_LEAST_TILE = 128
_MOST_TILES = 2**22  # of one head; longer sequences get larger tiles


def prepare(mask_mod: Any, batch: Any, heads: Any, q_len: Any, kv_len: Any, device: Any) -> TiledMask[Tensor]:
    shape = (1 if batch is None else batch, 1 if heads is None else heads, q_len, kv_len)
    for name, size, least in zip(("batch", "heads", "q_len", "kv_len"), shape, (0, 1, 0, 0), strict=True):
        require_integer(size, name)
        if not least <= size <= MOST_TOKENS:
            raise ValueError(f"{name} is {size}; expected an integer from {least} to {MOST_TOKENS}")
    device = device_of_mask(mask_mod) if device is None else torch.device(device)
    form = trace_mask(mask_mod, device)
    uses_batch, uses_head = _uses(form, "batch", "batch", batch), _uses(form, "head", "heads", heads)
    tile = _LEAST_TILE
    while _ceil_div(q_len, tile) * _ceil_div(kv_len, tile) > _MOST_TILES:
        tile *= 2
    shape = (batch if uses_batch else 1, heads if uses_head else 1, q_len, kv_len)
    sides = (shape[0], shape[1], _ceil_div(q_len, tile), _ceil_div(kv_len, tile))
    any_kept = torch.empty(sides, dtype=torch.bool, device=device)
    all_kept = torch.empty(sides, dtype=torch.bool, device=device)
    captured = [tensor.detach() for tensor in form.tensors]
    ops.classify_tiles(any_kept, all_kept, q_len, kv_len, tile, form.nodes, form.integers, form.reals, captured)

    tiled = trace_mask(_by_tiles(mask_mod, any_kept, all_kept, tile, tile), device)
    # Copies, because a change to a captured tensor would contradict the tables.
    tensors = [x if x is any_kept or x is all_kept else x.detach().clone() for x in tiled.tensors]
    form = Form(tiled.nodes, tiled.integers, tiled.reals, tensors)
    return TiledMask(form, shape, tile, any_kept, all_kept, (not uses_batch, not uses_head))


def of_block_mask(block_mask: Any, scores: Sequence[int]) -> Callable[..., Tensor]:
    """As in PyTorch's compiled kernels, the lists of blocks decide, and the function applies only in partial ones."""
    if not hasattr(block_mask, "kv_num_blocks"):
        expected = "a BlockMask, or what onchip.prepare_mask makes of a function"
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; expected {expected}")
    tile_rows, tile_keys = block_mask.BLOCK_SIZE
    columns = _ceil_div(scores[3], tile_keys)
    partial = _table(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    broadcasts = (partial.shape[0] == 1, partial.shape[1] == 1)
    check_fit((partial.shape[0], partial.shape[1], *block_mask.seq_lengths), broadcasts, scores, "block_mask")
    has_full = block_mask.full_kv_num_blocks is not None
    full = _table(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns) if has_full else None
    return _by_tiles(block_mask.mask_mod, partial, full, tile_rows, tile_keys)


def check_fit(shape: Sequence[int], broadcasts: Sequence[bool], scores: Sequence[int], name: str) -> None:
    """`broadcasts` says whether the mask serves any batch size, and any number of heads."""
    for side in range(4):
        if not (side < 2 and broadcasts[side]) and shape[side] != scores[side]:
            raise ValueError(
                f"{name} was made for [batch, heads, q_len, kv_len] = {list(shape)}, but the call has {list(scores)}"
            )


def _by_tiles(mask_mod: Any, applies: Tensor, full: Tensor | None, rows: int, keys: int) -> Callable[..., Tensor]:
    """The library's bounds on these loads let it skip empty tiles, and skip the function in full ones."""
    by_batch, by_head = applies.shape[0] != 1, applies.shape[1] != 1

    def keeps(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        tile = (batch if by_batch else 0, head if by_head else 0, row // rows, key // keys)
        kept: Tensor = applies[tile] & mask_mod(batch, head, row, key)
        return kept if full is None else full[tile] | kept

    return keeps


def _table(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Bool [batch, heads, rows of tiles, columns + 1]. The last column takes the entries that are not in use."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    places = torch.where(is_listed, indices, columns).clamp(max=columns).long()
    table = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool).scatter(-1, places, True)
    return table[(None,) * (4 - table.dim())]


def _uses(form: Form, argument: str, keyword: str, size: int | None) -> bool:
    is_used = OP_CODES[argument] in form.nodes[::NODE_WORDS]
    if is_used and size is None:
        raise ValueError(f"the mask function uses its {argument}, so prepare_mask needs {keyword}=")
    return is_used


def _ceil_div(length: int, step: int) -> int:
    return (length + step - 1) // step
