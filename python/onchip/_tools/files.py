"""Reads the tools' small JSON files, and writes results without ever leaving half a file."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from secrets import token_hex
from typing import Any

FilePath = str | os.PathLike[str]

MOST_BYTES = 16 << 20


def read_object(path: FilePath) -> dict[str, Any]:
    name = os.fspath(path)
    if not Path(path).exists():
        raise FileNotFoundError(f"{name}: no such file")
    with open(path, "rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{name} is larger than {MOST_BYTES >> 20} MiB; expected a small JSON file")
    try:
        found = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{name} holds a JSON {type(found).__name__}; expected an object")
    return found


class OutputFile:
    """A file that a command will write. Whatever would stop that is found on construction, before the work."""

    def __init__(self, path: Path, *, force: bool, inputs: Iterable[Path | None] = ()) -> None:
        self.path, self._may_replace = path, force
        # A pipe or a device, such as /dev/stdout, holds nothing to lose and cannot be renamed over.
        self.is_stream = path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: expected a file in a folder that exists")
        if self.is_stream:
            return
        if path.exists() and any(source and source.exists() and source.samefile(path) for source in inputs):
            raise ValueError(f"{path} is the input; name another file for the output")
        if path.exists() and not force:
            raise FileExistsError(f"{path} exists; replace it with --force, or name another file")
        if not os.access(path.resolve().parent, os.W_OK):
            raise PermissionError(f"cannot write {path}: its folder is read-only")

    def write(self, contents: bytes) -> None:
        """A failure leaves what was there. A later write replaces an earlier one."""
        if self.is_stream:
            with self.path.open("ab") as stream:
                stream.write(contents)
            return
        target = self.path.resolve()  # so that a symbolic link stays one
        draft = target.with_name(f".onchip-{token_hex(8)}.tmp")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            if not self._may_replace:
                target.touch(exist_ok=False)  # it may have appeared during the work
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        self._may_replace = True
