"""Asks the planner and its cost model about a benchmark case."""

from dataclasses import fields, replace

from onchip._tools.bench.cases import Case
from onchip._tools.bench.results import OURS, Machine, Plan, Result
from onchip._tools.explain.call import Shape, explain_call
from onchip._tools.explain.gpus import Gpu, datasheet_of


def shape_of(case: Case) -> Shape | None:
    """None if the cost model does not cover the case."""
    if case.packed or case.softcap or case.pattern or case.function:
        return None
    if case.ranks or case.shared_keys or case.deterministic or case.int8 or case.int8_cache:
        return None
    if case.absorbed or case.measure not in ("forward", "backward") or (case.mix and not case.is_bound_by_memory):
        return None
    shared = {field.name: getattr(case, field.name) for field in fields(Shape) if hasattr(case, field.name)}
    return replace(
        Shape(**shared, backward=case.measure == "backward", fp8_cache=case.cache_scales is not None),
        dtype="fp8" if case.fp8 else case.dtype,
        # Decode's stream-K schedule spreads all keys evenly over the SMs, so only the mean length counts.
        kv_len=sum(keys for _, keys in case.lengths) // case.batch,
    )


def plan_of(case: Case, gpu: Gpu) -> Plan | None:
    """None if the cost model does not cover the case."""
    shape = shape_of(case)
    plan = explain_call(shape, gpu).plan if shape else None
    if plan is None:
        return None
    choices = {"kernel": plan.kernel, "tile": f"{plan.tile_rows}x{plan.tile_keys}", "splits": str(plan.splits)}
    wastes = {"last wave idle": plan.last_wave_waste}
    if not case.is_bound_by_memory:  # where memory is the bound, wasted products and L2 cost nothing
        choices["fits L2"] = "yes" if plan.fits_l2 else "no"
        wastes |= {"padding": plan.padded_waste, "masked": plan.masked_waste}
    return Plan(choices, wastes)


def predicted_over_measured(result: Result, machine: Machine) -> float | None:
    """None if onchip did not run, or the cost model does not cover the case or the GPU."""
    shape, gpu = shape_of(result.case), datasheet_of(machine.name)
    plan = explain_call(shape, gpu).plan if shape and gpu and OURS in result.seconds else None
    return plan.predicted_seconds / result.seconds[OURS] if plan else None
