import contextlib
from unittest import mock

import torch
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory

from onchip import paged_attention

# So few tokens a step that prompts are cut into chunks, and share steps with other requests' decoding.
SETTINGS = {
    "attention_backend": "ONCHIP",
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 1 << 27,
    "compilation_config": {"custom_ops": ["none"]},
}


@contextlib.contextmanager
def engine(model, **changes):
    """In this process, so that tests can watch the calls. vLLM would start another just to inspect a model's class."""
    with contextlib.ExitStack() as stack:
        # vLLM collects garbage many times in an engine's life, which takes longer than all that a small model does.
        stack.enter_context(mock.patch("gc.collect", return_value=0))
        stack.callback(cleanup_dist_env_and_memory)
        stack.enter_context(mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()))
        llm = LLM(str(model), **SETTINGS | changes)
        # Left to the garbage collector, this would end the process groups of a later engine.
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


@contextlib.contextmanager
def recorded_steps():
    """Gives a list that gets, for each call of a layer, the new tokens and the length of each request."""
    steps = []

    def recording(q, k, v, table, lengths, **keywords):
        steps.append(list(zip(keywords["cu_seqlens_q"].diff().tolist(), lengths.tolist(), strict=True)))
        return paged_attention(q, k, v, table, lengths, **keywords)

    with mock.patch("onchip.integrations.vllm._impl.paged_attention", recording):
        yield steps


@torch.no_grad()
def assert_as_likely(result, model, tolerance=2e-4):
    """Compares the log-probabilities of vLLM's new tokens with those that transformers' model gives them."""
    prompt, new = list(result.prompt_token_ids), list(result.outputs[0].token_ids)
    exact = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    found = [step[token].logprob for step, token in zip(result.outputs[0].logprobs, new, strict=True)]
    torch.testing.assert_close(torch.tensor(found), exact[range(len(new)), new], atol=tolerance, rtol=0)
