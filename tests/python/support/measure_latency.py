"""Prints, as JSON, the latencies that a fresh process sees on the GPU."""

import json
import statistics
import time
from pathlib import Path

import torch

import onchip
from onchip._info import info


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def call_and_wait(q):
    onchip.attention(q, q, q, causal=True)
    torch.cuda.synchronize()


def host_seconds(function, q, **options):
    """Bursts are short enough never to fill the launch queue."""
    bursts = []
    for _ in range(30):
        torch.cuda.synchronize()
        bursts.append(seconds(lambda: [function(q, q, q, **options) is None for _ in range(100)]) / 100)
    return statistics.median(bursts)


def cached_files():
    return sorted(str(path) for path in Path(info().cache_directory).rglob("*"))


def main():
    tokens = torch.randn(1, 2_000, 2, 128, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    figures = {"first_call": seconds(call_and_wait, tokens[:, :1]), "files_after_first": cached_files()}
    figures["slowest_later_call"] = max(seconds(call_and_wait, tokens[:, :length]) for length in range(2, 2_001))
    figures["files_after_all"] = cached_files()
    q = torch.randn(2, 128, 8, 128, dtype=torch.bfloat16, device="cuda")
    figures["host"] = host_seconds(onchip.attention, q, causal=True)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    figures["pytorch_host"] = host_seconds(sdpa, q.transpose(1, 2), is_causal=True)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
