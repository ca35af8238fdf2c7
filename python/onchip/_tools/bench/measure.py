"""Runs one case: prepares the entrants, checks that they agree, and races them."""

import warnings
from collections.abc import Sequence

import torch

from onchip._tools.bench import entrants, flex, functions, masked, mla, paged, ring, timing
from onchip._tools.bench.cases import Case
from onchip._tools.bench.plans import plan_of
from onchip._tools.bench.results import CPU_PEERS, GPU_PEERS, OURS, PEERS, RANK, Result
from onchip._tools.devices import made_current
from onchip._tools.explain.gpus import present_gpu


def lineup(case: Case, device: str) -> entrants.Lineup:
    """Every entrant of the case, on new inputs."""
    module = paged if case.page_size else masked if case.pattern else ring if case.ranks else entrants
    found: entrants.Lineup = (mla if case.absorbed else functions if case.function else module).lineup(case, device)
    # It takes seconds to compile, so it runs only the layers that cuDNN cannot.
    if case.model and (case.is_sparse or case.softcap):
        found["flex"] = lambda: flex.of_layer(case, device)
    return found


def measure(case: Case, peers: Sequence[str], device: str, rounds: int, *, survey: bool = False) -> Result:
    """A failure goes into the result, so that other cases still run.

    A `survey` leaves out onchip's other calls, such as the deterministic one, and records the plan.
    """
    result, race = Result(case), timing.race_on(device)
    if device != "cpu" and case.measure == "host":
        race = timing.race_on_host
    elif device != "cpu" and case.ranks:
        race = timing.race_sustained
    try:
        with made_current(device):
            calls = _first_calls(result, peers, device, only_peers=survey)
            ranks = {name: calls.pop(name) for name in list(calls) if name.startswith(RANK)}
            result.seconds |= race(calls, rounds)
            # Single ranks race apart. Right after a whole ring's long burst, one would run at a lower clock.
            result.seconds |= timing.race_on(device)(ranks, rounds)
    except Exception as error:
        result.skipped.setdefault(OURS, repr(error))
    if survey and not result.failed and (gpu := present_gpu(device)):
        result.plan = plan_of(case, gpu)
    return result


def difference(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    """The largest relative distance between matching tensors; NaN if one holds NaN."""
    pairs = ((a.detach().float(), b.detach().reshape(a.shape).float()) for a, b in zip(ours, theirs, strict=True))
    # Inputs have unit scale, so the floor only matters for gradients that are zero but for rounding.
    return float(torch.stack([(a - b).norm() / b.norm().clamp(min=1.0) for a, b in pairs]).max())


def _first_calls(result: Result, peers: Sequence[str], device: str, only_peers: bool) -> dict[str, entrants.Call]:
    """Calls each entrant once, and returns those that ran. Their errors and differences go into `result`."""
    left_out = {*GPU_PEERS, *CPU_PEERS} - set(peers)
    calls, outputs = {}, {}
    for name, prepare in lineup(result.case, device).items():
        if name in left_out or (only_peers and name not in (OURS, *PEERS)):
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                call = prepare()
                outputs[name] = call()
                if device != "cpu":
                    torch.cuda.synchronize()  # so that a fault is blamed on the entrant that caused it
                calls[name] = call
            except Exception as error:
                result.skipped[name] = _reason(error, caught) if name in PEERS else repr(error)
    if OURS in calls and result.case.measure != "host":
        ours = outputs.pop(OURS)
        result.differences = {name: difference(ours, theirs) for name, theirs in outputs.items() if theirs}
    return calls


def _reason(error: BaseException, caught: Sequence[warnings.WarningMessage]) -> str:
    # PyTorch raises a bare "No available kernel" and gives the cause in one of many warnings.
    messages = [str(warning.message).split(" (Triggered internally")[0] for warning in caught]
    causes = [text for text in messages if "not used because" not in text and "runtime disabled" not in text]
    reason = causes[0] if causes and "available kernel" in str(error) else str(error)
    return reason.partition("\n")[0].partition(". ")[0]
