"""Races variants of the kernels on a GPU. Needs a build with -DONCHIP_TUNING=ON; see docs/kernels.md.

Each argument is one experiment, SUITE:PATTERN:VARIANT;VARIANT;... PATTERN is a regular expression that picks cases of
that `onchip bench` suite by label. A variant is a list such as keys=96,kv_stages=3 of the names that the planner passes
to tuned(). SUITE/ENTRANT, as in fp8/quantizer, times another of that suite's calls.

Figures are microseconds where `onchip bench` shows times, and else TFLOP/s, with cuDNN's beside them. The planner's own
choice always runs too, and a "!" marks a result that differs from it.
"""

import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from typing import TYPE_CHECKING

from onchip._tools.bench.cases import Case
from onchip._tools.bench.kernels import compilers_of
from onchip._tools.bench.results import DETERMINISTIC, MAX_FP8_DIFFERENCE, OURS, QUANTIZER
from onchip._tools.bench.suites import GPU_SUITES, matching

if TYPE_CHECKING:
    from torch import Tensor

    from onchip._tools.bench.entrants import Call

PREFIX = "ONCHIP_TUNE_"
PLANNED = ""
chosen: dict[str, str] = {}


def choose(variant: str) -> None:
    wanted = dict(setting.split("=") for setting in variant.split(",") if setting)
    if wanted != chosen:
        for name in chosen:
            del os.environ[PREFIX + name]
        os.environ.update({PREFIX + name: value for name, value in wanted.items()})
        chosen.clear()
        chosen.update(wanted)


def compile_variant(variant: str, compile_kernels: Callable[[], None]) -> None:
    choose(variant)
    with suppress(RuntimeError, ValueError):  # it fails again in the race, which says why
        compile_kernels()


def as_variant(variant: str, call: "Call") -> "Call":
    def run() -> Sequence["Tensor"]:
        choose(variant)
        return call()

    return run


def race_case(case: Case, entrant: str, variants: Sequence[str]) -> dict[str, str]:
    """The figure of each variant that runs."""
    # Imported late, so that the compiling processes start without PyTorch.
    from onchip._tools.bench.measure import difference, lineup
    from onchip._tools.bench.timing import race

    entrants = lineup(case, "cuda")
    calls: dict[str, Call] = {}
    marks = {}
    expected: Sequence[Tensor] = ()
    if "cudnn" in entrants and not case.is_shown_as_time:
        with suppress(RuntimeError):
            call = entrants["cudnn"]()
            call()
            calls["cuDNN"] = call
    for variant in variants:
        choose(variant)  # before its operands are quantised, since it may lay them out otherwise
        try:
            is_deterministic = "deterministic=1" in variant and DETERMINISTIC in entrants
            call = entrants[DETERMINISTIC if is_deterministic else entrant]()
            got = call()
            expected = expected or got
            same = not got or difference(got, expected) <= (MAX_FP8_DIFFERENCE if case.precision else 0.01)
        except (RuntimeError, ValueError) as error:
            print(f"{case.label}, {variant or 'planned'}: {str(error)[:200]}", file=sys.stderr)
        else:
            calls[variant] = as_variant(variant, call)
            marks[variant] = "" if same else "!"
    as_time = case.is_shown_as_time or entrant == QUANTIZER
    return {
        name: f"{marks.get(name, '')}{seconds * 1e6 if as_time else case.flops / seconds / 1e12:.4g}"
        for name, seconds in race(calls, rounds=3).items()
    }


def parse(experiment: str) -> tuple[list[Case], str, list[str]]:
    head, _, rest = experiment.partition(":")
    suite, _, entrant = head.partition("/")
    pattern, _, variants = rest.rpartition(":")
    cases = matching(GPU_SUITES[suite], re.compile(pattern))
    if not cases:
        sys.exit(f"no case of {suite} matches {pattern}")
    return cases, entrant or OURS, list(dict.fromkeys([PLANNED, *variants.split(";")]))


def main() -> None:
    experiments = [parse(argument) for argument in sys.argv[1:]]
    jobs = {
        (variant, repr(kernels)): (variant, kernels)
        for cases, _, variants in experiments
        for kernels in compilers_of(cases)
        for variant in variants
    }
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        list(pool.map(compile_variant, *zip(*jobs.values(), strict=True)))
    for cases, entrant, variants in experiments:
        columns = [race_case(case, entrant, variants) for case in cases]
        print(" | ".join(case.label for case in cases))
        for name in ("cuDNN", *variants):
            if name in variants or any(name in column for column in columns):
                print("".join(f"{column.get(name, '-'):>7}" for column in columns), name or "planned", flush=True)


if __name__ == "__main__":
    main()
