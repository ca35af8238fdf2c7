"""onchip's speed over each peer's; above 1, onchip is faster.

The ratio to a peer that did not run is estimated from its time recorded on the same GPU model. Where the same version
of cuDNN ran both then and now, its two times correct for the difference between the cards.
"""

import json
import math
import statistics
from importlib import resources

from onchip._tools.bench import results as names
from onchip._tools.bench.results import OURS, PEERS, Machine, Result

RECORDED = json.loads(resources.files("onchip._tools.bench").joinpath("recorded.json").read_text())

BEST = "best"
ESTIMATED = {peer: f"estimated_{peer}" for peer in ("cudnn", "fa3", "fa4")}
ESTIMATED_BEST = "estimated_best"
INT8_OVER_16_BITS = "int8_over_unquantized"
# Plain E4M3 inputs against FA3, by the name of the ratio that quantised operands have to it.
E4M3_LEADS = {"fa3": "e4m3_over_fa3", ESTIMATED["fa3"]: "e4m3_over_estimated_fa3"}
RANK_SPREAD = "rank_spread"  # the slowest rank's time over the fastest's

# Ratios between onchip's own calls: the first entrant's time over the second's.
QUOTIENTS = {
    names.DETERMINISTIC: (OURS, names.DETERMINISTIC),
    names.UNQUANTIZED: (names.UNQUANTIZED, OURS),
    names.QUANTIZING: (names.UNQUANTIZED, names.QUANTIZING),
    names.INT8: (OURS, names.INT8),
    INT8_OVER_16_BITS: (names.UNQUANTIZED, names.INT8),
    names.INT8_QUANTIZING: (names.UNQUANTIZED, names.INT8_QUANTIZING),
    names.PLAIN_E4M3: (OURS, names.PLAIN_E4M3),
    names.UNSHARED: (names.UNSHARED, OURS),
    names.CONTIGUOUS: (names.CONTIGUOUS, OURS),
    names.CHAIN: (names.CHAIN, OURS),
    names.PLAIN_PAGES: (names.PLAIN_PAGES, OURS),
    names.APART: (names.APART, OURS),
    names.BUILT_IN: (names.BUILT_IN, OURS),
    names.SINGLE: (OURS, names.SINGLE),
}


def recorded_seconds(suite: str, result: Result, machine: Machine) -> dict[str, float]:
    """The recorded times of the peers that did not run, on this GPU model."""
    return {peer: time for peer, time in _recorded(suite, result, machine).items() if peer not in result.seconds}


def _recorded(suite: str, result: Result, machine: Machine) -> dict[str, float]:
    case, tables = result.case, RECORDED["gpus"].get(machine.name, {})
    rates, times = (tables.get(unit, {}).get(suite, {}).get(case.label, {}) for unit in ("tflops", "microseconds"))
    from_rates = {name: case.flops / rate / 1e12 for name, rate in rates.items()}
    return from_rates or {name: time / 1e6 for name, time in times.items()}


def _calibration(suite: str, result: Result, machine: Machine) -> float | None:
    """cuDNN's time in this run over its recorded one; None unless the same version ran both times."""
    then, now = _recorded(suite, result, machine).get("cudnn"), result.seconds.get("cudnn")
    return now / then if then and now and machine.software.endswith(RECORDED["calibration"]) else None


def describe_estimates(suite: str, results: list[Result], machine: Machine) -> str:
    """Says where the estimates of these results come from; empty if there are none."""
    estimated = [result for result in results if OURS in result.seconds and recorded_seconds(suite, result, machine)]
    if not estimated:
        return ""
    carried = sum(_calibration(suite, result, machine) is not None for result in estimated)
    ways = {"carried over through cuDNN, which ran both times": carried, "taken as it is": len(estimated) - carried}
    how = "; and ".join(f"{way} ({count} of {len(results)} cases)" for way, count in ways.items() if count)
    return f"est.: that peer did not run. Its time recorded on this GPU model is {how}. Recorded: {RECORDED['source']}."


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
    if recorded := recorded_seconds(suite, result, machine):
        scale = (_calibration(suite, result, machine) or 1) / times[OURS]
        estimates = {ESTIMATED[peer]: time * scale for peer, time in recorded.items()}
        found |= estimates | {ESTIMATED_BEST: min(*estimates.values(), found.get(BEST, math.inf))}
    if names.PLAIN_E4M3 in found:
        found |= {lead: found[peer] * found[names.PLAIN_E4M3] for peer, lead in E4M3_LEADS.items() if peer in found}
    return found


def summarise(rows: list[dict[str, float]]) -> dict[str, dict[str, float]]:
    """The geometric mean and the minimum of each ratio, over the cases that have it."""
    present = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row[name] for row in rows if name in row] for name in present}
    return {
        "geometric mean": {name: statistics.geometric_mean(column) for name, column in columns.items()},
        "minimum": {name: min(column) for name, column in columns.items()},
    }
