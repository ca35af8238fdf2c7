"""A report as JSON, and back."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onchip._tools.bench.cases import Case
from onchip._tools.bench.cliffs import find_cliffs
from onchip._tools.bench.ratios import ratios, summarise
from onchip._tools.bench.results import Machine, Plan, Report, Result
from onchip._tools.bench.suites import axis_of
from onchip._tools.errors import CommandError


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
    try:
        saved = json.loads(path.read_bytes())
        suites = {name: [_result(entry) for entry in suite["results"]] for name, suite in saved["suites"].items()}
        return Report(Machine(**saved["machine"]), suites)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CommandError(f"{path} is not a file that `onchip bench --json` wrote ({error!r})") from error


def _result(entry: dict[str, Any]) -> Result:
    fields = entry["case"]
    case = Case(**fields | {"packed": tuple(fields["packed"]), "mix": tuple(map(tuple, fields.get("mix", ())))})
    seconds = {name: float(value) for name, value in entry["seconds"].items()}
    if not all(value > 0 for value in seconds.values()):
        raise ValueError(f"a time of {case.label} is not positive")
    plan = Plan(**entry["plan"]) if entry.get("plan") else None
    return Result(case, seconds, dict(entry["skipped"]), dict(entry["differences"]), plan)
