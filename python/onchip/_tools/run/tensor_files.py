"""Reads a safetensors file as NumPy arrays."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from onchip._tools.run.names import suggested_by

Arrays = dict[str, NDArray[Any]]

REQUIRED = ("q", "k", "v")
OPTIONAL = ("cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "sinks", "mask", "bias")
READABLE_TYPES = ("BF16", "F16", "F32", "F64", "I32", "I64", "BOOL")


def read_inputs(path: Path, ignored: Collection[str]) -> tuple[Arrays, dict[str, str], list[str]]:
    """The tensors that attention takes, the metadata, and the names of the other tensors."""
    if not path.is_file():
        raise ValueError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    try:
        with safe_open(path, framework="numpy") as file:
            names = list(file.keys())
            if not set(names) >= set(REQUIRED):
                held = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
                raise ValueError(f"{path} must hold tensors named q, k and v; it holds: {held or 'none'}")
            used = [*REQUIRED, *(name for name in OPTIONAL if name in names and name not in ignored)]
            for name in used:
                if (dtype := file.get_slice(name).get_dtype()) not in READABLE_TYPES:
                    raise ValueError(f"{name} in {path} is {dtype}; expected one of {', '.join(READABLE_TYPES)}")
            unused = [name for name in names if name not in used]
            for name in unused:
                if name not in ignored and suggested_by(name):
                    raise ValueError(
                        f"{path} holds a tensor named '{name}', which may change the result. Besides q, k and v, "
                        f"onchip reads {', '.join(OPTIONAL)}: save it as one of those, or pass --ignore {name}"
                    )
            return {name: file.get_tensor(name) for name in used}, file.metadata() or {}, unused
    except SafetensorError as error:
        raise ValueError(f"{path} is not a valid safetensors file: {error}") from error
