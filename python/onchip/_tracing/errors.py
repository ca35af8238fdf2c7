"""Errors that point to the line of the user's function."""

import os
import traceback
from typing import NoReturn

import torch

_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)


def refuse(kind: type[Exception], message: str) -> NoReturn:
    """`kind` must not be TypeError, which PyTorch's operators turn into NotImplemented."""
    # The compiler has no stack to show. It names the line itself, or leaves the call to Python.
    frames = [] if torch.compiler.is_compiling() else traceback.extract_stack()
    for frame in reversed(frames):
        if not frame.filename.startswith(_LIBRARIES):
            raise kind(f'{message}\n  File "{frame.filename}", line {frame.lineno}: {frame.line}')
    raise kind(message)
