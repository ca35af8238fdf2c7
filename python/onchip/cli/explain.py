"""Say where the time of a shape or a model goes; needs no GPU."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from onchip._tools.explain import DTYPES, explain
from onchip._tools.explain.call import Explanation
from onchip._tools.explain.config import config_file
from onchip._tools.explain.gpus import DATASHEETS
from onchip._tools.explain.measure import measure
from onchip._tools.text import aligned
from onchip.cli import arguments, outputs

PASSED_ON = """model batch q_len kv_len heads kv_heads dtype causal window backward page_size fp8_cache absorbed top_k
    device probe"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, arguments.positive
    add("--model", type=Path, metavar="CONFIG", help="a Hugging Face config.json, or its folder")
    add("--batch", type=positive, default=1, metavar="N", help="default: 1")
    add("--q-len", type=positive, metavar="N", help="queries, or a model's prompt (default: --kv-len, or 4096)")
    add("--kv-len", type=positive, metavar="N", help="keys, or a model's context (default: --q-len)")
    add("--dtype", type=arguments.one_of(DTYPES), default="bf16", help="bf16 (default), fp16 or fp8")
    add("--fp8-cache", action="store_true", help="keys and values lie in FP8 pages")
    add("--device", help=f"{', '.join(DATASHEETS)} or cuda:N (default: the GPU that is present, else h100)")
    add("--probe", type=Path, metavar="FILE", help="take the rates that `onchip probe --json FILE` measured")
    add("--measure", action="store_true", help="also run the attention, and give the share of peak that it reaches")
    outputs.add_arguments(parser)
    add = parser.add_argument_group("one attention call, in place of --model").add_argument
    arguments.add_attention_flags(add)
    add("--page-size", type=positive, metavar="N", help="paged_attention, with pages of N tokens")
    add("--absorbed", action="store_true", help="MLA with V as a part of K (default: one KV head of 576/512)")
    add("--top-k", type=positive, metavar="N", help="sparse attention: each query lists N keys")


def execute(args: argparse.Namespace) -> None:
    files = outputs.Outputs(args, args.probe, args.model and config_file(args.model))
    head_dim, v_head_dim = args.head_dim or (None, None)
    found = explain(head_dim=head_dim, v_head_dim=v_head_dim, **{key: getattr(args, key) for key in PASSED_ON.split()})
    if isinstance(found, Explanation):
        calls = {"attention": found}
    else:
        calls = {"prefill attention": found.prefill.attention[0], "decode attention": found.decode.attention[0]}
    measured = {name: measure(call) for name, call in calls.items()} if args.measure else {}

    extra = {"measured": {name: asdict(result) for name, result in measured.items()}} if measured else {}
    files.write_json(json.dumps(asdict(found) | extra, indent=1) + "\n")
    if not files.prints_json:
        print(aligned(found.fields() | {f"measured {name}": str(result) for name, result in measured.items()}))
        print(f"\n{found.advice}")
    if args.plot:
        from onchip._tools.explain.plot import draw

        files.write_plot(draw(found, calls, measured))
