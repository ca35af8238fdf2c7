"""Our speed over each peer's; above 1, we are faster.

FlashAttention-3 does not come with PyTorch, so it does not race. Its figures were recorded once beside cuDNN's,
and cuDNN, which is in both runs, carries them over to this one.
"""

import json
import statistics
from importlib import resources

from onchip.cli.bench.results import DETERMINISTIC, OURS, Machine, Result

RECORDED = json.loads(resources.files("onchip.cli.bench").joinpath("recorded_h100.json").read_text())

BEST = "best"
ESTIMATED_FA3 = "estimated_fa3"
ESTIMATED_BEST = "estimated_best"


def ratios(suite: str, result: Result, machine: Machine) -> dict[str, float]:
    """By peer. Under DETERMINISTIC stands that mode's speed over our ordinary one."""
    if OURS not in result.seconds:
        return {}
    ours = result.seconds[OURS]
    found = {name: seconds / ours for name, seconds in result.seconds.items() if name not in (OURS, DETERMINISTIC)}
    if found:
        found[BEST] = min(found.values())
    if DETERMINISTIC in result.seconds:
        found[DETERMINISTIC] = ours / result.seconds[DETERMINISTIC]
    recorded = RECORDED["tflops"].get(suite, {}).get(result.case.label) if machine.name == RECORDED["gpu"] else None
    if recorded and "cudnn" not in recorded:
        found[ESTIMATED_FA3] = result.case.flops / ours / 1e12 / recorded["fa3"]
    elif recorded and "cudnn" in found:
        found[ESTIMATED_FA3] = found["cudnn"] * recorded["cudnn"] / recorded["fa3"]
        found[ESTIMATED_BEST] = min(found[ESTIMATED_FA3], found["cudnn"])
    return found


def summarise(rows: list[dict[str, float]]) -> dict[str, dict[str, float]]:
    """The geometric mean and the minimum of each ratio, over the cases that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row[name] for row in rows if name in row] for name in names}
    return {
        "geometric mean": {name: statistics.geometric_mean(column) for name, column in columns.items()},
        "minimum": {name: min(column) for name, column in columns.items()},
    }
