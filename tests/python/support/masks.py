"""Seeded masks and biases of shape [batch, heads, q_len, kv_len], the same on every device."""

import torch

from problems import randn


def full_shape(q, k):
    return q.shape[0], q.shape[2], q.shape[1], k.shape[1]


def scattered(shape):
    """Every tile is partial."""
    return randn(*shape, seed=11, dtype=torch.float32) > -0.4


def blocks(shape, side=256):
    """Squares that are empty, partial and full in turn, in an order of its own for each sequence and head."""
    batch, head, row, key = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    kind = (2 * batch + head + 2 * (row // side) + key // side) % 3
    return (kind == 2) | ((kind == 1) & scattered(shape))


def documents(shape):
    """Causal within documents whose ends fall inside tiles."""
    row, key = torch.arange(shape[2])[:, None], torch.arange(shape[3])
    return ((row // 157 == key // 157) & (key <= row)).expand(shape)


def one_key_a_row(shape):
    """The output shows which bit each row has read."""
    return ((37 * torch.arange(shape[2])[:, None] + 5) % shape[3] == torch.arange(shape[3])).expand(shape)


def all_but_one(shape):
    """A tile that is all but full."""
    mask = torch.ones(shape, dtype=torch.bool)
    mask[..., -1, 0] = mask[..., 0, -1] = mask[..., shape[2] // 2, shape[3] // 2] = False
    return mask


def random_bias(shape, device="cpu", dtype=torch.bfloat16):
    return randn(*shape, seed=12, device=device, dtype=dtype)


def as_bias(mask, hidden=-torch.inf, dtype=torch.bfloat16):
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill(~mask, hidden)


def _amid_noise(tensor, before, after):
    """A view whose neighbours in memory would change the result if they were read."""
    keys = tensor.shape[-1]
    buffer = tensor.new_full((*tensor.shape[:-1], before + keys + after), True if tensor.dtype == torch.bool else 99)
    return buffer[..., before : before + keys].copy_(tensor)


LAYOUTS = {
    "rows_padded_to_16": lambda tensor: _amid_noise(tensor, 0, 16 + -tensor.shape[-1] % 16),
    "off_by_one_element": lambda tensor: _amid_noise(tensor, 1, 15 + -tensor.shape[-1] % 16),
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "heads_last": lambda tensor: tensor.movedim(1, 3).contiguous().movedim(3, 1),
    "every_other_key": lambda tensor: tensor.repeat_interleave(2, dim=-1)[..., ::2],
}
