"""Real vLLM on small models with random weights, one for each kind of attention, against transformers."""

from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close
from vllm import PoolingParams
from vllm.model_executor.layers.attention import Attention

from engine import assert_as_likely, engine, recorded_steps
from onchip import paged_attention
from onchip.integrations.vllm import _impl
from random_models import GREEDY, PROMPTS, REQUESTS, assert_log_probabilities, saved
from small_models import VOCABULARY

SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "per_layer_config": {}, "global_head_dim": 16}
SHARING |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_experts": None}
DECODERS = {
    "window and softcap": ("gemma2", {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}),
    "window and sinks": ("granite_swa", {}),
    "layers that share a cache": ("gemma4_text", SHARING),
}


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder(kind, tmp_path):
    model = saved(tmp_path, DECODERS[kind][0], **DECODERS[kind][1])
    with engine(tmp_path) as llm:
        assert_log_probabilities(llm, model)


def test_alibi(tmp_path):
    model = saved(tmp_path, "bloom")
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()  # as in vLLM; transformers approximates it
    with engine(tmp_path) as llm:
        assert_log_probabilities(llm, model)


def test_speculative_tokens(tmp_path):
    model = saved(tmp_path, "llama")
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1, "prompt_lookup_min": 1}
    # Every token occurs in this prompt, so each step has drafts.
    request = {"prompt_token_ids": torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0)).tolist()}
    with engine(tmp_path, speculative_config=drafts, max_model_len=512) as llm, recorded_steps() as steps:
        assert_as_likely(*llm.generate(request, GREEDY), model)
    assert any(new == 4 and length > VOCABULARY for step in steps for new, length in step)


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text"])
def test_an_fp8_cache_with_scales(model_type, tmp_path):
    """Each layer gets other scales, so that reading with those of the wrong one shows."""

    def set_scales(model):
        for index, layer in enumerate(module for module in model.modules() if isinstance(module, Attention)):
            layer._k_scale.fill_(2.0**-index)
            layer._v_scale.fill_(2.0 ** (index - 4))

    model = saved(tmp_path, model_type, **SHARING if model_type == "gemma4_text" else {})
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        llm.apply_model(set_scales)
        assert_log_probabilities(llm, model, tolerance=0.3)


def test_batch_invariance(tmp_path, monkeypatch):
    saved(tmp_path, "llama")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(NotImplementedError, match="--no-enable-chunked-prefill"), engine(tmp_path):
        pass
    settings = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 256}
    with (
        engine(tmp_path, **settings) as llm,
        mock.patch.object(_impl, "paged_attention", wraps=paged_attention) as call,
    ):
        llm.generate(REQUESTS, GREEDY)
    assert {keywords["deterministic"] for _, keywords in call.call_args_list} == {True}


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_an_encoder(model_type, tmp_path):
    model = saved(tmp_path, model_type, transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]])
    settings = {"max_num_batched_tokens": 256, "pooler_config": {"task": "token_embed"}}
    with engine(tmp_path, runner="pooling", **settings) as llm:
        results = llm.encode(REQUESTS, PoolingParams(use_activation=False), pooling_task="token_embed")
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_close(result.outputs.data, model(prompt[None]).last_hidden_state[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "changes", "settings", "message"),
    [
        ("llama", {"head_dim": 20}, {}, "the head dim is 20"),
        ("llama", {}, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(model_type, changes, settings, message, tmp_path):
    saved(tmp_path, model_type, **changes)
    with pytest.raises(ValueError, match=message), engine(tmp_path, **settings):
        pass
