"""Measure the memory and the tensor cores of a Hopper GPU."""

import argparse

from onchip._tools.devices import choose_device
from onchip._tools.errors import CommandError, require
from onchip.cli import arguments, outputs
from onchip.cli.probe_tables import print_findings
from onchip.cli.terminal import plain_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=arguments.device, help="cuda or cuda:N (default: the first Hopper GPU)")
    outputs.add_arguments(parser)


def execute(args: argparse.Namespace) -> None:
    files = outputs.Outputs(args)
    require("torch", extra="torch", purpose="probing")
    device = choose_device(args.device)
    if device == "cpu":
        why = "not the CPU" if args.device else "and PyTorch sees none; `onchip info` shows what this machine has"
        raise CommandError(f"probing needs a Hopper GPU (H100 or H200), {why}")

    # These load PyTorch and matplotlib, which --help should not wait for.
    from onchip._tools.probe.experiments import probe

    found = probe(device)
    files.write_json(found.to_json())
    print_findings(plain_console(quiet=files.prints_json), found)
    if args.plot:
        from onchip._tools.probe.plot import draw

        files.write_plot(draw(found))
