"""Tells the library where pip puts NVRTC, because the dynamic loader does not search there."""

import os
import sys

from onchip import _core

_PIP_DIRECTORIES = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")


def announce_pip_directories() -> None:
    for root in sys.path:
        # The empty entry is the working directory, from which it is unsafe to load a shared library.
        if not isinstance(root, str) or not root:
            continue
        for directory in _PIP_DIRECTORIES:
            path = os.path.join(root, directory)
            if os.path.isdir(path):
                _core.add_nvrtc_directory(os.fsencode(os.path.abspath(path)))
