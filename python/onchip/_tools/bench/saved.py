"""A report as JSON, and back."""

import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args

from onchip._tools.bench.cases import Case
from onchip._tools.bench.cliffs import find_cliffs
from onchip._tools.bench.ratios import ratios, summarise
from onchip._tools.bench.results import Machine, Plan, Report, Result
from onchip._tools.bench.suites import axis_of
from onchip._tools.files import read_object


def to_json(report: Report) -> str:
    suites: dict[str, dict[str, Any]] = {}
    for suite, results in report.suites.items():
        rows = [ratios(suite, result, report.machine) for result in results]
        cases = [
            {"label": result.case.label, "flops": result.case.flops, **asdict(result), "ratios": row}
            for result, row in zip(results, rows, strict=True)
        ]
        suites[suite] = {"summary": summarise(rows), "results": cases}
        if axis_of(suite):
            suites[suite]["cliffs"] = [
                {"label": cliff.result.case.label, "fall": cliff.fall, "cause": cliff.cause}
                for cliff in find_cliffs(results)
            ]
    return json.dumps({"machine": asdict(report.machine), "suites": suites}, indent=1) + "\n"


def load(path: Path) -> Report:
    """Reads only what was measured; labels, FLOPs and ratios are derived again."""
    saved = read_object(path)
    try:
        suites = {name: [_result(entry) for entry in suite["results"]] for name, suite in saved["suites"].items()}
        return Report(Machine(**_checked(Machine, saved["machine"])), suites)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a file that `onchip bench --json` wrote ({error!r})") from error


def _result(entry: dict[str, Any]) -> Result:
    values = _checked(Case, entry["case"])
    values["packed"] = tuple(_count("packed", length) for length in values["packed"])
    values["mix"] = tuple(tuple(_count("mix", size) for size in part) for part in values.get("mix", ()))
    case = Case(**values)
    seconds = {name: _positive(f"the time of {name}", value) for name, value in entry["seconds"].items()}
    plan = Plan(**entry["plan"]) if entry.get("plan") else None
    return Result(case, seconds, dict(entry["skipped"]), dict(entry["differences"]), plan)


def _checked(record: type[Case | Machine], values: dict[str, Any]) -> dict[str, Any]:
    """A number of the wrong type would change a case's label, and so lose its recorded figures."""
    checked = dict(values)
    for field in fields(record):
        name, kinds = field.name, get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
        if name not in values or (values[name] is None and NoneType in kinds):
            continue
        if kinds[0] in (int, float):
            checked[name] = (_count if kinds[0] is int else _positive)(name, values[name])
        elif kinds[0] in (bool, str) and type(values[name]) is not kinds[0]:
            raise TypeError(f"{name} is {values[name]!r}")
    return checked


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int | float) or value < 0 or value % 1 != 0:
        raise ValueError(f"{name} is {value!r}; expected a whole number")
    return int(value)


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} is {value!r}; expected a positive number")
    return float(value)
