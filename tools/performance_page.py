"""Writes the measured parts of docs/performance.md from the runs of `onchip bench --json` saved in docs/results/.

A part lies between `<!-- results: NAME -->` and `<!-- end -->`. It is left as it is until its suites have been saved.
"""

import argparse
import re
import statistics
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from onchip._tools.bench import results as names
from onchip._tools.bench import saved
from onchip._tools.bench.cases import Case
from onchip._tools.bench.plans import predicted_over_measured
from onchip._tools.bench.ratios import E4M3_LEADS, ESTIMATED, INT8_OVER_16_BITS, RANK_SPREAD, describe_estimates, ratios
from onchip._tools.bench.results import OURS, Machine, Result
from onchip._tools.files import OutputFile
from onchip._tools.text import figure

DOCS = Path(__file__).parents[1] / "docs"
PART = re.compile(r"<!-- results: (\S+) -->\n(.*?)<!-- end -->", re.DOTALL)
PEERS = {
    "cudnn": "cuDNN",
    "flash": "PyTorch's `flash`",
    "efficient": "PyTorch's `efficient`",
    "flex": "FlexAttention",
    "fused": "PyTorch",
    names.DEFAULT_SDPA: "PyTorch",
    "fa3": "FA3",
    "fa4": "FA4",
    "flashmla": "FlashMLA",
    **{name: f"{names.title_of(peer)}, est." for peer, name in ESTIMATED.items()},
}
# The ratios that get a column, by what onchip is compared with.
RIVALS = PEERS | {
    names.UNQUANTIZED: "onchip in BF16",
    names.UNSHARED: "unshared",
    names.CONTIGUOUS: "contiguous BF16",
    names.CHAIN: "a chain",
    names.PLAIN_PAGES: "BF16 pages of 16",
    names.APART: "a call for each part",
}
MODEL_PEERS = ("cudnn", "flash", "flex")
MMA_PEERS = ("flash", "efficient")
NVLINK_BYTES_PER_SECOND = 450e9
SMS, SMS_BESIDE_NCCL = 132, 124


@dataclass(frozen=True)
class Row:
    result: Result
    machine: Machine
    ratios: dict[str, float]

    @property
    def case(self) -> Case:
        return self.result.case

    @property
    def seconds(self) -> float:
        return self.result.seconds[OURS]

    @property
    def peers(self) -> list[str]:
        """Those that ran or are estimated, fastest first."""
        return sorted((name for name in PEERS if name in self.ratios), key=self.ratios.__getitem__)


Suites = dict[str, list[Row]]
Column = tuple[str, Callable[[Row], str | None]]  # a title, and the cell of a row


def ratio_column(title: str, name: str) -> Column:
    return title, lambda row: f"{row.ratios[name]:.2f}" if name in row.ratios else None


def time_column(title: str, entrant: str = OURS, per_second: float = 1e6) -> Column:
    return title, lambda row: figure(time * per_second) if (time := row.result.seconds.get(entrant)) else None


def speed_column(title: str, entrant: str = OURS) -> Column:
    return (
        title,
        lambda row: figure(row.case.flops / time / 1e12) if (time := row.result.seconds.get(entrant)) else None,
    )


def _share_of_bandwidth(row: Row) -> str | None:
    read = row.machine.read_bandwidth
    return f"{row.case.bytes_moved / row.seconds / read:.0%}" if read else None


def _lead_over_best(row: Row) -> str | None:
    return f"{row.ratios[row.peers[0]]:.2f} ({PEERS[row.peers[0]]})" if row.peers else None


BEST_PEER: Column = "Times the best peer", _lead_over_best
TIME = time_column("µs")
TFLOPS = speed_column("TFLOP/s")
GFLOPS: Column = "GFLOP/s", lambda row: figure(row.case.flops / row.seconds / 1e9)
MEBIBYTES: Column = "MiB", lambda row: f"{row.case.bytes_moved / 2**20:,.0f}"
BANDWIDTH: Column = "GB/s", lambda row: figure(row.case.bytes_moved / row.seconds / 1e9)
SHARE: Column = "Share of bandwidth", _share_of_bandwidth


