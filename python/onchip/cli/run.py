"""Run attention on the q, k and v of a safetensors file, and write the output."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import onchip
from onchip._tools.devices import choose_device
from onchip._tools.errors import CommandError
from onchip._tools.run import float64_check, tensor_files
from onchip._tools.run.tensor_files import REQUIRED, Arrays
from onchip._tools.text import DTYPE_NAMES, head_dims_label
from onchip.cli import arguments, run_options
from onchip.cli.terminal import print_fields, progress_bar

GPU_TYPES = ("bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help=f"holds q, k, v, and may hold {', '.join(tensor_files.OPTIONAL)}")
    add("--output", "-o", type=Path, metavar="FILE", help="default: NAME.out.safetensors in the current folder")
    add("--force", "-f", action="store_true", help="replace the output file if it exists")
    add("--lse", action="store_true", help="write the LSE too")
    add("--check", action="store_true", help="print the error against float64")
    add("--device", type=arguments.device, help="cpu, cuda or cuda:N (default: a Hopper GPU for bf16 and fp16, if any)")
    add("--dtype", type=arguments.dtype, help="convert q, k and v to bf16, fp16 or fp32 first")
    run_options.add_arguments(parser)


def execute(args: argparse.Namespace) -> None:
    arrays, metadata, unused = tensor_files.read_inputs(args.file)
    options = run_options.resolve(args, metadata)
    output = args.output or Path(f"{args.file.stem}.out.safetensors")
    tensor_files.check_writable(output, source=args.file, force=args.force)
    heads_first = options.pop("layout", None) == "bhsd"
    arrays |= {name: _prepare(name, arrays[name], args.dtype, heads_first) for name in REQUIRED}
    device = choose_device(args.device or (None if arrays["q"].dtype.name in GPU_TYPES else "cpu"))

    out, lse = _attend(arrays, options, device)
    results = {"out": out.swapaxes(1, 2) if heads_first else out} | ({"lse": lse} if args.lse else {})
    tensor_files.write(output, results, force=args.force)

    settings = [f"{name}={value}" for name, value in options.items()] + [x for x in arrays if x not in REQUIRED]
    fields = {"input": _describe(arrays), "options": ", ".join(settings) or "none"}
    if unused:
        fields["ignored"] = ", ".join(unused)
    fields["device"] = device
    fields["wrote"] = f"{output}: " + ", ".join(f"{name} {list(array.shape)}" for name, array in results.items())
    if args.check:
        with progress_bar("checking", out.size) as advance:
            error = float64_check.compare(out, arrays, options, advance)
        fields["error"] = (
            f"{error.relative:.2e} relative to float64 (rounding to {out.dtype.name} alone: {error.of_rounding:.2e}), "
            f"largest {error.largest:.2e}"
        )
    print_fields(fields)


def _prepare(name: str, array: NDArray[Any], dtype: str | None, heads_first: bool) -> NDArray[Any]:
    if dtype is None and array.dtype.name not in DTYPE_NAMES:
        raise CommandError(f"{name} is {array.dtype.name}; convert it with --dtype bf16, fp16 or fp32")
    if heads_first and array.ndim != 4:
        raise CommandError(f"{name} has shape {list(array.shape)}; layout bhsd expects [batch, heads, seq, dim]")
    return (array.swapaxes(1, 2) if heads_first else array).astype(dtype or array.dtype, copy=False)


def _attend(arrays: Arrays, options: dict[str, Any], device: str) -> tuple[NDArray[Any], NDArray[Any]]:
    if device == "cpu":
        return _attention(arrays, options)
    import torch

    # PyTorch and NumPy cannot exchange bfloat16, so everything crosses as bytes.
    def to_gpu(array: NDArray[Any]) -> torch.Tensor:
        raw = torch.tensor(array.reshape(-1).view(np.uint8), device=device)
        return raw.view(getattr(torch, array.dtype.name)).view(array.shape)

    def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
        raw = tensor.reshape(-1).view(torch.uint8).cpu().numpy()
        return raw.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)

    if "cu_seqlens_q" in arrays:
        _check_offsets(arrays)
    out, lse = _attention({name: to_gpu(array) for name, array in arrays.items()}, options)
    return to_numpy(out), to_numpy(lse)


def _attention(tensors: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    results: tuple[Any, Any] = onchip.attention(**tensors, **options, return_lse=True)
    return results


def _check_offsets(arrays: Arrays) -> None:
    """The library cannot look at offsets on a GPU without waiting for it; here they are still on the host."""
    for name, tokens in (("cu_seqlens_q", arrays["q"]), ("cu_seqlens_k", arrays["k"])):
        if name in arrays and tokens.ndim and (np.diff([0, *arrays[name].flat, len(tokens)]) < 0).any():
            raise CommandError(f"{name} must never fall, and must stay between 0 and {len(tokens)}")


def _describe(arrays: Arrays) -> str:
    q, k, v = (arrays[name] for name in REQUIRED)
    batch = f"{len(arrays['cu_seqlens_q']) - 1} packed sequences" if q.ndim == 3 else f"batch {len(q)}"
    return (
        f"{q.dtype.name}, {batch}, {q.shape[-3]} queries, {k.shape[-3]} keys, "
        f"{q.shape[-2]}/{k.shape[-2]} heads, {head_dims_label(q.shape[-1], v.shape[-1])}"
    )
