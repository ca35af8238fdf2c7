"""Small models with random weights, saved for vLLM, and the requests that they get."""

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from vllm import SamplingParams

from engine import assert_as_likely
from small_models import VOCABULARY, build, class_of, small_config

PROMPTS = [torch.randint(5, 300, (length,), generator=torch.Generator().manual_seed(length)) for length in (45, 3, 20)]
REQUESTS = [{"prompt_token_ids": prompt.tolist()} for prompt in PROMPTS]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)

# DeepSeek's latent. vLLM's CUDA wheel has no experts for a CPU, so every MLP is dense.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 8}


def saved(folder, model_type, kind=None, **changes):
    model = build(kind or class_of(model_type), small_config(model_type, **changes), "eager")
    model.save_pretrained(folder)
    words = Tokenizer(WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


def assert_log_probabilities(llm, model, **tolerance):
    for result in llm.generate(REQUESTS, GREEDY):
        assert_as_likely(result, model, **tolerance)