def markdown(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    header = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    return "\n".join(header + [f"| {' | '.join(cells)} |" for cells in lines])


def table(rows: list[Row], *columns: Column, rivals: Iterable[str] = RIVALS) -> str:
    """With a column for each rival too."""
    columns += tuple(ratio_column(f"Times {RIVALS[name]}", name) for name in rivals)
    if BEST_PEER not in columns and any(len(row.peers) > 1 for row in rows):
        columns += (BEST_PEER,)
    return bare_table(rows, *columns)


def bare_table(rows: list[Row], *columns: Column) -> str:
    """A line for each case. A column that would be empty is left out."""
    filled = [(title, cell) for title, cell in columns if any(map(cell, rows))]
    lines = ([f"`{row.case.label}`", *(cell(row) or "-" for _, cell in filled)] for row in rows)
    return markdown(["Case", *(title for title, _ in filled)], lines)


def mean(column: list[float], what: str, cases: int) -> str:
    share = "" if len(column) == cases else f"; {len(column)} of {cases} cases"
    return f"**{statistics.geometric_mean(column):.3f} {what}** (least {min(column):.3f}{share})"


def means(rows: list[Row], peers: Iterable[str] = PEERS) -> str:
    leads = {PEERS[name]: [row.ratios[name] for row in rows if name in row.ratios] for name in peers}
    raced = {name for row in rows for name in row.peers}
    if len(raced) > 1 or not raced <= set(peers):
        estimated = not raced.isdisjoint(ESTIMATED.values())
        leads["the best peer" + ", est." * estimated] = [row.ratios[row.peers[0]] for row in rows if row.peers]
    parts = [mean(column, f"times {peer}", len(rows)) for peer, column in leads.items() if column]
    return f"Geometric means: {'; '.join(parts)}." if parts else ""


def plain(*columns: Column) -> Callable[[list[Row]], Iterator[str]]:
    return lambda rows: iter((table(rows, *columns), means(rows)))


def eight_bits(rows: list[Row]) -> Iterator[str]:
    with_quantizer = "With the quantiser, times onchip in BF16"
    quantizer = time_column("Quantiser, µs", names.QUANTIZER)
    yield from plain(TFLOPS, quantizer, ratio_column(with_quantizer, names.QUANTIZING))(rows)
    if any(names.INT8 in row.ratios for row in rows):
        yield "INT8, in the same race:"
        yield bare_table(
            rows,
            speed_column("TFLOP/s", names.INT8),
            ratio_column("Share of FP8's speed", names.INT8),
            ratio_column("Times onchip in BF16", INT8_OVER_16_BITS),
            ratio_column(with_quantizer, names.INT8_QUANTIZING),
        )
    if any(names.PLAIN_E4M3 in row.ratios for row in rows):
        yield "Plain E4M3 inputs through `compat.fa3`, in the same race:"
        yield bare_table(
            rows,
            speed_column("TFLOP/s", names.PLAIN_E4M3),
            ratio_column("Share of FP8's speed", names.PLAIN_E4M3),
            *(ratio_column(f"Times {PEERS[peer]}", lead) for peer, lead in E4M3_LEADS.items()),
        )


def survey(rows: list[Row]) -> Iterator[str]:
    def lead(row: Row) -> float:
        return row.ratios["cudnn"]

    raced = [row for row in rows if "cudnn" in row.ratios]
    if not raced:
        raise ValueError("a survey is compared with cuDNN; run it with --peers cudnn")
    kinds = {kind: list(map(lead, members)) for kind, members in groupby(raced, lambda row: row.case.kind)}
    lines = ([f"`{kind}`", f"{statistics.geometric_mean(x):.2f}", f"{min(x):.2f}"] for kind, x in kinds.items())
    yield markdown(["Cases", "Times cuDNN, geometric mean", "Least"], lines)
    slower, worst = sum(lead(row) < 1 for row in raced), min(raced, key=lead)
    yield f"{means(raced)} cuDNN is faster in {slower} of {len(raced)} cases. The worst is `{worst.case.label}`."


def models(rows: list[Row]) -> Iterator[str]:
    for _, members in groupby(rows, lambda row: row.case.measure):
        group = list(members)
        yield table(group, TIME, TFLOPS, BEST_PEER, rivals=MODEL_PEERS)
        yield means(group, MODEL_PEERS)


def functions(rows: list[Row]) -> Iterator[str]:
    yield table(rows, TIME, TFLOPS, ratio_column("Share of the built-in's speed", names.BUILT_IN))
    # Nobody needs a function for a causal mask; that case is there to be compared with the option.
    leads = [row.ratios["flex"] for row in rows if "flex" in row.ratios and row.case.function != "causal"]
    shares = [row.ratios[names.BUILT_IN] for row in rows if names.BUILT_IN in row.ratios]
    columns = {"times FlexAttention": leads, "of the built-in's speed": shares}
    if parts := [mean(column, what, len(rows)) for what, column in columns.items() if column]:
        yield f"Geometric means: {'; '.join(parts)}. That over FlexAttention leaves out the causal mask."


def on_mma(rows: list[Row]) -> Iterator[str]:
    for (measure, is_paged), members in groupby(rows, lambda row: (row.case.measure, bool(row.case.page_size))):
        group = list(members)
        if is_paged:
            yield from decode(group)
        else:
            yield f"The {measure} pass:"
            yield table(group, TFLOPS, rivals=MMA_PEERS)
            yield means(group, MMA_PEERS)


def decode(rows: list[Row]) -> Iterator[str]:
    yield table(rows, MEBIBYTES, TIME, SHARE)
    if read := rows[0].machine.read_bandwidth:
        yield f"The share is of the {read / 1e9:,.0f} GB/s that a plain reduction reads in the same run."


def serving(rows: list[Row]) -> Iterator[str]:
    appends = [row for row in rows if row.case.measure == "append"]
    mixed = [row for row in rows if row.case.mix]
    prefills = [row for row in rows if row not in appends + mixed]
    for group, columns in ((prefills, (TIME, TFLOPS)), (mixed, (TIME,)), (appends, (TIME, BANDWIDTH))):
        if group:
            yield table(group, *columns)


def ring(rows: list[Row]) -> Iterator[str]:
    def slowest(row: Row) -> float:
        return max(time for name, time in row.result.seconds.items() if name.startswith(names.RANK))

    def speed_up(*, hidden: bool, sms: int = SMS) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            case, ranks = row.case, row.case.ranks
            compute = max(slowest(row), row.seconds / ranks) * SMS / sms
            elements = case.batch * case.kv_len // ranks * case.kv_heads * (case.head_dim + case.v_head_dim)
            keys = 2 * elements / NVLINK_BYTES_PER_SECOND
            gradients = 2 * keys if case.measure == "backward" else 0  # dK and dV travel in float32
            waiting = gradients if hidden else (ranks - 1) * keys + ranks * gradients
            return f"{row.result.seconds[names.SINGLE] / (compute + waiting):.1f}"

        return cell

    yield table(
        rows,
        time_column("One call, ms", names.SINGLE, 1e3),
        time_column("All ranks in turn, ms", OURS, 1e3),
        ratio_column("Over one call", names.SINGLE),
        ("Slowest rank, ms", lambda row: figure(slowest(row) * 1e3)),
        ratio_column("Over the fastest", RANK_SPREAD),
    )
    yield (
        "**What follows is computed, not measured.** It is the ring's speed-up over one call on one GPU, if NVLink "
        f"carries its datasheet's {NVLINK_BYTES_PER_SECOND / 1e9:.0f} GB/s each way. A rank takes the slowest one's "
        "time, or the mean of the ranks in turn if that is longer. The backward pass's last transfer is never hidden."
    )
    yield table(
        rows,
        ("Transfers hidden", speed_up(hidden=True)),
        (f"The same, on {SMS_BESIDE_NCCL} SMs", speed_up(hidden=True, sms=SMS_BESIDE_NCCL)),
        ("None hidden", speed_up(hidden=False)),
    )


def predictions(*suites: list[Row]) -> Iterator[str]:
    lines = []
    for name, rows in zip(PREDICTED, suites, strict=True):
        found = [ratio for row in rows if (ratio := predicted_over_measured(row.result, row.machine))]
        lines.append([f"`{name}`", str(len(found)), *(f"{end(found):.2f}" if found else "-" for end in (min, max))])
    yield markdown(["Suite", "Cases", "Least", "Most"], lines)


PREDICTED = ("forward", "backward", "fp8", "fp8-d64", "decode")
# What writes each part, from the rows of the suite of that name.
PARTS: dict[str, Callable[..., Iterator[str]]] = {
    "forward": plain(TFLOPS),
    "ragged": plain(TFLOPS),
    "lengths": survey,
    "sparse": plain(TIME, TFLOPS),
    "shapes": plain(TIME, TFLOPS),
    "backward": plain(TFLOPS, ratio_column("Speed with `deterministic`", names.DETERMINISTIC)),
    "lengths-backward": survey,
    "models": models,
    "model-variants": models,
    **dict.fromkeys(("fp8", "fp8-d64", "int8"), eight_bits),
    "decode": decode,
    "serving": serving,
    "mla": plain(TIME, TFLOPS, BANDWIDTH),
    **dict.fromkeys(("wide", "wide-backward", "mma", "mma-backward"), on_mma),
    "masks": lambda rows: iter([table(rows, TIME, TFLOPS)]),
    "functions": functions,
    "functions-backward": functions,
    "ring": ring,
    "predictions": predictions,
    "host": lambda rows: iter([table(rows, TIME, time_column("PyTorch, µs", names.DEFAULT_SDPA))]),
    "cpu": plain(GFLOPS),
    "cpu-backward": plain(GFLOPS),
}


def read_suites(folder: Path) -> Suites:
    suites: Suites = {}
    for path in sorted(folder.glob("*.json")):
        report = saved.load(path)
        for suite, results in report.suites.items():
            part = f"{suite}:{path.stem}" if suite.startswith("mma") else suite  # run for several architectures
            if part in suites or suite not in PARTS:
                raise ValueError(f"{path} holds suite '{suite}', which is in another file or has no part on the page")
            if not results or any(result.failed for result in results):
                raise ValueError(f"{path}: suite '{suite}' is empty, or onchip failed in it")
            suites[part] = [Row(result, report.machine, ratios(suite, result, report.machine)) for result in results]
    return suites


def regenerate(page: str, suites: Suites) -> str:
    def rewrite(part: re.Match[str]) -> str:
        needed = PREDICTED if part[1] == "predictions" else (part[1],)
        if not suites.keys() >= set(needed):
            return part[0]
        machines = dict.fromkeys(f"{row.machine.name}; {row.machine.software}" for x in needed for row in suites[x])
        paragraphs = [
            *PARTS[part[1].partition(":")[0]](*(suites[x] for x in needed)),
            f"Measured on {' and on '.join(machines)}.",
        ]
        if rows := suites.get(part[1]):
            paragraphs.append(describe_estimates(part[1], [row.result for row in rows], rows[0].machine))
        wrapped = (x if x.startswith("|") else textwrap.fill(x, 120, break_on_hyphens=False) for x in paragraphs if x)
        return "\n\n".join([f"<!-- results: {part[1]} -->", *wrapped, "<!-- end -->"])

    return PART.sub(rewrite, page)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is stale")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of the page and of results/")
    args = parser.parse_args(argv)
    path = args.docs / "performance.md"
    page = path.read_text(encoding="utf-8")
    try:
        suites = read_suites(args.docs / "results")
        fresh = regenerate(page, suites)
    except ValueError as error:
        parser.exit(1, f"{error}\n")
    if args.check and fresh != page:
        print(f"{path} is stale; run `make performance-page`", file=sys.stderr)
        return 1
    if fresh != page:
        OutputFile(path, force=True).write(fresh.encode())
    print(f"{path} is up to date with these suites: {', '.join(suites) or 'none'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
