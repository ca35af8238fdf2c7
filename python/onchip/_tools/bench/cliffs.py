"""Finds the steps of a sweep at which speed falls, and what changed there in the plan."""

from dataclasses import dataclass
from itertools import pairwise

from onchip._tools.bench.results import OURS, Plan, Result

CLIFF = 0.05  # the least fall that counts, as a share of the previous step's speed; noise is smaller
NOTABLE_WASTE = 0.02


@dataclass(frozen=True)
class Cliff:
    result: Result  # the first after the fall
    fall: float
    cause: str


def speed_of(result: Result, entrant: str = OURS) -> float:
    """Bytes a second where memory bounds the case, and else FLOP/s."""
    case = result.case
    return (case.bytes_moved if case.is_bound_by_memory else case.flops) / result.seconds[entrant]


def find_cliffs(results: list[Result]) -> list[Cliff]:
    timed = [result for result in results if OURS in result.seconds]
    falls = ((before, after, 1 - speed_of(after) / speed_of(before)) for before, after in pairwise(timed))
    return [Cliff(after, fall, _cause(before.plan, after.plan)) for before, after, fall in falls if fall >= CLIFF]


def describe(plan: Plan) -> str:
    wastes = [f"{name} {share:.0%}" for name, share in plan.wastes.items() if share >= NOTABLE_WASTE]
    return ", ".join([*(f"{name} {value}" for name, value in plan.choices.items()), *wastes])


def _cause(before: Plan | None, after: Plan | None) -> str:
    """The wastes that grew, largest growth first, and then the planner's choices that changed."""
    if before is None or after is None:
        return "no plan"
    growth = {name: share - before.wastes.get(name, 0) for name, share in after.wastes.items()}
    grown = [name for name in sorted(growth, key=growth.__getitem__, reverse=True) if growth[name] >= NOTABLE_WASTE]
    causes = [f"{name} {before.wastes.get(name, 0):.0%} to {after.wastes[name]:.0%}" for name in grown]
    causes += [
        f"{name} {before.choices.get(name, 'none')} to {value}"
        for name, value in after.choices.items()
        if before.choices.get(name) != value
    ]
    return ", ".join(causes) or "none in the plan"
