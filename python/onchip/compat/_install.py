"""Presents fa2, fa3 and fa4 under FlashAttention's names, as modules and as installed distributions."""

import importlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

# Each name with the module of onchip.compat that it stands for; None is an empty package.
_REPLACED = {
    "flash_attn": "fa2",
    "flash_attn.flash_attn_interface": "fa2",
    "flash_attn.bert_padding": "bert_padding",
    "flash_attn.cute": "fa4",
    "flash_attn_interface": "fa3",
    "flash_attn_3": None,
    "flash_attn_3.flash_attn_interface": "fa3",
}
# Only where FlashAttention is not installed: its rotary kernels are faster, and its own modules import the rest.
_SUPPLIED = {
    "flash_attn.cute.interface": "fa4",
    "flash_attn.layers": None,
    "flash_attn.layers.rotary": "rotary",
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.rotary": "rotary",
}
_SOURCES = _REPLACED | _SUPPLIED
# Each with the module that has its version, and its top-level names.
_DISTRIBUTIONS = {
    "flash-attn": ("fa2", ["flash_attn"]),
    "flash-attn-3": ("fa3", ["flash_attn_interface", "flash_attn_3"]),
    "flash-attn-4": ("fa4", ["flash_attn"]),
}


def install() -> None:
    """Makes FlashAttention's attention functions onchip's, under its module names, in this process.

    Nothing is written to disk. An installed FlashAttention keeps its other modules, and must not have been imported.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    for name in _REPLACED:
        if sys.modules.get(name) is not None:
            raise RuntimeError(f"{name} is imported already; call onchip.compat.install() before anything imports it")
    # Before the finder is in place: importing PyTorch lists the distributions, whose versions are in these modules.
    for source, _ in _DISTRIBUTIONS.values():
        _source(source)
    sys.meta_path.insert(0, _Finder())
    for name in _REPLACED:
        sys.modules.pop(name, None)  # None there would block the import
        importlib.import_module(name)
    _tell_transformers()


def _source(name: str) -> ModuleType:
    return importlib.import_module(f"onchip.compat.{name}")


def _tell_transformers() -> None:
    """transformers caches the installed distributions, and whether FlashAttention is among them."""
    lookups = vars(sys.modules.get("transformers.utils.import_utils", ModuleType("absent")))
    for distribution, (_, modules) in _DISTRIBUTIONS.items():
        for module in modules:
            lookups.get("PACKAGE_DISTRIBUTION_MAPPING", {}).setdefault(module, []).append(distribution)
    for name, function in lookups.items():
        if name.startswith(("is_flash_attn", "_package_distribution")) and hasattr(function, "cache_clear"):
            function.cache_clear()


class _Distribution(Distribution):
    def __init__(self, name: str, source: str, modules: Sequence[str]) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {_source(source).__version__}\n"
        self._texts = {"METADATA": metadata + "Summary: Provided by onchip.compat\n"}
        self._texts["top_level.txt"] = "\n".join(modules)

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


class _Finder(DistributionFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in _SOURCES:
            return None
        installed = PathFinder.find_spec(name, path)
        if installed is not None and name in _SUPPLIED:
            return installed
        spec = ModuleSpec(name, self)
        if any(other.startswith(f"{name}.") for other in _SOURCES):
            spec.submodule_search_locations = list((installed and installed.submodule_search_locations) or ())
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if source := _SOURCES[module.__name__]:
            own = {name: value for name, value in vars(module).items() if name != "__doc__"}
            vars(module).update(vars(_source(source)) | own)

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = getattr(context, "name", None)
        for name, (source, modules) in _DISTRIBUTIONS.items():
            if wanted is None or re.sub(r"[-_.]+", "-", wanted).lower() == name:
                yield _Distribution(name, source, modules)
