"""Time onchip beside PyTorch's attention backends and FlashAttention."""

import argparse
from pathlib import Path

from onchip._tools.bench import flash_attention, saved
from onchip._tools.bench.kernels import compile_ahead
from onchip._tools.bench.results import CPU_PEERS, GPU_PEERS, Report
from onchip._tools.bench.suites import CPU_SUITES, GPU_SUITES, SUITES, is_survey
from onchip._tools.devices import choose_device
from onchip._tools.extras import require
from onchip.cli import arguments, outputs
from onchip.cli.bench import selection, table
from onchip.cli.progress import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites_help = f"on a GPU: {', '.join(GPU_SUITES)}; on the CPU: {', '.join(CPU_SUITES)} (default: the first)"
    add("suites", nargs="*", type=arguments.one_of(SUITES), metavar="SUITE", help=suites_help)
    add("--match", type=arguments.regex, default="", metavar="REGEX", help="time only the cases whose names match")
    add("--device", type=arguments.device, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    peers = arguments.list_of(arguments.one_of([*GPU_PEERS, *CPU_PEERS, "none"]))
    peers_help = (
        f"of {','.join(GPU_PEERS)}; fused on the CPU; or none (default: all that are installed; in a survey, the first)"
    )
    add("--peers", type=peers, metavar="LIST", help=peers_help)
    add("--rounds", type=arguments.positive, default=5, metavar="N", help="report the median of N turns (default: 5)")
    outputs.add_arguments(parser)
    add("--from", dest="saved", type=Path, metavar="FILE", help="time nothing: show the suites that --json saved")
    selection.add_arguments(parser)


def execute(args: argparse.Namespace) -> None:
    if str(args.json) in SUITES:
        raise ValueError(f"--json would take '{args.json}' for its file; name the suites first")
    files = outputs.Outputs(args, args.saved)
    report = (_replay if args.saved else _run)(args, files)
    if args.plot:
        from onchip._tools.bench.plot import draw

        files.write_plot(draw(report))
    if failed := [result.case.label for results in report.suites.values() for result in results if result.failed]:
        raise RuntimeError(f"onchip failed or disagreed with a peer in {len(failed)} case(s), first in {failed[0]}")


def _replay(args: argparse.Namespace, files: outputs.Outputs) -> Report:
    report = saved.load(args.saved)
    held = {suite: results for suite, results in report.suites.items() if results}
    wanted = [f"{suite} by {args.sweep}" if args.sweep else suite for suite in args.suites]
    if not held or not held.keys() >= set(wanted):
        raise ValueError(f"{args.saved} holds only these suites: {', '.join(held) or 'none'}")
    report.suites = {suite: held[suite] for suite in wanted or held}
    table.print_machine(files.console, report.machine)
    for suite, results in report.suites.items():
        table.print_suite(files.console, suite, results, report.machine)
    files.write_json(saved.to_json(report))
    return report


def _choose_peers(wanted: list[str] | None, device: str) -> list[str]:
    available = CPU_PEERS if device == "cpu" else GPU_PEERS
    for peer in wanted or ():
        if peer not in (*available, "none"):
            raise ValueError(f"peer '{peer}' does not run on {device}; there are: {', '.join(available)}")
    return [peer for peer in available if (peer in wanted if wanted else not flash_attention.is_missing(peer))]


def _run(args: argparse.Namespace, files: outputs.Outputs) -> Report:
    require("torch", extra="torch", purpose="timing")
    only_cpu_suites = args.suites and CPU_SUITES.keys() >= set(args.suites)
    device = choose_device(args.device or ("cpu" if only_cpu_suites else None))
    suites = selection.select(args, device)
    peers = _choose_peers(args.peers, device)
    # These load PyTorch, which --help and --from should not wait for.
    from onchip._tools.bench import machine, measure

    every_case = [case for cases in suites.values() for case in cases]
    if device != "cpu":
        compile_ahead(every_case)
    report = Report(machine.describe(device, every_case))
    table.print_machine(files.console, report.machine)
    saves_each_case = files.json and not files.json.is_stream  # so that a run that is killed keeps its results
    try:
        for suite, cases in suites.items():
            survey = is_survey(suite)
            rivals = peers[:1] if survey and args.peers is None else peers
            with progress_bar(suite, len(cases)) as advance:
                for case in cases:
                    advance(0, f"{suite}: {case.label:<28}")
                    result = measure.measure(case, rivals, device, args.rounds, survey=survey)
                    report.suites.setdefault(suite, []).append(result)
                    if saves_each_case:
                        files.write_json(saved.to_json(report))
                    advance(1)
            table.print_suite(files.console, suite, report.suites[suite], report.machine)
    finally:
        if report.suites and not saves_each_case:
            files.write_json(saved.to_json(report))
    return report
