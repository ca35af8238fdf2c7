"""Splits one causal sequence across processes, and compares each strategy with attention in one process.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each process takes a GPU if there are enough of them; otherwise all run on the CPU.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import onchip
import onchip.distributed
from onchip.distributed import shard, unshard


def both_passes(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> list[Tensor]:
    """The output, and the gradients of q, k and v."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves, causal=True)
    return [out.detach(), *torch.autograd.grad((out * d_out).sum(), leaves)]


def compare(device: str) -> None:
    ranks = dist.get_world_size()
    tokens, dtype = (8192 * ranks, torch.bfloat16) if device == "cuda" else (128 * ranks, torch.float32)
    torch.manual_seed(0)  # so that all ranks make the same sequence; a model would make only its own shard
    whole = [torch.randn(1, tokens, heads, 128, dtype=dtype, device=device) for heads in (2 * ranks, 2, 2, 2 * ranks)]
    expected = both_passes(onchip.attention, *whole)

    for strategy in ("ring", "ulysses"):
        results = both_passes(partial(onchip.distributed.attention, strategy=strategy), *map(shard, whole))
        pairs = zip(map(unshard, results), expected, strict=True)
        difference = max(float((got - want).norm() / want.norm()) for got, want in pairs)
        if dist.get_rank() == 0:
            print(f"{strategy}: {tokens} tokens on {ranks} ranks differ from one process by {difference:.1e}")


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timedelta(seconds=60))
    compare("cuda" if on_gpus else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
