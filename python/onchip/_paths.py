"""Where the package keeps its C library and the headers for it."""

from pathlib import Path

from onchip import _core

# In an editable installation, only the built files lie beside the extension.
_BUILT = Path(_core.__file__).parent


def get_include() -> str:
    """The folder that holds onchip/onchip.h and onchip/onchip.hpp, for a compiler's -I."""
    return str(_BUILT / "include")


def get_library() -> str:
    """The path of the shared library, for a linker."""
    return str(_BUILT / f"libonchip.so.{_core.VERSION.partition('.')[0]}")
