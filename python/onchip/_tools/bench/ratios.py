"""onchip's speed over each peer's; above 1, onchip is faster.

FlashAttention-3 does not come with PyTorch, so its times are recorded ones. Where the same version of cuDNN ran both
then and now, its two times correct for the difference between the cards.
"""

import json
import statistics
from importlib import resources

from onchip._tools.bench import results as names
from onchip._tools.bench.results import OURS, PEERS, Machine, Result

RECORDED = json.loads(resources.files("onchip._tools.bench").joinpath("recorded.json").read_text())

BEST = "best"
ESTIMATED_FA3 = "estimated_fa3"
ESTIMATED_BEST = "estimated_best"
RANK_SPREAD = "rank_spread"  # the slowest rank's time over the fastest's

# Ratios between onchip's own calls: the first entrant's time over the second's.
QUOTIENTS = {
    names.DETERMINISTIC: (OURS, names.DETERMINISTIC),
    names.UNQUANTIZED: (names.UNQUANTIZED, OURS),
    names.QUANTIZING: (names.UNQUANTIZED, names.QUANTIZING),
    names.UNSHARED: (names.UNSHARED, OURS),
    names.CONTIGUOUS: (names.CONTIGUOUS, OURS),
    names.APART: (names.APART, OURS),
    names.SINGLE: (OURS, names.SINGLE),
}


def recorded_seconds(suite: str, result: Result, machine: Machine) -> dict[str, float]:
    """The recorded times of "fa3" and perhaps "cudnn"; empty unless this case was recorded on this GPU model."""
    case, tables = result.case, RECORDED["gpus"].get(machine.name, {})
    rates, times = (tables.get(unit, {}).get(suite, {}).get(case.label, {}) for unit in ("tflops", "microseconds"))
    from_rates = {name: case.flops / rate / 1e12 for name, rate in rates.items()}
    return from_rates or {name: time / 1e6 for name, time in times.items()}


def ratios(suite: str, result: Result, machine: Machine) -> dict[str, float]:
    """Keyed by peer, and by the names of the derived ratios above."""
    times = result.seconds
    if OURS not in times:
        return {}
    found = {name: seconds / times[OURS] for name, seconds in times.items() if name in PEERS}
    if found:
        found[BEST] = min(found.values())
    found |= {name: times[a] / times[b] for name, (a, b) in QUOTIENTS.items() if a in times and b in times}
    if ranks := [seconds for name, seconds in times.items() if name.startswith(names.RANK)]:
        found[RANK_SPREAD] = max(ranks) / min(ranks)
    recorded = recorded_seconds(suite, result, machine)
    if "cudnn" in recorded and "cudnn" in found and machine.software.endswith(RECORDED["calibration"]):
        found[ESTIMATED_FA3] = found["cudnn"] * recorded["fa3"] / recorded["cudnn"]
    elif recorded:
        found[ESTIMATED_FA3] = recorded["fa3"] / times[OURS]
    if "cudnn" in recorded and "cudnn" in found:
        found[ESTIMATED_BEST] = min(found[ESTIMATED_FA3], found["cudnn"])
    return found


def summarise(rows: list[dict[str, float]]) -> dict[str, dict[str, float]]:
    """The geometric mean and the minimum of each ratio, over the cases that have it."""
    present = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row[name] for row in rows if name in row] for name in present}
    return {
        "geometric mean": {name: statistics.geometric_mean(column) for name, column in columns.items()},
        "minimum": {name: min(column) for name, column in columns.items()},
    }
