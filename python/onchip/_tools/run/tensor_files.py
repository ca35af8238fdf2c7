"""Reads and writes safetensors files as NumPy arrays."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from onchip._tools.errors import CommandError

Arrays = dict[str, NDArray[Any]]

REQUIRED = ("q", "k", "v")
OPTIONAL = ("cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "sinks")
READABLE_TYPES = ("BF16", "F16", "F32", "F64", "I32", "I64")


def read_inputs(path: Path) -> tuple[Arrays, dict[str, str], list[str]]:
    """The tensors that attention takes, the metadata, and the names of the other tensors."""
    if not path.is_file():
        raise CommandError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    try:
        with safe_open(path, framework="numpy") as file:
            names = list(file.keys())
            if not set(names) >= set(REQUIRED):
                held = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
                raise CommandError(f"{path} must hold tensors named q, k and v; it holds: {held or 'none'}")
            used = [name for name in (*REQUIRED, *OPTIONAL) if name in names]
            for name in used:
                if (dtype := file.get_slice(name).get_dtype()) not in READABLE_TYPES:
                    raise CommandError(f"{name} in {path} is {dtype}; expected one of {', '.join(READABLE_TYPES)}")
            unused = [name for name in names if name not in used]
            return {name: file.get_tensor(name) for name in used}, file.metadata() or {}, unused
    except SafetensorError as error:
        raise CommandError(f"{path} is not a valid safetensors file: {error}") from error


def check_writable(path: Path, *, source: Path, force: bool) -> None:
    if path.exists() and path.samefile(source):
        raise CommandError(f"the output {path} is the input file; name another with --output")
    if path.is_dir() or not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: expected a file in a folder that exists")
    if path.exists() and not force:
        raise CommandError(f"{path} exists; replace it with --force, or name another with --output")


def write(path: Path, arrays: Arrays, *, force: bool) -> None:
    contents = save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    with path.open("wb" if force else "xb") as file:
        file.write(contents)
