"""Type checks of flags and numbers that are read in Python. The extension checks those that it reads by the same rules.

All of them can be traced by torch.compile, and take NumPy's scalars and symbolic values.
"""

from typing import Any

import numpy as np


def flag(value: Any, name: str) -> bool:
    """Truth alone would take "false" for True."""
    if value is True or value is False:
        return value
    if getattr(value, "ndim", 0) != 0 or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def require_number(value: Any, name: str) -> None:
    if type(value) is float or type(value) is int:
        return
    if isinstance(value, (bool, np.bool_, str)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}; expected a number")


def require_integer(value: Any, name: str) -> None:
    if type(value) is not int and (isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} is {value!r}; expected an integer")
