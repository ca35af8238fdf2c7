"""Real vLLM on small random models with MLA, dense and sparse, against transformers."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.utils import extract_layer_index

from engine import assert_as_likely, engine
from onchip import attention, paged_attention
from onchip.integrations.vllm._mla import cache, metadata, prefill
from random_models import GREEDY, LATENT, REQUESTS, assert_log_probabilities, saved

TOP_K = 24
SPARSE = LATENT | {"index_topk": TOP_K, "index_n_heads": 2, "index_head_dim": 128, "mlp_layer_types": ["dense"] * 3}


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """So that short prompts get expanded heads too, and a context of several chunks."""
    monkeypatch.setattr(metadata, "MOST_ABSORBED_QUERIES", 4)
    monkeypatch.setattr(
        MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", staticmethod(lambda _: 16)
    )


@contextlib.contextmanager
def recorded_calls():
    """Gives two lists, which get the keywords of each call on absorbed heads and on expanded ones."""
    absorbed, expanded = [], []

    def recording(call, seen):
        def record(*arguments, **keywords):
            seen.append(keywords | {"queries": keywords["cu_seqlens_q"].diff().tolist()})
            return call(*arguments, **keywords)

        return record

    with (
        mock.patch.object(cache, "paged_attention", recording(paged_attention, absorbed)),
        mock.patch.object(prefill, "attention", recording(attention, expanded)),
    ):
        yield absorbed, expanded


@pytest.mark.parametrize(("cache_dtype", "tolerance"), [("auto", 2e-4), ("fp8_ds_mla", 0.1)])
def test_dense_mla(cache_dtype, tolerance, tmp_path):
    model = saved(tmp_path, "deepseek_v3", **LATENT)
    with engine(tmp_path, kv_cache_dtype=cache_dtype) as llm, recorded_calls() as (absorbed, expanded):
        assert_log_probabilities(llm, model, tolerance=tolerance)
        (again,) = llm.generate(REQUESTS[0], GREEDY)
    assert again.num_cached_tokens == 32
    assert_as_likely(again, model, tolerance)
    assert {1, 3} <= {count for call in absorbed for count in call["queries"]}
    is_context = [not call["causal"] for call in expanded]
    assert (True, True) in itertools.pairwise(is_context), "no context had two chunks"


def chosen_keys(layer, positions):
    """Stands for the indexer, which vLLM cannot run on a CPU: random earlier keys, by layer and position, or -1."""
    scores = torch.rand(256, 256, generator=torch.Generator().manual_seed(layer)).add(1).tril()
    best = scores[positions].topk(TOP_K)
    return best.indices.masked_fill(best.values == 0, -1).int()


def replace_indexers(model, monkeypatch):
    def in_vllm(indexer, hidden, queries, positions, rotary):
        indexer.topk_indices_buffer[: len(positions)] = chosen_keys(extract_layer_index(indexer.prefix), positions)

    def in_transformers(indexer, hidden_states, *_, **__):
        return chosen_keys(indexer.layer_idx, torch.arange(hidden_states.shape[1]))[None]

    monkeypatch.setattr(deepseek_v2.Indexer, "forward", in_vllm)
    monkeypatch.setattr(type(model.model.layers[0].self_attn.indexer), "forward", in_transformers)


@pytest.mark.parametrize(
    ("model_type", "changes", "cache_dtype", "tolerance"),
    [
        ("deepseek_v32", {}, "fp8_ds_mla", 0.1),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared", "full"], "index_topk_pattern": "FSF"}, "auto", 2e-4),
    ],
)
def test_sparse_mla(model_type, changes, cache_dtype, tolerance, tmp_path, monkeypatch):
    model = saved(tmp_path, model_type, **SPARSE, **changes)
    replace_indexers(model, monkeypatch)
    with engine(tmp_path, kv_cache_dtype=cache_dtype, block_size=64) as llm, recorded_calls() as (absorbed, expanded):
        # With the long prompt last, no sequence of the first step has more than TOP_K keys.
        for result in llm.generate(REQUESTS[::-1], GREEDY):
            assert_as_likely(result, model, tolerance)
    assert all(call["indices"].shape[1:] == (1, TOP_K) for call in absorbed)
    assert any(max(call["queries"]) > TOP_K for call in absorbed), "no prefill was sparse"
    assert expanded, "no prefill was short enough to see every key"


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"kv_lora_rank": 128}, {}, r"kv_lora_rank \+ qk_rope_head_dim is 128 \+ 64"),
        ({}, {"kv_cache_dtype": "fp8"}, "pass --kv-cache-dtype fp8_ds_mla"),
        ({"kv_lora_rank": 256}, {"kv_cache_dtype": "fp8_ds_mla"}, "this model has 320"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(changes, settings, message, tmp_path):
    saved(tmp_path, "deepseek_v3", **LATENT | changes)
    with pytest.raises((ValueError, NotImplementedError), match=message), engine(tmp_path, **settings):
        pass
