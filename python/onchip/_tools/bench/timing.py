"""Times calls in turns, so that a drift in clock or temperature affects them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from onchip._torch import internals

Call = Callable[[], object]

ROUNDS = 5
SPIN_CYCLES = 20_000_000
SPIN_SECONDS = 10e-3  # at an H100's clock
GPU_BURST_SECONDS = 5e-3  # a longer burst would reach the power limit and lower the clock
GPU_BURST_CALLS = 32
CPU_BURST_SECONDS = 50e-3
SUSTAINED_SECONDS = 0.15  # long enough for the power limit to settle the clock
HOST_BURST_CALLS = 100  # few enough never to fill the launch queue


def race(calls: Mapping[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds that each call keeps the current GPU busy."""
    bursts = {name: partial(_gpu_burst, call, _gpu_burst_length(call)) for name, call in calls.items()}
    return _take_turns(bursts, rounds)


def race_sustained(calls: Mapping[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """As `race`, for calls long enough to reach the power limit. Each warms up first, so all see the lower clock."""

    def burst(call: Call, length: int) -> float:
        return _gpu_burst(call, length, untimed=length)

    lengths = {name: math.ceil(SUSTAINED_SECONDS / _gpu_burst(call, 1)) for name, call in calls.items()}
    return _take_turns({name: partial(burst, calls[name], length) for name, length in lengths.items()}, rounds)


def race_on_cpu(calls: Mapping[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """Median wall-clock seconds of each call."""
    lengths = {name: math.ceil(CPU_BURST_SECONDS / _wall_burst(call, 1)) for name, call in calls.items()}
    return _take_turns({name: partial(_wall_burst, calls[name], length) for name, length in lengths.items()}, rounds)


def race_on_host(calls: Mapping[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds that each call takes to queue its GPU work."""

    def burst(call: Call) -> float:
        seconds = _wall_burst(call, HOST_BURST_CALLS)
        torch.cuda.synchronize()
        return seconds

    for call in calls.values():
        burst(call)
    return _take_turns({name: partial(burst, call) for name, call in calls.items()}, rounds)


def race_on(device: str) -> Callable[[Mapping[str, Call], int], dict[str, float]]:
    return race_on_cpu if device == "cpu" else race


def _take_turns(bursts: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    turns = [{name: burst() for name, burst in bursts.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in bursts}


def _wall_burst(call: Call, length: int) -> float:
    start = time.perf_counter()
    for _ in range(length):
        call()
    return (time.perf_counter() - start) / length


def _gpu_burst(call: Call, length: int, untimed: int = 1) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The host queues the whole burst while the GPU spins, which hides host time. Spinning draws little power.
    internals.spin_gpu(SPIN_CYCLES)
    for _ in range(untimed):
        call()
    start.record()
    for _ in range(length):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / length


def _gpu_burst_length(call: Call) -> int:
    call()  # may compile
    gpu_seconds = _gpu_burst(call, 1)
    host_seconds = _wall_burst(call, 2)
    torch.cuda.synchronize()
    queued_during_spin = int(SPIN_SECONDS / 2 / host_seconds)
    return max(2, min(math.ceil(GPU_BURST_SECONDS / gpu_seconds), queued_during_spin, GPU_BURST_CALLS))
