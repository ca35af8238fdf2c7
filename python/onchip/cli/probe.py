"""Measure the memory and the tensor cores of a Hopper GPU."""

import argparse
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from onchip._tools.devices import choose_device
from onchip._tools.explain.gpus import datasheet_of
from onchip._tools.extras import require
from onchip._tools.probe.findings import Findings, Strided, WorkingSet
from onchip.cli import arguments, outputs

SET_TITLES = ("working set", "GB/s", "latency, ns", "cycles")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=arguments.device, help="cuda or cuda:N (default: the first Hopper GPU)")
    outputs.add_arguments(parser)


def execute(args: argparse.Namespace) -> None:
    files = outputs.Outputs(args)
    require("torch", extra="torch", purpose="probing")
    device = choose_device(args.device)
    if device == "cpu":
        why = "not the CPU" if args.device else "and PyTorch sees none; `onchip info` shows what this machine has"
        raise RuntimeError(f"probing needs a Hopper GPU (H100 or H200), {why}")

    # These load PyTorch and matplotlib, which --help should not wait for.
    from onchip._tools.probe.experiments import probe

    found = probe(device)
    files.write_json(found.to_json())
    _print_findings(files.console, found)
    if args.plot:
        from onchip._tools.probe.plot import draw

        files.write_plot(draw(found))


def _print_findings(console: Console, found: Findings) -> None:
    console.print(f"{found.gpu}: {found.multiprocessors} SMs, {_size(found.l2_bytes)} of L2")
    for table in (
        _table(("level", *SET_TITLES), ((name, *_cells(level)) for name, level in found.levels.items())),
        _peaks(found),
        _table(("shared memory", *SET_TITLES[1:]), map(_cells, found.shared_memory)),
        _table(("L2 and HBM", *SET_TITLES[1:]), map(_cells, found.global_memory)),
        _strides("HBM: 16 bytes of every", found.hbm_strides),
        _strides("shared memory: 4 bytes of every", found.bank_strides),
    ):
        console.print(table)


def _peaks(found: Findings) -> Table:
    sheet = datasheet_of(found.gpu, found.multiprocessors)

    def row(name: str, measured: float, stated: float | None, unit: float, clock: str) -> tuple[str, ...]:
        beside = (f"{stated / unit:,.0f}", f"{measured / stated:.0%}") if stated else ("-", "-")
        return (name, f"{measured / unit:,.0f}", *beside, clock)

    stated = {"bf16": sheet.flops, "fp8": sheet.fp8_flops} if sheet else {}
    rows = [row("HBM, GB/s", found.levels["HBM"].bytes_per_second, sheet.bandwidth if sheet else None, 1e9, "-")]
    rows += [
        row(f"{dtype.upper()}, TFLOP/s", products.flops, stated.get(dtype), 1e12, f"{products.clock_hertz / 1e6:,.0f}")
        for dtype, products in found.products.items()
    ]
    return _table(("peak", "measured", "datasheet", "share", "clock, MHz"), rows)


def _strides(title: str, points: list[Strided]) -> Table:
    dense = points[0].bytes_per_second
    rows = (
        (str(point.stride_bytes), f"{point.bytes_per_second / 1e9:,.0f}", f"{dense / point.bytes_per_second:.1f}")
        for point in points
    )
    return _table((title, "GB/s", "times slower"), rows)


def _cells(point: WorkingSet) -> tuple[str, ...]:
    figures = (point.bytes_per_second / 1e9, point.latency_seconds * 1e9, point.latency_cycles)
    return (_size(point.bytes), *(f"{figure:,.0f}" for figure in figures))


def _size(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(titles[0], *(Column(title, justify="right") for title in titles[1:]), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    return table
