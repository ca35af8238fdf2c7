"""Reads the small JSON files that `explain` takes."""

import json
import os
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]

MOST_BYTES = 16 << 20


def read_object(path: FilePath) -> dict[str, Any]:
    """In UTF-8, -16 or -32, with or without a byte-order mark."""
    name = os.fspath(path)
    if not Path(path).exists():
        raise FileNotFoundError(f"{name}: no such file")
    with open(path, "rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{name} is larger than {MOST_BYTES >> 20} MiB; expected a small JSON file")
    try:
        # Only numbers and ASCII names are used, so text in a legacy encoding does no harm.
        found = json.loads(content.decode(json.detect_encoding(content), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{name} holds a JSON {type(found).__name__}; expected an object")
    return found
