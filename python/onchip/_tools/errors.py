"""Failures that end a command with a message instead of a traceback."""

import importlib.util


class CommandError(Exception):
    """The command cannot do what was asked; the message says why."""


# The library and PyTorch raise the others for bad arguments, a missing driver or too little memory.
EXPECTED_ERRORS = (CommandError, ValueError, TypeError, RuntimeError, OSError, MemoryError)


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(module: str, *, extra: str, purpose: str) -> None:
    if not is_installed(module):
        raise CommandError(
            f"{purpose} needs {module}: pip install {module}, or install onchip with its '{extra}' extra"
        )
