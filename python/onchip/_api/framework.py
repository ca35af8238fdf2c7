"""Chooses between NumPy and PyTorch by a call's first argument."""

from typing import Any

from numpy import ndarray

from onchip import _torch
from onchip._numpy import calls as numpy_calls


def calls_for(first: object, name: str) -> Any:
    """Returns onchip._numpy.calls or onchip._torch.calls, which have the same functions."""
    if isinstance(first, ndarray):
        return numpy_calls
    # A foreign object must not cause PyTorch to be imported.
    if not hasattr(first, "requires_grad"):
        raise TypeError(f"{name} is a {type(first).__name__}; expected a PyTorch tensor or a NumPy array")
    return _torch.calls


def function_calls_for(q: object) -> Any:
    """Returns onchip._torch.function_calls, as only PyTorch can trace a function."""
    if calls_for(q, "q") is numpy_calls:
        raise TypeError("q is a NumPy array; score and mask functions need PyTorch tensors, as from torch.from_numpy")
    return _torch.function_calls
