"""Real vLLM with real weights gives transformers' greedy tokens."""

import torch
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, WhisperForConditionalGeneration
from vllm import SamplingParams

from engine import assert_as_likely, engine, recorded_steps
from pretrained import STORY, model_folder

NEW_TOKENS = 12


def test_chunked_prefill_a_mixed_batch_and_a_prefix_hit():
    folder = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = ["The capital of France is", STORY, "def fibonacci(n):", f"{STORY} the wind"]
    prompts = [tokenizer(text).input_ids for text in texts]
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    with engine(folder, enable_prefix_caching=True) as llm, recorded_steps() as steps:
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts[:3]], greedy)
        assert any(1 < new < length for step in steps for new, length in step), "no prompt was cut into chunks"
        assert any(min(step)[0] == 1 < max(step)[0] for step in steps), "no step mixed prefill and decode"
        results += llm.generate({"prompt_token_ids": prompts[3]}, greedy)
    assert results[3].num_cached_tokens >= 32

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for prompt, result in zip(prompts, results, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=[])
        assert list(result.outputs[0].token_ids) == expected[0, len(prompt) :].tolist()


def test_cross_attention():
    name, rate = "openai/whisper-tiny", 16000
    processor = AutoProcessor.from_pretrained(name)
    sounds = [torch.sin(torch.arange(rate) * pitch / rate).numpy() for pitch in (900, 4000)]
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    requests = [{"prompt": start, "multi_modal_data": {"audio": (sound, rate)}} for sound in sounds]
    with engine(name, max_num_batched_tokens=3200) as llm:
        results = llm.generate(requests, SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0))

    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    for sound, result in zip(sounds, results, strict=True):
        heard = processor(sound, sampling_rate=rate, return_tensors="pt").input_features
        assert_as_likely(result, lambda tokens, heard=heard: model(heard, decoder_input_ids=tokens))
