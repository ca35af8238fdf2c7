"""Run attention on the q, k and v of a safetensors file, and write the output."""

import argparse
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from onchip._tools.devices import choose_device
from onchip._tools.files import OutputFile
from onchip._tools.run import float64_check, tensor_files
from onchip._tools.run.attend import attend, prepare, refuse_if_heads_first
from onchip._tools.run.tensor_files import REQUIRED, Arrays
from onchip._tools.text import aligned, head_dims_label
from onchip.cli import arguments, run_options
from onchip.cli.progress import progress_bar

GPU_TYPES = ("bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help=f"holds q, k, v, and may hold {', '.join(tensor_files.OPTIONAL)}")
    add("--output", "-o", type=Path, metavar="FILE", help="default: NAME.out.safetensors in the current folder")
    add("--force", "-f", action="store_true", help="replace the output file if it exists")
    add("--lse", action="store_true", help="write the LSE too")
    add("--check", action="store_true", help="print the error against float64, and fail if it is not finite")
    names = arguments.list_of(str)
    add("--ignore", type=names, action="extend", default=[], metavar="LIST", help="tensors and metadata to leave out")
    add("--device", type=arguments.device, help="cpu, cuda or cuda:N (default: a GPU for bf16 and fp16, if any)")
    add("--dtype", type=arguments.dtype, help="convert q, k and v to bf16, fp16 or fp32 first")
    run_options.add_arguments(parser)


def execute(args: argparse.Namespace) -> None:
    arrays, metadata, unused = tensor_files.read_inputs(args.file, args.ignore)
    output = OutputFile(args.output or Path(f"{args.file.stem}.out.safetensors"), force=args.force, inputs=[args.file])
    options, unread = run_options.resolve(args, metadata, arrays)
    layout = options.pop("layout", None)
    if layout is None:
        refuse_if_heads_first(arrays["q"], arrays["k"])
    arrays |= {name: prepare(name, arrays[name], args.dtype, layout == "bhsd") for name in REQUIRED}
    run_options.refuse_unaligned_causal(args, metadata, arrays)
    device = choose_device(args.device or (None if arrays["q"].dtype.name in GPU_TYPES else "cpu"))

    out, lse = attend(arrays, options, device)
    results = {"out": out.swapaxes(1, 2) if layout == "bhsd" else out} | ({"lse": lse} if args.lse else {})
    output.write(save({name: np.ascontiguousarray(array) for name, array in results.items()}))

    settings = [f"{name}={value}" for name, value in options.items()] + [x for x in arrays if x not in REQUIRED]
    fields = {"input": _describe(arrays), "options": ", ".join(settings) or "none"}
    if unused or unread:
        fields["ignored"] = ", ".join([*unused, *(f"metadata '{key}'" for key in unread)])
    fields["device"] = device
    fields["wrote"] = f"{output.path}: " + ", ".join(f"{name} {list(x.shape)}" for name, x in results.items())
    if args.check:
        with progress_bar("checking", out.size) as advance:
            error = float64_check.compare(out, arrays, options, advance)
        rounding = f"rounding to {out.dtype.name} alone: {error.of_rounding:.2e}"
        fields["error"] = f"{error.relative:.2e} relative to float64 ({rounding}), largest {error.largest:.2e}"
    print(aligned(fields))
    if args.check and not np.isfinite(error.relative):
        spoiled = [name for name, array in (arrays | {"out": out}).items() if not np.isfinite(array).all()]
        raise RuntimeError(f"the check failed; NaN or infinity is in: {', '.join(spoiled) or 'the float64 result'}")


def _describe(arrays: Arrays) -> str:
    q, k, v = (arrays[name] for name in REQUIRED)
    batch = f"{len(arrays['cu_seqlens_q']) - 1} packed sequences" if q.ndim == 3 else f"batch {len(q)}"
    return (
        f"{q.dtype.name}, {batch}, {q.shape[-3]} queries, {k.shape[-3]} keys, "
        f"{q.shape[-2]}/{k.shape[-2]} heads, {head_dims_label(q.shape[-1], v.shape[-1])}"
    )
