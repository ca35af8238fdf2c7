"""Latencies of a fresh process. Run these alone: pytest -m timing -s"""

import json
import os
from pathlib import Path

import pytest

from processes import run_python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timing,
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself: run without -n"),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The figures of a process with an empty kernel cache, and of the next one."""
    script, cache = Path(__file__).parents[1] / "support/measure_latency.py", str(tmp_path_factory.mktemp("kernels"))
    # The driver keeps a cache of its own, in which NVRTC would find earlier runs' work.
    return [json.loads(run_python(script, "--fresh", ONCHIP_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")) for _ in range(2)]


def test_first_call_compiles_quickly(runs):
    print(f"first call, compiling: {runs[0]['first_call']:.2f} s")
    assert runs[0]["first_call"] < 3


def test_first_call_from_the_disk_cache(runs):
    print(f"first call, from disk: {runs[1]['first_call'] * 1e3:.1f} ms")
    assert runs[1]["first_call"] < 0.05


def test_new_lengths_compile_nothing(runs):
    cold = runs[0]
    print(f"slowest of lengths 2 to 2000: {cold['slowest_later_call'] * 1e3:.1f} ms")
    assert cold["files_after_first"]
    assert cold["files_after_all"] == cold["files_after_first"]
    assert cold["slowest_later_call"] < 0.1


def test_host_time(runs):
    best = min(runs, key=lambda run: run["host"])
    print(f"host time of a call: {best['host'] * 1e6:.1f} us; PyTorch's attention: {best['pytorch_host'] * 1e6:.1f} us")
    assert best["host"] < 30e-6
