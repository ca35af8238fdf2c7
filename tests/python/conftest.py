import collections
import functools
import gc
import os

# Read when OpenMP loads. Threads that spin slow the tests several times over on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from dirty import dirty_allocators
from onchip._info import HOPPER, info

pytest.register_assert_rewrite("checks")


@functools.cache
def why_no_gpu():
    if not torch.cuda.is_available():
        return "needs a GPU, and PyTorch finds none"
    if not any(gpu.supported for gpu in info().gpus[:1]):
        return f"needs a GPU of compute capability 8.0 or later, not {torch.cuda.get_device_name(0)}"
    return None


def pytest_configure(config):
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_collection_finish():
    """Each full collection would walk all that the imports have made, and some libraries ask for many."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())
    if item.get_closest_marker("gpu") and item.get_closest_marker("hopper") and info().gpus[0].arch != HOPPER:
        pytest.skip("needs Hopper's kernels")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """FP8 attention turns up among the cases of many tests, and other GPUs refuse it."""
    try:
        return (yield)
    except NotImplementedError as error:
        if "FP8 attention needs a Hopper GPU" not in str(error) or info().gpus[0].arch == HOPPER:
            raise
        pytest.skip("needs Hopper's kernels")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["fp8", "int8"])
def precision(request):
    return request.param


@pytest.fixture
def data_dependent_values():
    """Lets older compilers trace these, as fullgraph=True does by itself in newer ones."""
    from torch._dynamo import config

    names = ("capture_scalar_outputs", "capture_dynamic_output_shape_ops") if torch.__version__ < "2.11" else ()
    with config.patch(dict.fromkeys(names, True)):
        yield


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    dirty_allocators(monkeypatch.setattr)
    yield
    # Test processes share one GPU.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter):
    """Counts the cases of generated/, of which each test runs many."""
    totals = {}
    for report in (report for reports in terminalreporter.stats.values() for report in reports):
        for name, counts in report.user_properties if getattr(report, "when", None) == "teardown" else []:
            if name == "cases":
                totals.setdefault((report.location[0], counts[0]), []).append(counts[1:])
    for (file, device), counts in sorted(totals.items()):
        failures = collections.Counter(failure for _, failures in counts for failure in failures)
        ran = sum(count for count, _ in counts)
        terminalreporter.write_line(f"{file}: {ran} cases ran on {device}, and {failures.total()} failed")
        for failure, count in failures.most_common():
            terminalreporter.write_line(f"{count:6} {failure}")
