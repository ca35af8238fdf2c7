"""FlashAttention-4's lists of blocks as a mask."""

from typing import Any

import torch
from torch import Tensor


def mask_of(blocks: Any, q_len: int, kv_len: int) -> Tensor:
    """With no mask function, a partial block keeps all its keys, as a full one does."""
    if blocks.block_size is None:
        raise NotImplementedError("block_sparse_tensors has no block_size; expected one, as onchip has other tiles")
    rows, keys = blocks.block_size
    if blocks.mask_block_cnt.dim() != 3 or blocks.mask_block_cnt.shape[2] != -(-q_len // rows):
        raise ValueError(
            f"mask_block_cnt has shape {list(blocks.mask_block_cnt.shape)}; "
            f"expected [batch, heads, {-(-q_len // rows)}] for {q_len} queries in blocks of {rows}"
        )
    columns = -(-kv_len // keys)
    kept = _listed(blocks.mask_block_cnt, blocks.mask_block_idx, columns)
    if blocks.full_block_cnt is not None:
        kept = kept | _listed(blocks.full_block_cnt, blocks.full_block_idx, columns)
    return kept.repeat_interleave(rows, -2)[..., :q_len, :].repeat_interleave(keys, -1)[..., :kv_len]


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    # Entries past a row's count mark a column that is then cut off.
    unused = torch.arange(indices.shape[-1], device=indices.device) >= counts[..., None]
    marks = torch.where(unused, columns, indices).long()
    return marks.new_zeros((*marks.shape[:-1], columns + 1), dtype=torch.bool).scatter_(-1, marks, True)[..., :-1]
