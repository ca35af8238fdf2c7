"""Presents fa2 and fa3 under FlashAttention's names, as modules and as installed distributions."""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_MODULES = {
    "flash_attn": "onchip.compat.fa2",
    "flash_attn.flash_attn_interface": "onchip.compat.fa2",
    "flash_attn.bert_padding": "onchip.compat.bert_padding",
    "flash_attn_interface": "onchip.compat.fa3",
}
_DISTRIBUTIONS = {"flash-attn": "flash_attn", "flash-attn-3": "flash_attn_interface"}


def install() -> None:
    """Makes `import flash_attn` and `import flash_attn_interface` give onchip's versions, in this process.

    Nothing is written to disk. An installed FlashAttention is hidden, and must not have been imported yet.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    for name in _MODULES:
        if sys.modules.get(name) is not None:
            raise RuntimeError(f"{name} is imported already; call onchip.compat.install() before anything imports it")
    sys.modules.update({name: _alias(name, importlib.import_module(source)) for name, source in _MODULES.items()})
    for name in _MODULES:
        package, _, child = name.rpartition(".")
        if package:
            setattr(sys.modules[package], child, sys.modules[name])
    sys.meta_path.insert(0, _Finder())
    _tell_transformers()


def _alias(name: str, source: ModuleType) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(vars(source))
    module.__name__, module.__spec__ = name, ModuleSpec(name, None, is_package=name == "flash_attn")
    module.__package__ = module.__spec__.parent
    if name == "flash_attn":
        module.__path__ = []
    return module


def _tell_transformers() -> None:
    """transformers lists the installed distributions at import, and caches whether FlashAttention is among them."""
    lookups = vars(sys.modules.get("transformers.utils.import_utils", ModuleType("absent")))
    for distribution, module in _DISTRIBUTIONS.items():
        lookups.get("PACKAGE_DISTRIBUTION_MAPPING", {})[module] = [distribution]
    for name, function in lookups.items():
        if name.startswith("is_flash_attn") and hasattr(function, "cache_clear"):
            function.cache_clear()


class _Distribution(Distribution):
    def __init__(self, name: str, module: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {sys.modules[module].__version__}\n"
        self._texts = {"METADATA": metadata + "Summary: Provided by onchip.compat\n", "top_level.txt": module}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


class _Finder(DistributionFinder):
    def find_spec(self, *arguments: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = getattr(context, "name", None)
        for name, module in _DISTRIBUTIONS.items():
            if wanted is None or re.sub(r"[-_.]+", "-", wanted).lower() == name:
                yield _Distribution(name, module)
