"""Real SGLang on the CPU, in float32, against transformers."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from pretrained import STORY, model_folder
from run_engine import NEW_TOKENS, generate
from small_models import build, class_of, small_config

GEMMA = {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4, "hidden_act": "gelu_pytorch_tanh"}
GEMMA["final_logit_softcapping"] = None  # its Triton kernel cannot be interpreted
# DeepSeek's latent. Without its own kernels SGLang has no experts for a CPU, so every MLP is dense.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 8}
# On a CPU it rotates this model's keys only with YaRN.
LATENT["rope_parameters"] = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
LATENT["rope_parameters"] |= {"original_max_position_embeddings": 1024}


def test_chunked_prefill_and_a_hit_in_the_radix_cache(tmp_path):
    folder = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = ["The capital of France is", STORY, "def fibonacci(n):", f"{STORY} the wind"]
    prompts = AutoTokenizer.from_pretrained(folder)(texts).input_ids
    results = generate(folder, [prompts[:3], prompts[3:]], tmp_path)
    assert results[3]["meta_info"]["cached_tokens"] >= 32

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for prompt, result in zip(prompts, results, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=[])
        assert result["output_ids"] == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("model_type", "changes", "settings", "tolerance"),
    [
        ("gemma2", GEMMA, {"page_size": 1}, 2e-4),
        ("granite_swa", {}, {"swa_full_tokens_ratio": 0.125}, 2e-4),
        ("llama", {}, {"kv_cache_dtype": "fp8_e4m3"}, 0.3),
        ("deepseek_v3", LATENT, {}, 2e-4),
    ],
    ids=["window and softcap", "window and sinks", "FP8 cache", "MLA"],
)
@torch.no_grad()
def test_a_small_model(model_type, changes, settings, tolerance, tmp_path):
    model = build(class_of(model_type), small_config(model_type, **changes), "eager")
    model.save_pretrained(tmp_path)
    torch.manual_seed(0)
    # Enough tokens that a window's own pool hands out its pages again, so that its slots differ from the others'.
    prompts = [torch.randint(5, 300, (length,)).tolist() for length in (200, 3, 20, 150, 45)]
    results = generate(tmp_path, [prompts], tmp_path, **settings)
    for prompt, result in zip(prompts, results, strict=True):
        found, new, _ = map(list, zip(*result["meta_info"]["output_token_logprobs"], strict=True))
        exact = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert_close(torch.tensor(found), exact[range(len(new)), new], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"head_dim": 20}, "layer 0: the head dim is 20"),
        ("deepseek_v3", LATENT | {"kv_lora_rank": 128}, "this model: kv_lora_rank . qk_rope_head_dim is 128 . 64"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(model_type, changes, message, tmp_path):
    build(class_of(model_type), small_config(model_type, **changes), "eager").save_pretrained(tmp_path)
    with pytest.raises(AssertionError, match=f"onchip cannot serve {message}"):
        generate(tmp_path, [], tmp_path)
