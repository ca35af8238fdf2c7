"""Makes results, workspaces and padded copies start as NaN, so that an element that is never written shows."""

import torch

from onchip._torch import internals, launch

_ALLOCATORS = {launch: ("new_empty",), internals: ("empty_strided_cpu", "empty_strided_cuda")}


def dirty_allocators(replace=setattr):
    for module, names in _ALLOCATORS.items():
        for name in names:
            replace(module, name, _dirtying(getattr(module, name)))


def _dirtying(allocate):
    def new_dirty(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 0xFF)

    return new_dirty
