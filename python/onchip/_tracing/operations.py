"""PyTorch's operations, by name, in terms of the library's. Each takes a Builder and then PyTorch's own arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onchip._tracing.builder import BOOL, INTEGER, REAL, Builder, Value, kind_of_dtype
from onchip._tracing.errors import refuse

Operation = Callable[..., Any]


def _arithmetic(f: Builder, op: str, on_bools: str, a: Any, b: Any) -> Value:
    return f.logical(on_bools, a, b) if f.common_kind([a, b]) == BOOL else f.apply(op, a, b)


def _add(f: Builder, a: Any, other: Any, *, alpha: Any = None) -> Value:
    return _arithmetic(f, "add", "or", a, other if alpha is None else _multiply(f, other, alpha))


def _subtract(f: Builder, a: Any, other: Any, *, alpha: Any = None) -> Value:
    return f.apply("subtract", a, other if alpha is None else _multiply(f, other, alpha))


def _multiply(f: Builder, a: Any, other: Any) -> Value:
    return _arithmetic(f, "multiply", "and", a, other)


def _negate(f: Builder, a: Any) -> Value:
    return f.apply("multiply", a, -1)


def _floor_divide(f: Builder, a: Any, other: Any) -> Value:
    if f.common_kind([a, other]) == REAL:
        return f.real("floor", f.real("divide", a, other))
    return f.apply("floor_divide", a, other)


def _divide(f: Builder, a: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return f.real("divide", a, other)
    if rounding_mode == "floor":
        return _floor_divide(f, a, other)
    if rounding_mode != "trunc":
        refuse(ValueError, f"{f.name} has rounding_mode={rounding_mode!r}; expected None, 'floor' or 'trunc'")
    magnitude = _floor_divide(f, f.apply("abs", a), f.apply("abs", other))
    is_negative = f.logical("xor", f.compare("less", a, 0), f.compare("less", other, 0))
    return f.where(is_negative, _negate(f, magnitude), magnitude)


def _remainder(f: Builder, a: Any, other: Any) -> Value:
    if f.common_kind([a, other]) == REAL:
        return _subtract(f, a, _floor_divide(f, a, other), alpha=other)
    return f.apply("remainder", a, other)


def _power(f: Builder, a: Any, exponent: Any) -> Value:
    # A product is several times faster, and has bounds.
    if isinstance(exponent, (int, float)) and exponent == 2:
        return f.apply("multiply", a, a, least=f.kind(exponent))
    return f.apply("power", a, exponent)


def _extreme(op: str, on_bools: str) -> Operation:
    def extreme(f: Builder, a: Any, other: Any) -> Value:
        if isinstance(other, int):
            refuse(NotImplementedError, f"{f.name} takes a {op} along a dimension; against a number, use clamp")
        return _arithmetic(f, op, on_bools, a, other)

    return extreme


def _clamp(f: Builder, a: Any, min: Any = None, max: Any = None) -> Any:
    """On a bound, a real keeps its whole gradient, which a maximum would halve."""
    if min is not None:
        is_real = f.common_kind([a, min]) == REAL
        a = f.where(f.compare("less", a, min), min, a) if is_real else f.apply("maximum", a, min)
    if max is not None:
        is_real = f.common_kind([a, max]) == REAL
        a = f.where(f.compare("less", max, a), max, a) if is_real else f.apply("minimum", a, max)
    return a


def _bitwise(op: str, least: int = BOOL) -> Operation:
    def bitwise(f: Builder, *operands: Any) -> Value:
        if f.common_kind([*operands]) == REAL:
            refuse(ValueError, f"{f.name} applies bitwise {op} to a real number; expected bools or integers")
        return f.apply(op, *operands, least=least)

    return bitwise


def _rounding(of_real: Operation) -> Operation:
    return lambda f, a: of_real(f, a) if f.kind(a) == REAL else a


def _ceil(f: Builder, a: Any) -> Value:
    return _negate(f, f.real("floor", _negate(f, a)))


def _sign(f: Builder, a: Any) -> Value:
    return f.cast(f.apply("subtract", f.compare("less", 0, a), f.compare("less", a, 0)), f.kind(a))


def _relu(f: Builder, a: Any, inplace: bool = False) -> Value:
    return f.where(f.compare("less_equal", a, 0), 0, a)


def _softplus(f: Builder, a: Any) -> Value:
    return f.real("add", f.real("maximum", a, 0), f.real("log1p", f.real("exp", _negate(f, f.real("abs", a)))))


def _gelu(f: Builder, a: Any) -> Value:
    return f.real("multiply", f.real("multiply", a, 0.5), _add(f, f.real("erf", f.real("multiply", a, 0.5**0.5)), 1))


def _to(f: Builder, a: Any, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Value:
    """A device is ignored, as all of a function runs where the call does."""
    kind = f.kind(a)
    for target in (*targets, dtype):
        if isinstance(target, (torch.dtype, type)):
            kind = kind_of_dtype(target)
        elif isinstance(target, (Tensor, Value)):
            kind = f.kind(target)
    return f.cast(a, kind)


def _full_like(f: Builder, a: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    return f.cast(fill_value, f.kind(a) if dtype is None else kind_of_dtype(dtype))


def _new_full(f: Builder, a: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    if isinstance(size, int) or len(size) != 0:
        refuse(NotImplementedError, f"{f.name} makes a tensor of shape {size}; a function computes single values")
    return _full_like(f, a, fill_value, dtype=dtype)


def _index(f: Builder, source: Any, index: Any) -> Any:
    return f.index(source, [*index] if isinstance(index, tuple) else [index])


def _swapped(operation: Operation) -> Operation:
    return lambda f, a, other: operation(f, other, a)


def _with_op(method: Operation, op: Any) -> Operation:
    return lambda f, *operands: method(f, op, *operands)


def _cast_to(kind: int) -> Operation:
    return lambda f, a: f.cast(a, kind)


_less, _less_equal = _with_op(Builder.compare, "less"), _with_op(Builder.compare, "less_equal")
_shift_left, _shift_right = _bitwise("shift_left", INTEGER), _bitwise("shift_right", INTEGER)
_NATIVE = ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid", "sin", "cos", "erf")

# Keys list the names that share an operation, without the underscores of operators and in-place methods.
_BY_NAMES: dict[str, Operation] = {
    "add radd": _add,
    "sub subtract": _subtract,
    "rsub": _swapped(_subtract),
    "mul rmul multiply": _multiply,
    "div divide truediv true_divide": _divide,
    "rdiv rtruediv": _swapped(_divide),
    "floordiv floor_divide": _floor_divide,
    "rfloordiv": _swapped(_floor_divide),
    "mod remainder": _remainder,
    "rmod": _swapped(_remainder),
    "fmod": lambda f, a, other: _subtract(f, a, _divide(f, a, other, rounding_mode="trunc"), alpha=other),
    "pow": _power,
    "rpow": _swapped(_power),
    "neg negative": _negate,
    "abs absolute": _with_op(Builder.apply, "abs"),
    "sign sgn": _sign,
    "square": lambda f, a: f.apply("multiply", a, a),
    "reciprocal": lambda f, a: f.real("divide", 1, a),
    "min minimum": _extreme("minimum", "and"),
    "max maximum": _extreme("maximum", "or"),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda f, a, max: _clamp(f, a, None, max),
    "lt less": _less,
    "le less_equal": _less_equal,
    "gt greater": _swapped(_less),
    "ge greater_equal": _swapped(_less_equal),
    "eq": _with_op(Builder.compare, "equal"),
    "ne not_equal": lambda f, a, other: f.logical("not", f.compare("equal", a, other)),
    "isnan": lambda f, a: f.logical("not", f.compare("equal", a, a)),
    "isinf": lambda f, a: f.compare("equal", f.real("abs", a), math.inf),
    "isfinite": lambda f, a: f.compare("less", f.real("abs", a), math.inf),
    "invert bitwise_not": _bitwise("not"),
    **{f"{op} r{op} bitwise_{op}": _bitwise(op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": _with_op(Builder.logical, op) for op in ("not", "and", "or", "xor")},
    "lshift bitwise_left_shift": _shift_left,
    "rlshift": _swapped(_shift_left),
    "rshift bitwise_right_shift": _shift_right,
    "rrshift": _swapped(_shift_right),
    "where": lambda f, condition, input, other: f.where(condition, input, other),
    "where_method": lambda f, a, condition, other: f.where(condition, a, other),
    "masked_fill": lambda f, a, mask, value: f.where(mask, f.cast(value, f.kind(a)), a),
    "floor": _rounding(_with_op(Builder.real, "floor")),
    "round": _rounding(_with_op(Builder.real, "round")),
    "ceil": _rounding(_ceil),
    "trunc": _rounding(lambda f, a: f.where(f.compare("less", a, 0), _ceil(f, a), f.real("floor", a))),
    **{op: _with_op(Builder.real, op) for op in _NATIVE},
    "rsqrt": lambda f, a: f.real("divide", 1, f.real("sqrt", a)),
    "log10": lambda f, a: f.real("multiply", f.real("log2", a), math.log10(2)),
    "tan": lambda f, a: f.real("divide", f.real("sin", a), f.real("cos", a)),
    "relu": _relu,
    "softplus": _softplus,
    "log_sigmoid": lambda f, a: _negate(f, _softplus(f, _negate(f, a))),
    "silu": lambda f, a, inplace=False: f.real("multiply", a, f.real("sigmoid", a)),
    "gelu": _gelu,
    "to type_as": _to,
    "float double half bfloat16": _cast_to(REAL),
    "int long": _cast_to(INTEGER),
    "bool": _cast_to(BOOL),
    "pos positive clone contiguous": lambda f, a: a,
    "full_like new_tensor": _full_like,
    "zeros_like": lambda f, a, **options: _full_like(f, a, 0, **options),
    "ones_like": lambda f, a, **options: _full_like(f, a, 1, **options),
    "new_full": _new_full,
    "new_zeros": lambda f, a, size, **options: _new_full(f, a, size, 0, **options),
    "new_ones": lambda f, a, size, **options: _new_full(f, a, size, 1, **options),
    "getitem": _index,
}
_BY_NAME = {name: operation for names, operation in _BY_NAMES.items() for name in names.split()}

# Python asks for these when it branches on a tensor or converts it.
CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__")
IN_PLACE = {spelling: operation for name, operation in _BY_NAME.items() for spelling in (f"{name}_", f"__i{name}__")}
OPERATIONS = {
    spelling: operation
    for name, operation in _BY_NAME.items()
    for spelling in (name, f"__{name}__")
    if spelling not in CONVERSIONS
} | IN_PLACE
