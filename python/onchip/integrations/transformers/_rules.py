"""Reads the rules of a mask function, by calling it on symbols in place of indices.

Its closures would tell the same, but torch.compile cannot look into those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import causal_mask_function

MaskFunction = Callable[..., Tensor]

_ALWAYS, _CAUSAL = "ge(q,0)", "le(k,q)"


class Rules(NamedTuple):
    """A mask function that is the intersection of these, and nothing else."""

    causal: bool
    window: tuple[int, int] | None
    chunk: int | None
    packed: bool


def recognise(mask_function: MaskFunction, size: int | None) -> Rules | None:
    """`size` is that of the window or the chunks. Gives None unless every rule is a known one."""
    if mask_function is causal_mask_function:
        return Rules(True, None, None, False)
    symbols = _Symbols()
    b, h, q, k = [symbols.new([name]) for name in "bhqk"]
    with symbols:
        # PyTorch's releases differ in how a compiled abs is written down.
        result, distance = mask_function(b, h, q, k), abs(q - k)
    terms, tables = symbols.terms(result), [f"table{number}" for number in range(len(symbols.tables))]
    sequences = [table for table in tables if _same_sequence(table) in terms]
    packed = len(sequences) == 1
    if packed:
        terms = [term for term in terms if term != _same_sequence(sequences[0])]
        # transformers may give the other rules position_ids, which count up by one within a sequence.
        if tables[0] != sequences[0]:
            terms = [term.replace("getitem(table0,b,q)", "q").replace("getitem(table0,b,k)", "k") for term in terms]
    terms = [term for term in terms if term != _ALWAYS]
    causal = _CAUSAL in terms
    terms = [term for term in terms if term != _CAUSAL]
    if not terms:
        return Rules(causal, None, None, packed)
    if size is None or len(terms) > 1:
        return None
    if causal and terms[0] == f"gt(k,sub(q,{size}))":
        return Rules(causal, (size - 1, 0), None, packed)
    if not causal and terms[0] == f"le({symbols.text([distance])},{size})":
        return Rules(causal, (size, size), None, packed)
    if causal and terms[0] in [_same_chunk(table, size) for table in tables]:
        return Rules(causal, None, size, packed)
    return None


def _same_sequence(table: str) -> str:
    return f"eq(getitem({table},b,q),getitem({table},b,k))"


def _same_chunk(padding: str, size: int) -> str:
    return f"eq(floordiv(sub(k,getitem({padding},b)),{size}),floordiv(sub(q,getitem({padding},b)),{size}))"


class _Symbols(TorchFunctionMode):
    """Writes each operation down in place of running it. A condition is the list of terms that must all hold.

    A symbol is an empty tensor whose last side numbers its entry, because torch.compile knows shapes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[list[str]] = []
        self.tables: list[Tensor] = []  # the real tensors that the function reads

    def new(self, terms: list[str]) -> Tensor:
        self.entries.append(terms)
        return torch.empty(0, 0, len(self.entries), device="cpu")

    def terms(self, value: Any) -> list[str]:
        if isinstance(value, Tensor) and value.ndim == 3 and value.shape[0] == 0:
            return self.entries[value.shape[2] - 1]
        if isinstance(value, Tensor):
            if True not in [table is value for table in self.tables]:
                self.tables.append(value)
            return [f"table{[table is value for table in self.tables].index(True)}"]
        if isinstance(value, tuple):
            return [self.text(value)]
        return [f"{value}" if isinstance(value, int) else "?"]

    def text(self, values: Any) -> str:
        return ",".join(["&".join(self.terms(value)) for value in values])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.replace("_", "").replace("floordivide", "floordiv")
        if name == "get":  # an attribute, such as the device
            return func(*args)
        if name == "to":
            return args[0]
        if name == "newones":
            return self.new([])
        if name == "and":
            return self.new(self.terms(args[0]) + self.terms(args[1]))
        return self.new([f"{name}({self.text(args)})"])
