"""Drawn cases of every call. The environment can choose how many, their seed, and the time for shrinking."""

import os
import zlib

import pytest
from hypothesis import strategies as st

from generated import calls
from generated.cases import parse
from generated.kinds import CALLS, drawn_kinds, gpu_kinds, int8_cache_kinds, unusual_kinds
from generated.strategies import cases

SEED = int(os.environ.get("ONCHIP_TEST_SEED", "0"))
EFFORT = float(os.environ.get("ONCHIP_TEST_EFFORT", "1"))
SHRINK_SECONDS = float(os.environ.get("ONCHIP_TEST_SHRINK_SECONDS", "10"))
GIVEN = [line for line in os.environ.get("ONCHIP_TEST_CASE", "").splitlines() if line.strip()]

CPU_CASES = {"attention": 140, "fp8": 40, "int8": 40, "paged": 60, "append": 30, "merge": 15}
CPU_UNUSUAL_CASES, CPU_INT8_CACHE_CASES = 120, 30
GPU_CASES_OF_A_PLAIN_PAIR, GPU_CASES = 24, 40


def explore(search, strategy, count, name):
    seed = zlib.crc32(f"{SEED} {name}".encode())
    if report := search.explore(strategy, max(round(count * EFFORT), 1), seed, SHRINK_SECONDS):
        pytest.fail(report, pytrace=False)


@pytest.mark.parametrize("call", CALLS)
def test_cpu(call, search_on):
    kinds = st.sampled_from(drawn_kinds(call, 1024, SEED, "cpu"))
    explore(search_on("cpu"), kinds.flatmap(lambda kind: cases(kind, "cpu")), CPU_CASES[call], call)


def test_cpu_unusual(search_on):
    kinds = st.sampled_from(unusual_kinds(256, SEED, "cpu"))
    explore(search_on("cpu"), kinds.flatmap(lambda kind: cases(kind, "cpu")), CPU_UNUSUAL_CASES, "unusual")


def test_cpu_int8_cache(search_on):
    kinds = st.sampled_from(int8_cache_kinds(256, SEED))
    explore(search_on("cpu"), kinds.flatmap(lambda kind: cases(kind, "cpu")), CPU_INT8_CACHE_CASES, "int8 cache")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, id=kind.name, marks=[pytest.mark.hopper] * (kind.call == "fp8")) for kind in gpu_kinds(SEED)],
)
def test_gpu(kind, search_on):
    count = GPU_CASES_OF_A_PLAIN_PAIR if kind.call == "attention" and not kind.options else GPU_CASES
    explore(search_on("cuda"), cases(kind, "cuda"), count, kind.name)


if GIVEN:

    @pytest.mark.parametrize("text", GIVEN, ids=range(len(GIVEN)))
    def test_given_case(text, device):
        calls.check(parse(text), device)
