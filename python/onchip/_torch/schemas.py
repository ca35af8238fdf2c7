"""The arguments of the operators, derived from onchip._arguments: tensors by position, then options by keyword."""

from collections.abc import Mapping
from typing import Any, get_type_hints

from numpy import ndarray
from torch import Tensor

from onchip._arguments import AppendOptions, PagedOptions
from onchip._scalars import flag, require_integer, require_number

_SCHEMA_TYPES = {
    bool: "bool",
    int | None: "SymInt?",
    float | None: "float?",
    str | None: "str?",
    tuple[int, ...] | None: "SymInt[]?",
}
_OPTION_TYPES = {
    name: _SCHEMA_TYPES[hint] for kind in (PagedOptions, AppendOptions) for name, hint in get_type_hints(kind).items()
}


def tensors(fields: Any) -> str:
    return ", ".join(f"Tensor? {name}" for name in fields._fields)


def options(kind: type) -> str:
    declared = ((name, _OPTION_TYPES[name]) for name in get_type_hints(kind))
    return ", ".join(["*", *(f"{of} {name}={False if of == 'bool' else None}" for name, of in declared)])


def for_operator(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the types of options, which an operator would coerce, and leaves out those that are None."""
    checked = {}
    for name, value in given.items():
        if _OPTION_TYPES[name] == "bool":
            value = flag(value, name)
        # Reading a hint from a tensor would synchronise and break the graph, which costs more than the hint saves.
        elif value is None or (isinstance(value, Tensor) and name in ("max_seqlen_q", "max_seqlen_k")):
            continue
        elif isinstance(value, Tensor) and value.requires_grad:
            raise TypeError(f"{name} is a tensor that requires grad; expected a number, as it gets no gradient")
        elif isinstance(value, (Tensor, ndarray)):  # torch.compile turns a NumPy scalar into an array
            value = value.item()
        if _OPTION_TYPES[name] == "float?":
            require_number(value, name)
        elif _OPTION_TYPES[name] == "SymInt?":
            require_integer(value, name)
        checked[name] = value
    return checked
