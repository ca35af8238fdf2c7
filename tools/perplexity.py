"""Prints the perplexity of a language model on a text, with attention in BF16, in each precision and from each cache.

The model runs in bfloat16, and only its attention differs. Each window of the text starts afresh. The first one only
gives `k_offset`, as the mean of each layer's keys; the following ones are scored. The figures in the docs are of the
GNU GPL 3 followed by the GNU FDL 1.3, as Debian ships them:

    python tools/perplexity.py /usr/share/common-licenses/{GPL-3,GFDL-1.3}
"""

# mypy: disable-error-code="import-not-found"

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import onchip
from onchip._tools.devices import choose_device
from onchip.cli import arguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMPLEMENTATION = "onchip_perplexity"

# Causal attention from q, k and v as [1, tokens, heads, dim], and the number of the layer.
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def directly(q: Tensor, k: Tensor, v: Tensor, layer: int, precision: Any = None) -> Tensor:
    return onchip.attention(q, k, v, causal=True, precision=precision)


def from_cache(
    q: Tensor, k: Tensor, v: Tensor, layer: int, dtype: torch.dtype, offsets: dict[int, Tensor] | None = None
) -> Tensor:
    """The window is one page, with dynamic scales. Every key is read from it, as in decoding."""
    cache = (k.new_empty(k.shape, dtype=dtype), v.new_empty(v.shape, dtype=dtype), None)
    length = k.new_full((1,), k.shape[1], dtype=torch.int32)
    keywords: dict[str, Any] = {name: k.new_empty(k.shape[:3], dtype=torch.float32) for name in ("k_scale", "v_scale")}
    keywords["k_offset"] = None if offsets is None else offsets[layer]
    onchip.append_kv(k, v, *cache, length, **keywords)
    out: Tensor = onchip.paged_attention(q, *cache, length, **keywords)
    return out


@torch.no_grad()
def perplexity(model: Any, windows: Tensor, attend: Attend) -> float:
    def callback(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), module.layer_idx), None

    AttentionInterface.register(IMPLEMENTATION, callback)
    model.set_attn_implementation(IMPLEMENTATION)
    losses = [model(window[None], labels=window[None], use_cache=False).loss.item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def mean_keys(model: Any, window: Tensor) -> dict[int, Tensor]:
    means = {}

    def record(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        means[layer] = k[0].float().mean(0)
        return directly(q, k, v, layer)

    perplexity(model, window[None], record)
    return means


def modes(offsets: dict[int, Tensor]) -> dict[str, Attend]:
    return {
        "BF16": directly,
        'precision="fp8"': partial(directly, precision="fp8"),
        'precision="int8"': partial(directly, precision="int8"),
        "FP8 cache": partial(from_cache, dtype=torch.float8_e4m3fn),
        "FP8 cache with k_offset": partial(from_cache, dtype=torch.float8_e4m3fn, offsets=offsets),
        "INT8 cache": partial(from_cache, dtype=torch.int8),
        "INT8 cache with k_offset": partial(from_cache, dtype=torch.int8, offsets=offsets),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="UTF-8 text; several files are joined")
    add("--model", default=MODEL, help="a model of Llama's architecture, by name or folder (default: %(default)s)")
    add("--device", type=arguments.device, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--windows", type=arguments.positive, default=4, metavar="N", help="to score (default: %(default)s)")
    add("--length", type=arguments.positive, default=2048, metavar="N", help="of a window (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.length < 2:
        parser.error("--length is 1; a window needs a second token to predict")
    try:
        device = choose_device(args.device)
        text = "\n".join(path.read_text(encoding="utf-8") for path in args.files)
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    needed = (args.windows + 1) * args.length
    if len(tokens) < needed:
        parser.error(f"the text has {len(tokens)} tokens; {args.windows} windows and one for k_offset need {needed}")
    windows = tokens[:needed].view(-1, args.length).to(device)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    model.to(device)

    print(f"{args.model} on {device}: {args.windows} windows of {args.length} tokens")
    baseline = None
    for name, attend in modes(mean_keys(model, windows[0])).items():
        try:
            found = perplexity(model, windows[1:], attend)
        except NotImplementedError as error:  # FP8 attention, on a GPU other than Hopper
            print(f"{name:<26} {error}")
        else:
            baseline = baseline or found
            print(f"{name:<26} {found:8.3f} {found / baseline - 1:+8.2%}", flush=True)


if __name__ == "__main__":
    main()
