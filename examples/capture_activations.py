"""Capture the sample in data/: the Q, K and V that one layer of a language model attends over, after rotary embedding.

Needs `pip install transformers`, and downloads the model (270 MB) from Hugging Face.
"""

# mypy: disable-error-code="import-not-found"

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parent / "data"


def capture(text: str, layer: int, tokens: int) -> dict[str, torch.Tensor]:
    captured = {}

    def record(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if module.layer_idx == layer:
            captured.update({name: x.transpose(1, 2).contiguous() for name, x in zip("qkv", (q, k, v), strict=True)})
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16, attn_implementation="record")
    if not 0 <= layer < model.config.num_hidden_layers:
        raise SystemExit(f"--layer {layer}: the model has layers 0 to {model.config.num_hidden_layers - 1}")
    token_ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :tokens]
    with torch.no_grad():
        model(token_ids)
    return captured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=DATA / "prompt.txt")
    parser.add_argument("--layer", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--output", type=Path, default=DATA / "smollm2.safetensors")
    args = parser.parse_args()

    tensors = capture(args.text.read_text(encoding="utf-8"), args.layer, args.tokens)
    save_file(tensors, args.output, metadata={"causal": "true", "source": f"{MODEL}, layer {args.layer}"})
    print(f"wrote {args.output}:", ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items()))


if __name__ == "__main__":
    main()
