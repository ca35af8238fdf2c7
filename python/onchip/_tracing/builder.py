"""Writes the nodes of an onchip_function, with PyTorch's rules for mixing types."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from onchip import _core
from onchip._arguments import Form
from onchip._tracing.errors import refuse

# The values of onchip_value_type. Mixed operands take the largest.
BOOL, INTEGER, REAL = 1, 2, 3
# In the order of onchip_op.
_OPS = """score batch head row position key number load cast where less less_equal equal not and or xor
    abs add subtract multiply minimum maximum power floor_divide remainder shift_left shift_right
    divide floor round sqrt exp exp2 expm1 log log2 log1p tanh sigmoid sin cos erf"""
OP_CODES = {name: code for code, name in enumerate(_OPS.split(), 1)}
MAX_RANK = 4
NODE_WORDS = 3 + MAX_RANK
_MAX_NODES, _MAX_TENSORS = _core.MAX_FUNCTION_NODES, _core.MAX_FUNCTION_TENSORS
_READ_AS_THEY_ARE = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float16, torch.bfloat16)


class Value:
    """A node. That of an argument is written when it is first used."""

    def __init__(self, kind: int, place: int, argument: str = "") -> None:
        self.kind, self.place, self.argument = kind, place, argument


class Subtensor:
    """A captured tensor that has only its first indices, as `table[head]` in `table[head][key]`."""

    def __init__(self, tensor: Tensor, indices: list[Value]) -> None:
        self.tensor, self.indices = tensor, indices


def kind_of_dtype(dtype: torch.dtype | type) -> int:
    if not isinstance(dtype, torch.dtype):
        dtype = torch.empty(0, dtype=cast(Any, dtype)).dtype  # PyTorch takes Python's own types too
    if dtype.is_complex:
        refuse(NotImplementedError, f"a score or mask function cannot use {dtype}")
    return REAL if dtype.is_floating_point else BOOL if dtype == torch.bool else INTEGER


class Builder:
    """Its methods take Values, numbers and captured tensors with no dimensions."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.words: list[int] = []
        self.integers: list[int] = []
        self.reals: list[Any] = []  # floats, or their symbols
        self.tensors: list[Tensor] = []
        self.slots: dict[Tensor, int] = {}

    def finish(self, result: Value, device: torch.device) -> Form:
        end = (self._place(result) + 1) * NODE_WORDS
        return Form(self.words[:end], self.integers, self.reals, [_loadable(x, device) for x in self.tensors])

    def node(self, op: str, kind: int, operands: list[Value], slot: int = 0) -> Value:
        places = [self._place(operand) for operand in operands]
        place = len(self.words) // NODE_WORDS
        if place == _MAX_NODES:
            refuse(ValueError, f"{self.name} has more than {_MAX_NODES} operations and numbers, which is the limit")
        self.words.extend([OP_CODES[op], kind, slot, *places] + [0] * (MAX_RANK - len(places)))
        return Value(kind, place)

    def kind(self, operand: Any) -> int:
        if isinstance(operand, Value):
            return operand.kind
        if isinstance(operand, Tensor):
            return kind_of_dtype(operand.dtype)
        if isinstance(operand, Subtensor):
            return kind_of_dtype(operand.tensor.dtype)
        if isinstance(operand, (bool, np.bool_)):
            return BOOL
        if isinstance(operand, (int, np.integer, torch.SymInt)):
            return INTEGER
        if not isinstance(operand, (float, np.floating, torch.SymFloat)):
            refuse(ValueError, f"{self.name} computes with a {type(operand).__name__}; expected a number or a tensor")
        return REAL

    def common_kind(self, operands: list[Any], least: int = BOOL) -> int:
        return max([least] + [self.kind(operand) for operand in operands])

    def cast(self, operand: Any, kind: int) -> Value:
        if isinstance(operand, Tensor):
            operand = Subtensor(operand, [])
        if isinstance(operand, Subtensor):
            operand = self._load(operand)
        if not isinstance(operand, Value):
            operand = self._number(operand, max(self.kind(operand), kind))
        return operand if operand.kind == kind else self.node("cast", kind, [operand])

    def apply(self, op: str, *operands: Any, least: int = INTEGER) -> Value:
        kind = self.common_kind([*operands], least)
        return self.node(op, kind, [self.cast(operand, kind) for operand in operands])

    def real(self, op: str, *operands: Any) -> Value:
        return self.apply(op, *operands, least=REAL)

    def logical(self, op: str, *operands: Any) -> Value:
        return self.node(op, BOOL, [self.cast(operand, BOOL) for operand in operands])

    def compare(self, op: str, left: Any, right: Any) -> Value:
        kind = self.common_kind([left, right], INTEGER)
        return self.node(op, BOOL, [self.cast(left, kind), self.cast(right, kind)])

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Value:
        if self.kind(condition) != BOOL:
            refuse(ValueError, f"{self.name} chooses by a number; expected a bool, such as a comparison gives")
        kind = self.common_kind([if_true, if_false])
        return self.node(
            "where", kind, [self.cast(condition, BOOL), self.cast(if_true, kind), self.cast(if_false, kind)]
        )

    def index(self, source: Any, indices: list[Any]) -> Value | Subtensor:
        part = Subtensor(source, []) if isinstance(source, Tensor) else source
        if not isinstance(part, Subtensor):
            refuse(ValueError, f"{self.name} indexes a single value; only captured tensors have dimensions")
        for index in indices:
            if not isinstance(index, (Value, Subtensor, Tensor, int, np.integer, torch.SymInt)):
                refuse(NotImplementedError, f"{self.name} indexes with {index!r}; give an integer for each dimension")
            if self.kind(index) != INTEGER:
                refuse(ValueError, f"{self.name} indexes with a bool or a real number; expected an integer")
        part = Subtensor(part.tensor, part.indices + [self.cast(index, INTEGER) for index in indices])
        return part if len(part.indices) < part.tensor.dim() else self._load(part)

    def _load(self, part: Subtensor) -> Value:
        tensor, count = part.tensor, len(part.indices)
        if count != tensor.dim():
            given = f"a tensor of shape {list(tensor.shape)} with {count} indices"
            refuse(ValueError, f"{self.name} uses {given}; expected one for each dimension")
        if count > MAX_RANK:
            refuse(ValueError, f"{self.name} indexes a tensor of {count} dimensions; the limit is {MAX_RANK}")
        if tensor not in self.slots:
            if len(self.tensors) == _MAX_TENSORS:
                refuse(ValueError, f"{self.name} captures more than {_MAX_TENSORS} tensors, which is the limit")
            self.slots[tensor] = len(self.tensors)
            self.tensors.append(tensor)
        return self.node("load", kind_of_dtype(tensor.dtype), part.indices, self.slots[tensor])

    def _number(self, number: Any, kind: int) -> Value:
        """Equal numbers get slots of their own, so that the nodes do not depend on any value."""
        if kind == REAL:
            self.reals.append(number if isinstance(number, torch.SymFloat) else float(number))
            return self.node("number", kind, [], len(self.reals) - 1)
        if isinstance(number, (bool, np.bool_, np.integer)):
            number = int(number)
        if not -(2**63) <= number < 2**63:
            refuse(ValueError, f"{self.name} uses the integer {number}; expected one that fits int64")
        self.integers.append(number)
        return self.node("number", kind, [], len(self.integers) - 1)

    def _place(self, value: Value) -> int:
        if value.place < 0:
            value.place = self.node(value.argument, value.kind, []).place
        return value.place


def _loadable(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.dim() == 0 and tensor.device != device:  # PyTorch too lets these mix with any device
        # A product takes a number from the host without a copy, which would wait and could not be captured in a graph.
        tensor = torch.ones((), dtype=tensor.dtype, device=device) * tensor if tensor.is_cpu else tensor.to(device)
    if tensor.dtype in _READ_AS_THEY_ARE:
        return tensor
    return tensor.float() if tensor.dtype.is_floating_point else tensor.long()
