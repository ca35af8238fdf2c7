"""Importing onchip first must not bring in system libraries that are too old for a PyTorch imported later."""

import subprocess

import pytest

from onchip import _core
from processes import run_python


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_interpreters_library_path_stays_in_force():
    """With a RUNPATH, the loader would ignore the RPATH by which conda's Python finds its environment's libraries."""
    tags = output_of("readelf", "--dynamic", _core.__file__)
    assert "(RPATH)" in tags
    assert "(RUNPATH)" not in tags


def test_a_later_library_gets_the_libstdcxx_that_it_needs(tmp_path):
    if "/" not in output_of("c++", "-print-file-name=libstdc++.a"):
        pytest.skip("this toolchain has no static libstdc++")
    (tmp_path / "new.c").write_text("int from_the_future(void) { return 7; }")
    (tmp_path / "new.map").write_text("GLIBCXX_9.9 { global: from_the_future; };")
    (tmp_path / "user.c").write_text("int from_the_future(void); int use(void) { return from_the_future(); }")
    new, user = tmp_path / "libstdc++.so.6", tmp_path / "libuser.so"
    flags = f"-Wl,-soname,{new.name},--version-script,{tmp_path}/new.map"
    output_of("cc", "-shared", "-fPIC", tmp_path / "new.c", flags, "-o", new)
    output_of("cc", "-shared", "-fPIC", tmp_path / "user.c", new, "-Wl,-rpath,$ORIGIN", "-o", user)
    script = f"import ctypes; ctypes.CDLL({_core.__file__!r}); print(ctypes.CDLL({str(user)!r}).use())"
    assert run_python("-c", script) == "7\n"
