"""Other libraries' interfaces, computed by onchip."""

from onchip.compat._install import install

__all__ = ["install"]
