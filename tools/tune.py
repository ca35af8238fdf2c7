"""Races variants of the kernels on a GPU. Needs a build with -DONCHIP_TUNING=ON; see docs/kernels.md.

Each argument is one experiment, SUITE:PATTERN:VARIANT;VARIANT;... PATTERN is a regular expression that picks cases of
that `onchip bench` suite by label. A variant is a list such as keys=96,kv_stages=3 of the names that the planner passes
to tuned(). The planner's own choice and cuDNN always run too. A "!" marks a result that differs from the planner's.
"""

import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from typing import TYPE_CHECKING

from onchip._precompile import precompile
from onchip.cli.bench.cases import Case
from onchip.cli.bench.suites import GPU_SUITES

if TYPE_CHECKING:
    from torch import Tensor

PREFIX = "ONCHIP_TUNE_"
PLANNED = ""
Call = Callable[[], Sequence["Tensor"]]
chosen: dict[str, str] = {}


def choose(variant: str) -> None:
    wanted = dict(setting.split("=") for setting in variant.split(",") if setting)
    if wanted != chosen:
        for name in chosen:
            del os.environ[PREFIX + name]
        os.environ.update({PREFIX + name: value for name, value in wanted.items()})
        chosen.clear()
        chosen.update(wanted)


def compile_variant(variant: str, dtype: str, head_dim: int, v_head_dim: int, backward: bool) -> None:
    choose(variant)
    with suppress(RuntimeError):  # it fails again in the race, which shows a dash
        precompile(dtype=dtype, head_dim=head_dim, v_head_dim=v_head_dim, backward=backward)


def as_variant(variant: str, call: Call) -> Call:
    def run() -> Sequence["Tensor"]:
        choose(variant)
        return call()

    return run


def race_case(case: Case, variants: Sequence[str], broken: set[str]) -> dict[str, str]:
    """TFLOP/s of each entrant that runs."""
    # Imported late, so that the compiling processes start without PyTorch.
    from onchip.cli.bench.entrants import bind, random_inputs
    from onchip.cli.bench.results import DETERMINISTIC, OURS
    from onchip.cli.bench.timing import race

    choose(PLANNED)
    inputs = random_inputs(case, "cuda")
    expected = bind(OURS, case, inputs)()
    calls: dict[str, Call] = {}
    marks = {}
    with suppress(NotImplementedError):
        calls["cuDNN"] = bind("cudnn", case, inputs)
    for variant in set(variants) - broken:
        choose(PLANNED)
        call = as_variant(variant, bind(DETERMINISTIC if "deterministic=1" in variant else OURS, case, inputs))
        try:
            same = all((got - want).norm() <= 0.01 * want.norm() for got, want in zip(call(), expected, strict=True))
        except RuntimeError as error:
            print(f"{variant}: {str(error)[:200]}", file=sys.stderr)
            broken.add(variant)
        else:
            calls[variant] = call
            marks[variant] = "" if same else "!"
    seconds = race(calls, rounds=3)
    return {name: f"{marks.get(name, '')}{case.flops / seconds[name] / 1e12:.4g}" for name in calls}


def parse(experiment: str) -> tuple[list[Case], list[str]]:
    suite, pattern, variants = experiment.split(":")
    cases = [case for case in GPU_SUITES[suite] if re.search(pattern, case.label)]
    return cases, [PLANNED, *filter(None, variants.split(";"))]


def main() -> None:
    experiments = [parse(argument) for argument in sys.argv[1:]]
    kernels = {
        (variant, case.dtype, case.head_dim, case.v_head_dim, case.measure == "backward")
        for cases, variants in experiments
        for case in cases
        for variant in variants
    }
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        list(pool.map(compile_variant, *zip(*kernels, strict=True)))
    for cases, variants in experiments:
        broken: set[str] = set()
        columns = [race_case(case, variants, broken) for case in cases]
        print(" | ".join(case.label for case in cases))
        for name in ("cuDNN", *variants):
            print("".join(f"{column.get(name, '-'):>7}" for column in columns), name or "planned", flush=True)


if __name__ == "__main__":
    main()
