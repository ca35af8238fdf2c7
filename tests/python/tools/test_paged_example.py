"""examples/generate.py."""

import copy
import runpy
from pathlib import Path

import pytest
import torch

from pretrained import model_folder

SCRIPT = str(Path(__file__).parents[3] / "examples" / "generate.py")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(SCRIPT)


def test_the_real_model_gives_the_tokens_of_transformers(example, monkeypatch, capsys):
    options = ["--device", "cpu", "--model", model_folder(example["MODEL"]), "--words", "0", "--new-tokens", "3"]
    monkeypatch.setattr("sys.argv", [SCRIPT, *options])
    del example["QUESTIONS"][2:]
    example["main"]()
    printed = capsys.readouterr().out
    assert "The first 16 tokens" in printed
    assert "the same tokens" in printed


def test_requests_join_and_leave_a_random_model(example, device):
    """Rounding may swap close logits, so each token need only be nearly the best after those before it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    config = LlamaConfig(
        **sizes, num_attention_heads=3, num_key_value_heads=1, initializer_range=0.2, eos_token_id=None
    )
    model = LlamaForCausalLM(config).to(device).requires_grad_(False)
    prefix = torch.randint(200, (600,)).tolist()
    prompts = [prefix + torch.randint(200, (length,)).tolist() for length in (5, 300, 1, 40, 17)]
    served = copy.deepcopy(model)
    for parameter in served.parameters():  # and not the rotary frequencies
        parameter.data = parameter.to(torch.float32 if device == "cpu" else torch.bfloat16)
    for prompt, answer in zip(prompts, example["generate"](served, prompts, 6), strict=True):
        logits = model(torch.tensor([prompt + answer[:-1]], device=device)).logits[0, -6:]
        shortfall = logits.amax(-1) - logits[range(6), answer]
        assert shortfall.max() <= (1e-3 if device == "cpu" else 0.5)
