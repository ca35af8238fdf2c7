"""Time vLLM on Llama 3 8B's shape with random weights, with the backend ONCHIP beside its own FlashAttention 3.

Each backend has an engine in a process of its own, and they take turns. They need about 66 GiB of a Hopper GPU.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Load(NamedTuple):
    requests: int
    prompt: int
    new_tokens: int

    def __str__(self) -> str:
        return f"{self.requests} x {self.prompt:,}, {self.new_tokens}"


BACKENDS = ("FLASH_ATTN", "ONCHIP")
LOADS = (Load(1, 1024, 128), Load(32, 3500, 256), Load(1, 65_000, 1))
WARM_UP = (Load(1, 1024, 4), Load(32, 500, 4), Load(1, 9000, 1))
VOCABULARY = 128_256
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 65_536,
    "rope_theta": 500_000.0,
}
SETTINGS = {
    "dtype": "bfloat16",
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 15 << 30,  # the second load's 120,192 tokens take 14.7 GiB
    "gpu_memory_utilization": 0.2,  # beside a cache of fixed size, only what must be free at the start
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    "kernel_config": {"enable_jit_warmup": False},
}
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def draw_weights(model: Any) -> None:
    """vLLM's dummy weights are so small that every score is 0, and a kernel's speed depends on its numbers."""
    import torch

    torch.manual_seed(0)
    with torch.inference_mode():
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
            else:
                weight.fill_(1)


@functools.cache
def engine(backend: str) -> Any:
    from vllm import LLM

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        llm = LLM(folder, attention_backend=backend, **SETTINGS)
    llm.apply_model(draw_weights)
    return llm


def seconds(backend: str, load: Load) -> float:
    from vllm import SamplingParams

    llm, generator = engine(backend), random.Random(0)
    prompts = [{"prompt_token_ids": generator.choices(range(VOCABULARY), k=load.prompt)} for _ in range(load.requests)]
    sampling = SamplingParams(temperature=0, max_tokens=load.new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


def measure(processes: dict[str, ProcessPoolExecutor], rounds: int) -> dict[tuple[Load, str], float]:
    """The best times. The order alternates, since the GPU's clock falls as it warms."""
    best: dict[tuple[Load, str], float] = {}
    for turn in range(rounds):
        for load in LOADS:
            for backend in BACKENDS[:: -1 if turn % 2 else 1]:
                taken = processes[backend].submit(seconds, backend, load).result()
                print(f"round {turn + 1}, {load}, {backend}: {taken:.3f} s", file=sys.stderr)
                best[load, backend] = min(taken, best.get((load, backend), taken))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="how often to time each load; the best time counts")
    parser.add_argument("--wait", action="store_true", help="start the engines, but time only after a line of input")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ.update(ENVIRONMENT)
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = {backend: stack.enter_context(ProcessPoolExecutor(1, spawn)) for backend in BACKENDS}
        for load in WARM_UP:
            for run in [process.submit(seconds, backend, load) for backend, process in processes.items()]:
                run.result()
        print("The engines are ready.", file=sys.stderr)
        if arguments.wait:
            sys.stdin.readline()
        best = measure(processes, arguments.rounds)
        print("| Requests x prompt, new tokens | FA3, s | onchip, s | Speed-up |\n|---|---|---|---|")
        for load in LOADS:
            theirs, ours = (best[load, backend] for backend in BACKENDS)
            print(f"| {load} | {theirs:.3f} | {ours:.3f} | {theirs / ours:.3f} |", flush=True)


if __name__ == "__main__":
    main()
