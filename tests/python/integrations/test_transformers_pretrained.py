"""Real models on padded batches, in float32 on the CPU, against eager attention."""

import pytest
import torch
import transformers

from onchip.integrations.transformers import register
from pretrained import model_folder

register()

PROMPTS = ["The capital of France is", "Attention reads every key once for each query, so its cost grows with the"]


def pretrained(name, kind, padding_side):
    folder = model_folder(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=padding_side)
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="onchip")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer(PROMPTS, padding=True, return_tensors="pt")


def under_both(model, run):
    with torch.no_grad():
        ours = run()
        model.set_attn_implementation("eager")
        return ours, run()


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_logits_and_greedy_tokens(name):
    model, batch = pretrained(name, transformers.AutoModelForCausalLM, "left")

    def run():
        settings = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        return model(**batch).logits[batch.attention_mask.bool()], model.generate(**batch, **settings)

    (logits, tokens), (eager_logits, eager_tokens) = under_both(model, run)
    torch.testing.assert_close(logits, eager_logits, rtol=1e-4, atol=1e-3)
    assert tokens.equal(eager_tokens)


def test_a_bert_encoder():
    model, batch = pretrained("sentence-transformers/all-MiniLM-L6-v2", transformers.BertModel, "right")
    torch.testing.assert_close(*under_both(model, lambda: model(**batch).last_hidden_state), rtol=1e-4, atol=1e-4)
