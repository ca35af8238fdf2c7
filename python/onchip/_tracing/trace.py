"""Runs a function once on placeholders, and records what PyTorch is asked to do with them."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onchip._arguments import Form
from onchip._torch import internals
from onchip._tracing.builder import BOOL, INTEGER, REAL, Builder, Subtensor, Value
from onchip._tracing.errors import refuse
from onchip._tracing.operations import CONVERSIONS, IN_PLACE, OPERATIONS

_DTYPES = {BOOL: torch.bool, INTEGER: torch.int64, REAL: torch.float32}
# A placeholder has the right answer to these.
_ATTRIBUTES = ("dtype", "device", "is_cuda", "is_floating_point")


def trace_score(function: Any, device: torch.device, row: str = "row") -> Form:
    """`row` is the operation that gives the function its fourth argument."""
    builder, result = _trace("score_mod", function, ("score", "batch", "head", row, "key"), device)
    return builder.finish(builder.cast(result, REAL), device)


def trace_mask(function: Any, device: torch.device, row: str = "row") -> Form:
    builder, result = _trace("mask_mod", function, ("batch", "head", row, "key"), device)
    if builder.kind(result) != BOOL:
        raise TypeError("mask_mod returns a number; expected a bool, such as a comparison gives")
    return builder.finish(builder.cast(result, BOOL), device)


def device_of_mask(function: Any) -> torch.device:
    """Where its captured tensors are. Single numbers on the CPU may stand beside those of any device."""
    cpu = torch.device("cpu")
    builder, _ = _trace("mask_mod", function, ("batch", "head", "row", "key"), cpu)
    elsewhere = [tensor.device for tensor in builder.tensors if not tensor.is_cpu]
    return elsewhere[0] if elsewhere else cpu


def _trace(name: str, function: Any, arguments: tuple[str, ...], device: torch.device) -> tuple[Builder, Any]:
    """torch.compile must follow all of the function or none: after a graph break it would inspect the placeholders."""
    if not torch.compiler.is_compiling():
        if not callable(function):
            raise TypeError(f"{name} is a {type(function).__name__}; expected a function of ({', '.join(arguments)})")
        return internals.hidden_from_compiler(_run)(name, function, arguments, device)
    # A graph break in a loop makes it give up this whole frame, which then takes the branch above.
    for _ in range(1):
        traced = _run(name, function, arguments, device)
    return traced


def _run(name: str, function: Any, arguments: tuple[str, ...], device: torch.device) -> tuple[Builder, Any]:
    recorder = _Recorder(Builder(name), device)
    placeholders = [recorder.placeholder(Value(REAL if op == "score" else INTEGER, -1, op)) for op in arguments]
    with recorder:
        result = function(*placeholders)
    if not isinstance(result, (Tensor, bool, int, float)):
        raise TypeError(f"{name} returns a {type(result).__name__}; expected a single value")
    return recorder.builder, recorder.meaning(result)


class _Recorder(TorchFunctionMode):
    """An operation on no placeholder runs as usual, so a function may compute with whole captured tensors."""

    def __init__(self, builder: Builder, device: torch.device) -> None:
        super().__init__()
        self.builder, self.device = builder, device
        self.meanings: dict[Tensor, Value | Subtensor] = {}

    def placeholder(self, meaning: Any) -> Tensor:
        """It has no elements, so a tensor that is derived from it unseen cannot pass for a captured value."""
        tensor = torch.empty(0, dtype=_DTYPES[self.builder.kind(meaning)], device=self.device)
        self.meanings[tensor] = meaning
        return tensor

    def meaning(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple([self.meaning(part) for part in argument])
        return self.meanings[argument] if isinstance(argument, Tensor) and argument in self.meanings else argument

    def is_traced(self, argument: Any) -> bool:
        if isinstance(argument, slice):
            argument = (argument.start, argument.stop, argument.step)
        if isinstance(argument, (tuple, list)):
            return True in [self.is_traced(part) for part in argument]
        return isinstance(argument, Tensor) and argument in self.meanings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_traced([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        name = func.__name__
        if name == "__get__":
            name = func.__self__.__name__
        if name in _ATTRIBUTES:
            return func(*args, **kwargs)
        if name == "where" and func is not torch.where:
            name = "where_method"
        result = self._record(name, self.meaning(tuple(args)), {key: self.meaning(x) for key, x in kwargs.items()})
        if name not in IN_PLACE and not kwargs.get("inplace", False):
            return self.placeholder(result)
        self.meanings[args[0]] = result
        return args[0]

    def _record(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self.builder.name
        if name in CONVERSIONS:
            refuse(
                NotImplementedError,
                f"{function} needs a traced value in Python ({name}), as `if`, `and`, `min()`, `math` and the index "
                "of a list do; use torch.where, &, |, PyTorch's functions, or a tensor in place of the list",
            )
        if name not in OPERATIONS:
            refuse(NotImplementedError, f"{function} uses `{name}`, which onchip cannot trace")
        try:
            return OPERATIONS[name](self.builder, *args, **kwargs)
        except TypeError:  # arguments that only PyTorch's own operation takes
            given = f"{len(args)} arguments" + "".join([f" and {keyword}=" for keyword in kwargs])
            refuse(NotImplementedError, f"{function} uses `{name}` with {given}, which onchip cannot trace")
