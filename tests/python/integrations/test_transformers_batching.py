"""generate_batch under "onchip", against generate with eager attention. In float32 on the CPU."""

import pytest
import torch
from transformers import AttentionInterface, ContinuousBatchingConfig, GenerationConfig

from onchip.integrations.transformers import register
from small_models import build, class_of, small_config

register()
pytest.importorskip("psutil", reason="older versions of transformers measure the free memory with it")

NEW_TOKENS = 10
GREEDY = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0)
MODELS = {
    "llama": {},
    "mistral": {},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {},
    "exaone4": {},  # its global layers have a sliding_window too
}


@pytest.mark.parametrize("model_type", MODELS)
def test_the_tokens_of_generate(model_type):
    config = small_config(model_type, **MODELS[model_type])
    ours, eager = (build(class_of(model_type), config, name) for name in ("onchip", "eager"))
    torch.manual_seed(0)
    prompts = [torch.randint(5, 300, (length,)).tolist() for length in (45, 3, 20)]
    # So few tokens a step that prompts are cut into chunks.
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32)
    for _ in range(2):
        results = ours.generate_batch(prompts, GREEDY, batching, progress_bar=False)
        assert ours.config._attn_implementation == "onchip"
    assert len(results) == len(prompts)
    for result in results.values():
        expected = eager.generate(torch.tensor([result.prompt_ids]), generation_config=GREEDY)[0, -NEW_TOKENS:]
        assert result.generated_tokens == expected.tolist(), result.error


def test_a_model_that_needs_its_mask_is_refused():
    with pytest.raises(NotImplementedError, match="needs a mask, which onchip"):
        build(class_of("doge"), small_config("doge"), "onchip").generate_batch([[5, 6]], GREEDY)


def test_a_layer_that_gets_no_offsets_is_refused():
    q = torch.zeros(1, 2, 5, 16)
    with pytest.raises(NotImplementedError, match="cannot keep the requests apart"):
        AttentionInterface()["onchip_flash"](torch.nn.Module(), q, q, q, None)
