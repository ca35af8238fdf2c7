"""Show the backends, GPUs, NVRTC and kernel cache, and what to install if something is missing."""

import argparse
import json
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from onchip import __version__
from onchip._info import Gpu, Info, info
from onchip._tools.text import aligned


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(args: argparse.Namespace) -> None:
    found = info()
    if args.json:
        print(json.dumps({"version": __version__, "gpu_ready": not _gpu_needs(found), **asdict(found)}, indent=1))
    else:
        print(aligned(describe(found)))


def describe(found: Info) -> dict[str, str]:
    needs = _gpu_needs(found)
    nvrtc = f"{_cuda_version(found.nvrtc_version)}, {found.nvrtc_path}"
    return {
        "onchip": __version__,
        "CPU backend": f"ready: {found.cpu_instruction_set}, {found.cpu_threads} threads",
        "GPU backend": f"needs {' and '.join(needs)}" if needs else "ready",
        "driver": f"CUDA {_cuda_version(found.driver_version)}" if found.driver_version else found.driver_problem,
        **{f"GPU {index}": _describe_gpu(gpu) for index, gpu in enumerate(found.gpus)},
        "NVRTC": nvrtc if found.nvrtc_version else found.nvrtc_problem,
        "kernel cache": _describe_cache(found.cache_directory),
        "PyTorch": _pytorch_version(),
    }


def _gpu_needs(found: Info) -> list[str]:
    present = {
        "an NVIDIA driver": found.driver_version,
        "a GPU of compute capability 8.0 or later": any(gpu.supported for gpu in found.gpus),
        "NVRTC": found.nvrtc_version,
    }
    return [part for part, is_there in present.items() if not is_there]


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _describe_gpu(gpu: Gpu) -> str:
    verdict = f"supported, with the kernels for {gpu.arch}" if gpu.supported else "not supported"
    return f"{gpu.name}, sm_{gpu.compute_major}{gpu.compute_minor}, {gpu.multiprocessors} SMs: {verdict}"


def _describe_cache(directory: str) -> str:
    if not directory:
        return "none; set ONCHIP_CACHE_DIR to keep compiled kernels"
    sizes = [path.stat().st_size for path in Path(directory).glob("*.cubin")]
    return f"{directory} ({len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB)"


def _pytorch_version() -> str:
    try:
        return metadata.version("torch")  # importing it would take seconds
    except metadata.PackageNotFoundError:
        return "not installed; GPU tensors, gradients and `onchip bench` need it: pip install torch"
