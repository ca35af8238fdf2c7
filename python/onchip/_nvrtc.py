"""Tells the library where pip puts NVRTC, which is on no path that the dynamic loader searches."""

import os
import sys

from onchip import _core

_PIP_DIRECTORIES = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")


def announce_pip_directories() -> None:
    for root in sys.path:
        # The empty entry is the working directory, which is no place to load a shared library from.
        if not isinstance(root, str) or not root:
            continue
        for directory in _PIP_DIRECTORIES:
            path = os.path.join(root, directory)
            if os.path.isdir(path):
                _core.add_nvrtc_directory(os.fsencode(os.path.abspath(path)))
