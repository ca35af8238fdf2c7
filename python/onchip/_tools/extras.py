"""The packages that only some commands need."""

from importlib.util import find_spec


def require(module: str, *, extra: str, purpose: str) -> None:
    if not find_spec(module):
        raise RuntimeError(
            f"{purpose} needs {module}: pip install {module}, or install onchip with its '{extra}' extra"
        )
