"""Runs one case: binds the entrants, checks that they agree, and races them."""

import warnings
from collections.abc import Sequence

import torch

from onchip.cli.bench import timing
from onchip.cli.bench.cases import Case
from onchip.cli.bench.entrants import bind, random_inputs
from onchip.cli.bench.results import DEFAULT_SDPA, DETERMINISTIC, OURS, Result
from onchip.cli.errors import EXPECTED_ERRORS


def measure(case: Case, peers: Sequence[str], device: str, rounds: int = timing.ROUNDS) -> Result:
    """On a GPU, `device` must be the current one."""
    inputs = random_inputs(case, device)
    result = Result(case)
    calls, outputs = {}, {}
    for name in _entrants(case, peers, device):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                call = bind(name, case, inputs)
                outputs[name] = call()
                calls[name] = call
            except (*EXPECTED_ERRORS, ImportError) as error:
                result.skipped[name] = repr(error) if name in (OURS, DETERMINISTIC) else _reason(error, caught)
    if OURS in outputs and case.measure != "host":
        ours = outputs.pop(OURS)
        result.differences = {name: _difference(ours, theirs) for name, theirs in outputs.items()}
    race = timing.race_on_cpu if device == "cpu" else timing.race_on_host if case.measure == "host" else timing.race
    result.seconds = race(calls, rounds)
    return result


def _entrants(case: Case, peers: Sequence[str], device: str) -> list[str]:
    if case.measure == "host":
        return [OURS, DEFAULT_SDPA]
    if case.measure == "backward" and device != "cpu":
        return [OURS, DETERMINISTIC, *peers]
    return [OURS, *peers]


def _reason(error: BaseException, caught: Sequence[warnings.WarningMessage]) -> str:
    # PyTorch raises a bare "No available kernel" and gives the cause in one of many warnings.
    messages = [str(warning.message).split(" (Triggered internally")[0] for warning in caught]
    causes = [text for text in messages if "not used because" not in text and "runtime disabled" not in text]
    reason = causes[0] if causes and "available kernel" in str(error) else str(error)
    return reason.partition("\n")[0].partition(". ")[0]


def _difference(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    """The largest relative distance between matching tensors; NaN if one holds NaN."""
    pairs = [(a.float(), b.reshape(a.shape).float()) for a, b in zip(ours, theirs, strict=True)]
    # Inputs have unit scale, so the floor only matters for gradients that are zero but for rounding.
    return float(torch.stack([(a - b).norm() / b.norm().clamp(min=1.0) for a, b in pairs]).max())
