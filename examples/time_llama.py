"""Time a training step and a prefill of a Llama-shaped model in transformers, with "onchip" beside "sdpa".

On a GPU the model has four layers of Llama 3 8B's shape, random weights and a small vocabulary. On the CPU it is a toy.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from onchip.integrations.transformers import register

IMPLEMENTATIONS = ("sdpa", "onchip")
VOCABULARY = 1024
ROUNDS = 5
SHAPES = {
    "cuda": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
    "cpu": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 1},
}
TOKENS = {"cuda": 16384, "cpu": 64}


def training_step(model: Any, tokens: Tensor) -> Tensor:
    """The forward and backward passes; an optimiser would take the same time under both. Gives the loss."""
    model.zero_grad()
    loss: Tensor = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()


@torch.no_grad()
def prefill(model: Any, tokens: Tensor) -> Tensor:
    """Fills a cache, and gives the last token's logits."""
    logits: Tensor = model(tokens, use_cache=True, logits_to_keep=1).logits
    return logits


def race(step: Callable[[Any, Tensor], Tensor], model: Any, tokens: Tensor) -> str:
    """The implementations take turns, so that they meet the same clocks. The first round warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    results = {}
    for index in range(1 + ROUNDS):
        for name in IMPLEMENTATIONS[:: -1 if index % 2 else 1]:
            model.set_attn_implementation(name)
            start = time.perf_counter()
            results[name] = step(model, tokens).cpu().float()  # the copy waits for the GPU
            seconds[name].append(time.perf_counter() - start)
    theirs, ours = (statistics.median(seconds[name][1:]) * 1e3 for name in IMPLEMENTATIONS)
    difference = (results["onchip"] - results["sdpa"]).norm() / results["sdpa"].norm()
    return f"{theirs:9.1f} {ours:9.1f} {theirs / ours:8.3f} {difference:11.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="the length of the one sequence (default: 16384 on a GPU)")
    parser.add_argument("--layers", type=int, default=4)
    arguments = parser.parse_args()
    device, layers = arguments.device, arguments.layers
    length = TOKENS[device] if arguments.tokens is None else arguments.tokens
    if length < 2 or layers < 1:
        parser.error("expected at least 2 tokens and 1 layer")

    register()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=layers, max_position_embeddings=length, **SHAPES[device]
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(VOCABULARY, (1, length))

    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{machine}, BF16, {layers} layers of width {config.hidden_size}, {length} tokens; median of {ROUNDS}")
    print(f"{'':13} {'sdpa ms':>9} {'onchip ms':>9} {'speed-up':>8} {'difference':>11}")
    print(f"{'training step':13} {race(training_step, model.train(), tokens)}")
    print(f"{'prefill':13} {race(prefill, model.eval(), tokens)}")


if __name__ == "__main__":
    main()
