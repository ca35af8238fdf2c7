"""Prints the host time of onchip's calls beside PyTorch's, on the GPU if there is one.

It uses only public names, so that it can measure any release. On the CPU the times include the arithmetic.
"""

import argparse
import contextlib
import cProfile
import json
import os
import pstats
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import onchip
from onchip.compat import fa2, fa3

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BURST = 50  # few enough calls never to fill the launch queue


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def wait():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def step(function, tensors, **options):
    leaves, d_out = [tensor.detach().requires_grad_() for tensor in tensors], torch.ones_like(tensors[0])
    return lambda: torch.autograd.grad(function(*leaves, **options), leaves, d_out)


def cases():
    """Each name has onchip's call, and PyTorch's for the same work."""
    length, heads, dim = (128, 8, 128) if DEVICE == "cuda" else (2, 2, 16)
    qkv = [randn(2, length, heads, dim) for _ in range(3)]
    transposed = [tensor.transpose(1, 2) for tensor in qkv]
    contiguous = [tensor.contiguous() for tensor in transposed]
    q, new = randn(2, 1, heads, dim), randn(2, 1, heads, dim)
    table = torch.arange(2, dtype=torch.int32, device=DEVICE)[:, None]
    lengths = torch.full((2,), length - 1, dtype=torch.int32, device=DEVICE)
    decode, cached = (q, *qkv[1:]), {"cache_seqlens": lengths, "causal": True}

    ours = onchip.scaled_dot_product_attention
    forward, backward = partial(pytorchs, *transposed, is_causal=True), step(pytorchs, transposed, is_causal=True)
    on_contiguous = partial(pytorchs, *contiguous, is_causal=True)
    one_token = partial(pytorchs, q.transpose(1, 2), *transposed[1:])
    return {
        "attention": (partial(onchip.attention, *qkv, causal=True), forward),
        "sdpa": (partial(ours, *transposed, is_causal=True), forward),
        "sdpa, contiguous": (partial(ours, *contiguous, is_causal=True), on_contiguous),
        "override": (forward, forward),
        "paged_attention": (partial(onchip.paged_attention, *decode, table, lengths), one_token),
        "fa2 with_kvcache": (partial(fa2.flash_attn_with_kvcache, *decode, block_table=table, **cached), one_token),
        "fa3 with_kvcache": (partial(fa3.flash_attn_with_kvcache, *decode, page_table=table, **cached), one_token),
        "fa2 with_kvcache, new k, v": (partial(fa2.flash_attn_with_kvcache, *decode, new, new, **cached), one_token),
        "step of attention": (step(onchip.attention, qkv, causal=True), backward),
        "step of sdpa": (step(ours, transposed, is_causal=True), backward),
        "step of override": (backward, backward),
    }


def setting(name):
    return onchip.override_sdpa() if name.endswith("override") else contextlib.nullcontext()


def burst(call):
    """The seconds of one call in a burst. The first, which may compile and finds cold caches, is left out."""
    call()
    wait()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - start) / BURST


def host_seconds(pairs, budget):
    """The medians for each pair of calls. Each round times every call, so that a slow spell affects all alike."""

    def one_round():
        for name, (ours, theirs) in pairs.items():
            with setting(name):
                mine = burst(ours)
            yield mine, burst(theirs)

    list(one_round())
    rounds, end = [], time.perf_counter() + budget
    while time.perf_counter() < end:
        rounds.append(dict(zip(pairs, one_round(), strict=True)))
    return {name: [statistics.median(times[name][side] for times in rounds) for side in (0, 1)] for name in pairs}


def print_profile(name, call):
    # On a GPU the backward pass would otherwise run on a thread that the profiler does not see.
    with setting(name), torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
        for _ in range(1000):
            call()
    print(f"\n{name}: own microseconds and calls for each call, under cProfile")
    functions = pstats.Stats(profile).stats.items()
    for (file, line, function), (_, calls, own, *_) in sorted(functions, key=lambda item: -item[1][2])[:12]:
        print(f"{own * 1e3:8.2f} {calls / 1000:4.0f}  {Path(file).name}:{line} {function}")


def fresh_process():
    """What a new process sees on the GPU, with its kernels in ONCHIP_CACHE_DIR."""

    def seconds(q):
        start = time.perf_counter()
        onchip.attention(q, q, q, causal=True)
        wait()
        return time.perf_counter() - start

    def cached_files():
        return sorted(str(path) for path in Path(os.environ["ONCHIP_CACHE_DIR"]).rglob("*"))

    tokens = randn(1, 2_000, 2, 128)
    wait()
    figures = {"first_call": seconds(tokens[:, :1]), "files_after_first": cached_files()}
    figures["slowest_later_call"] = max(seconds(tokens[:, :length]) for length in range(2, 2_001))
    figures["files_after_all"] = cached_files()
    figures["host"], figures["pytorch_host"] = host_seconds({"attention": cases()["attention"]}, 0.3)["attention"]
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also print the costliest functions of each call")
    parser.add_argument("--fresh", action="store_true", help="print the latencies of first calls instead, as JSON")
    arguments = parser.parse_args()
    if arguments.fresh:
        print(json.dumps(fresh_process()))
        return
    torch.set_num_threads(1)
    pairs = cases()
    print(f"{'Microseconds a call on ' + DEVICE:28}{'onchip':>9}{'PyTorch':>9}")
    for name, (ours, theirs) in host_seconds(pairs, 5).items():
        print(f"{name:28}{ours * 1e6:9.1f}{theirs * 1e6:9.1f}")
    if arguments.profile:
        for name, (ours, _) in pairs.items():
            print_profile(name, ours)


if __name__ == "__main__":
    main()
