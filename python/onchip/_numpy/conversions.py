"""Converts NumPy arrays to the types and layouts that the library takes. Absent ones stay None."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onchip._layout import CPU, INT32_MAX, Layout, unexpand_index

_FLOAT32 = {"sinks", "alibi_slopes", "k_scale", "v_scale", "k_offset", "q_descale", "k_descale", "v_descale"}
_INT32 = {"cu_seqlens_q", "cu_seqlens_k", "cu_seqlens", "positions", "page_table", "kv_lens", "indices"}


def converted(array: Any, field: str) -> Any:
    """The value of a field of onchip._arguments, in the type that its name calls for."""
    if array is None:
        return None
    if isinstance(array, float) and field.endswith("scale"):
        return np.array(array, np.float32)
    array = addressable(array, field.removesuffix("_tensor"))
    if field in _INT32 and array.dtype != np.int32 and array.dtype.kind in "iu":
        # An index that is out of range must stay so, not wrap around into a valid one.
        return np.asarray(array.astype(np.int64).clip(-INT32_MAX, INT32_MAX), np.int32)
    return as_float32(array) if field in _FLOAT32 else array


def require_array(value: object, name: str) -> None:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a NumPy array, as the first argument is")


def in_place(array: Any, name: str, *, written: bool) -> Any:
    """Checks an array that must not be copied, such as a cache or `out`."""
    require_array(array, name)
    if written and not array.flags.writeable:
        raise ValueError(f"{name} is read-only; expected a writable array")
    if not _is_addressable(array):
        raise ValueError(f"{name} is misaligned or byte-swapped; expected an aligned array in native byte order")
    return array


def addressable(array: Any, name: str) -> Any:
    require_array(array, name)
    return array if _is_addressable(array) else _cast(array, array.dtype.newbyteorder("="))


def as_float32(array: NDArray[Any]) -> NDArray[Any]:
    return _cast(array, np.float32) if array.dtype != np.float32 and "float" in array.dtype.name else array


def unexpanded(array: NDArray[Any]) -> NDArray[Any]:
    return array[unexpand_index(array.strides)] if array.ndim else array


def layout(array: NDArray[Any] | None) -> Any:
    """The caller keeps the array alive until the library has returned."""
    if array is None:
        return None
    strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
    return Layout(array.ctypes.data, array.dtype.name, CPU, array.shape, strides)


def layouts(arrays: Iterable[Any]) -> list[Any]:
    return [layout(array) for array in arrays]


def _is_addressable(array: NDArray[Any]) -> bool:
    return array.flags.aligned and array.dtype.isnative


def _cast(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    return np.broadcast_to(unexpanded(array).astype(dtype), array.shape)
