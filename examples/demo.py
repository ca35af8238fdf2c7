"""Attention on real activations: error, time and memory of onchip beside unfused attention and PyTorch's fused one."""

import ctypes
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import onchip
from onchip._tools.bench.timing import race, race_on_cpu
from onchip._tools.devices import choose_device
from onchip._tools.text import duration

SAMPLE = Path(__file__).parent / "data" / "smollm2.safetensors"


def unfused(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """Causal attention as the textbook has it, with the whole score matrix in memory."""
    _, tokens, heads, dim = q.shape
    q, k, v = (x.to(dtype).transpose(1, 2).repeat_interleave(heads // x.shape[2], dim=1) for x in (q, k, v))
    later_keys = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu(1)
    scores: Tensor = (q * dim**-0.5 @ k.mT).masked_fill_(later_keys, -torch.inf)
    return (scores.softmax(dim=-1) @ v).transpose(1, 2)


def pytorch_fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def peak_gpu_bytes(call: Callable[[], Tensor]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def peak_cpu_bytes(call: Callable[[], Tensor]) -> float:
    """How far the process's resident memory rises during the call; NaN where the system does not tell."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])

    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse, unseen, what earlier ones freed
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    except (OSError, AttributeError):
        return float("nan")
    before = status("VmRSS")
    out = call()  # kept, so that the reading below counts it
    peak = status("VmHWM")
    del out
    return peak - before


def main() -> None:
    device = choose_device()
    on_gpu = device != "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    sample = load_file(SAMPLE, device=device)
    q, k, v = sample["q"], sample["k"], sample["v"]
    calls: dict[str, Callable[[], Tensor]] = {
        "onchip": lambda: onchip.attention(q, k, v, causal=True),
        "PyTorch, fused": partial(pytorch_fused, q, k, v),
        "unfused": partial(unfused, q, k, v, q.dtype),
        "unfused, float32": lambda: unfused(q, k, v, torch.float32).to(q.dtype),
    }
    print(f"One layer of SmolLM2-135M-Instruct: {q.shape[1]} tokens, {q.shape[2]}/{k.shape[2]} heads, causal, BF16")
    print(f"On {torch.cuda.get_device_name() if on_gpu else 'the CPU, as PyTorch sees no supported GPU'}\n", flush=True)

    exact = unfused(q, k, v, torch.float64)
    errors = {name: float((call() - exact).norm() / exact.norm()) for name, call in calls.items()}
    seconds = (race if on_gpu else race_on_cpu)(calls)
    print(f"{'':<16}{'error':>10}{'time':>12}{'memory':>12}")
    for name, call in calls.items():
        megabytes = (peak_gpu_bytes if on_gpu else peak_cpu_bytes)(call) / 1e6
        print(f"{name:<16}{errors[name]:>10.2e}{duration(seconds[name]):>12}{megabytes:>9.1f} MB")
    print(f"\nError is relative to float64. Memory is a call's peak, with the output's {q.nbytes / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
