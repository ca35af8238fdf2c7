"""Ways to lay the same [batch, seq, heads, dim] values out in memory."""

import torch

from problems import amid_nan


def _permuted(*order):
    inverse = [order.index(side) for side in range(4)]
    return lambda tensor: tensor.permute(order).contiguous().permute(inverse)


def _every_other_channel(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], dim=-1)[..., 0]


def _off_by_one_element(tensor):
    return torch.cat([tensor.new_full((1,), torch.nan), tensor.flatten()])[1:].view(tensor.shape)


READABLE_ON_GPU = {
    "contiguous": torch.Tensor.contiguous,
    "heads_first": _permuted(0, 2, 1, 3),
    "tokens_first": _permuted(1, 0, 2, 3),
    "padded": lambda tensor: amid_nan(tensor, tokens=3, heads=1, channels=8),
}
UNREADABLE_ON_GPU = {
    "channels_first": _permuted(0, 3, 2, 1),
    "every_other_channel": _every_other_channel,
    "off_by_one_element": _off_by_one_element,
    "odd_padding": lambda tensor: amid_nan(tensor, channels=1),
}
LAYOUTS = READABLE_ON_GPU | UNREADABLE_ON_GPU
