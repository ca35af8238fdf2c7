"""Everything that needs PyTorch. This file does not import it."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Imports a module on first use, even under torch.compile. An import statement would slow every call."""
    if name in ("calls", "flex", "function_calls", "sdpa"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
