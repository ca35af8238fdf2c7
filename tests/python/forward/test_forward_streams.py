"""Threads, streams and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import onchip
from catalogue import each
from checks import assert_attention, assert_same_bits
from problems import Problem, offsets

PROBLEMS = [Problem(300, causal=True), Problem(3, 5_001, batch=1), Problem((97, 0, 300), causal=True)]


def test_threads(device):
    calls = [problem.make(device) for problem in PROBLEMS] * 4
    expected = [onchip.attention(q, k, v, **options) for q, k, v, options in calls]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(onchip.attention, q, k, v, **options) for q, k, v, options in calls]
    for future, result in zip(futures, expected, strict=True):
        assert_same_bits(future.result(), result)


@pytest.mark.gpu
def test_a_thread_that_has_never_used_cuda(monkeypatch):
    monkeypatch.undo()  # dirtying a workspace would give the thread a context
    q, k, v, options = PROBLEMS[0].make("cuda")
    out = torch.full_like(q, torch.nan)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(onchip.attention, q, k, v, out=out, **options).result()
    assert_attention(out, q, k, v, **options)


@pytest.mark.gpu
@each(PROBLEMS)
def test_work_is_ordered_on_the_current_stream(problem):
    q, k, v, options = problem.make("cuda")
    expected = onchip.attention(q, k, v, **options)
    streams = [torch.cuda.Stream() for _ in range(3)]
    late_values = [torch.zeros_like(v) for _ in streams]
    torch.cuda.synchronize()
    results = []
    for stream, values in zip(streams, late_values, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            results.append(onchip.attention(q, k, values.copy_(v), **options))
    torch.cuda.synchronize()
    for result in results:
        assert_same_bits(result, expected)


@pytest.mark.gpu
@each([*PROBLEMS, Problem(dim=46)])
def test_graph_replays_on_new_values(problem):
    q, k, v, options = problem.make("cuda")
    onchip.attention(q, k, v, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = onchip.attention(q, k, v, **options)
    for _ in range(3):
        q.copy_(q.roll(1, -1))
        graph.replay()
        assert_same_bits(out, onchip.attention(q, k, v, **options))


@pytest.mark.gpu
def test_graph_captures_the_first_call_of_a_kernel_and_follows_new_offsets():
    q, k, v, options = Problem((100, 100, 100), dim=32, dtype=torch.float16).make("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = onchip.attention(q, k, v, **options)
    for lengths in [(1, 290, 9), (0, 7, 130)]:
        options["cu_seqlens_q"].copy_(offsets(lengths, "cuda"))
        options["cu_seqlens_k"].copy_(offsets(lengths[::-1], "cuda"))
        graph.replay()
        assert_attention(out, q, k, v, **options)


@pytest.mark.gpu
def test_another_device_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    q, k, v, options = PROBLEMS[1].make("cuda:0")
    with torch.cuda.device(1):
        out = onchip.attention(q, k, v, **options)
        assert torch.cuda.current_device() == 1
    assert_attention(out, q, k, v, **options)
