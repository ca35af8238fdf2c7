"""Type checks of flags and numbers that are read in Python. The extension checks those that it reads by the same rules.

All of them can be traced by torch.compile, and take NumPy's scalars and symbolic values.
"""

from typing import Any, Literal

import numpy as np

Precision = Literal["fp8", "int8"]

_LEAST_SCALE, _MOST_SCALE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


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


def checked_scale(scale: Any, name: str) -> Any:
    """Checks a plain number here, because its value can no longer be read once it is on a GPU."""
    if not isinstance(scale, (int, float, np.generic)):
        return scale
    require_number(scale, name)
    if not _LEAST_SCALE <= float(scale) <= _MOST_SCALE:
        raise ValueError(f"{name} is {scale}; expected a number that is positive and finite in float32")
    return float(scale)


def require_precision(value: Any) -> None:
    if value not in ("fp8", "int8"):
        raise ValueError(f"precision is {value!r}; expected 'fp8' or 'int8'")
