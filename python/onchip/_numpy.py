"""Calls on NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onchip import _core
from onchip._arguments import Inputs, Options
from onchip._layout import CPU, Layout, lse_shape, out_shape

_INT32_MAX = 2**31 - 1


def attention(inputs: Inputs, options: Options, out: Any, return_lse: bool, draw_seed: bool) -> tuple[Any, Any]:
    for name, array in zip(Inputs._fields, inputs, strict=True):
        if array is not None or name in ("q", "k", "v"):
            _require_array(array, name)
    # `arrays` keeps the converted copies alive until the library has returned.
    arrays = Inputs(
        q=_addressable(inputs.q),
        k=_addressable(inputs.k),
        v=_addressable(inputs.v),
        sinks=_as_float32(inputs.sinks),
        alibi_slopes=_as_float32(inputs.alibi_slopes),
        cu_seqlens_q=_as_int32(inputs.cu_seqlens_q),
        cu_seqlens_k=_as_int32(inputs.cu_seqlens_k),
        dropout_seed=None if inputs.dropout_seed is None else _addressable(inputs.dropout_seed),
    )
    if draw_seed:
        options = options._replace(dropout_seed=int(np.random.randint(2**62)))
    if out is None:
        out = np.empty(out_shape(arrays.q.shape, arrays.v.shape), arrays.q.dtype)
    else:
        _require_writable(out)
    lse = np.empty(lse_shape(arrays.q.shape), np.float32) if return_lse else None
    layouts = Inputs(*(None if array is None else _layout(array) for array in arrays))
    _core.attention(layouts, options, _layout(out), None if lse is None else _layout(lse), None, 0)
    return out, lse


def merge(outs: list[Any], lses: list[Any]) -> tuple[Any, Any]:
    for name, parts in (("outs", outs), ("lses", lses)):
        for index, part in enumerate(parts):
            _require_array(part, f"{name}[{index}]")
    outs = [_addressable(part) for part in outs]
    lses = [_addressable(part) for part in lses]
    dtype = outs[0].dtype if all(part.dtype == outs[0].dtype for part in outs) else np.float32
    # With more parts than one call takes, the result so far is read back, and must not be rounded in between.
    out = np.empty(outs[0].shape, np.float32 if len(outs) > _core.MAX_MERGE_PARTS else dtype)
    lse = np.empty(lse_shape(out.shape), np.float32)
    _core.merge([_layout(part) for part in outs], [_layout(part) for part in lses], _layout(out), _layout(lse), 0)
    return out.astype(dtype, copy=False), lse


def _require_array(value: object, name: str) -> None:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a NumPy array, as the first argument is")


def _require_writable(out: Any) -> None:
    _require_array(out, "out")
    if not out.flags.writeable:
        raise ValueError("out is read-only; expected a writable array")
    if not _is_addressable(out):
        raise ValueError("out is misaligned or byte-swapped; expected an aligned array in native byte order")


def _is_addressable(array: NDArray[Any]) -> bool:
    return array.flags.aligned and array.dtype.isnative


def _addressable(array: NDArray[Any]) -> NDArray[Any]:
    return array if _is_addressable(array) else array.astype(array.dtype.newbyteorder("="))


def _as_float32(array: NDArray[Any] | None) -> NDArray[Any] | None:
    if array is None or not (array.dtype.kind == "f" or array.dtype.name == "bfloat16"):
        return array
    return array.astype(np.float32)


def _as_int32(array: NDArray[Any] | None) -> NDArray[Any] | None:
    if array is None or array.dtype.kind not in "iu":
        return array
    # An offset that is out of range must stay so, not wrap around into a valid one.
    return np.asarray(array.astype(np.int64).clip(-1, _INT32_MAX), np.int32)


def _layout(array: NDArray[Any]) -> Layout:
    strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
    return Layout(array.ctypes.data, array.dtype.name, CPU, array.shape, strides)
