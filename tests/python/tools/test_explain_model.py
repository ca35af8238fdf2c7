"""`onchip.explain` for a model's config.json."""

import json
import runpy
from pathlib import Path

import pytest

import onchip
from onchip.cli import main

SAMPLE = Path(__file__).parents[3] / "examples/data/llama-3-70b.json"
LLAMA = json.loads(SAMPLE.read_text())
SMALLER = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
MIXTRAL = LLAMA | SMALLER | {"model_type": "mixtral", "vocab_size": 32000, "num_experts_per_tok": 2}
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128}
DEEPSEEK_V3 |= {"intermediate_size": 18432, "num_experts_per_tok": 8, "vocab_size": 129280}
DEEPSEEK_V3 |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128}
ABSORBED_DECODE = {"absorbed": True, "heads": 128, "q_len": 1, "kv_len": 4096, "causal": True, "page_size": 16}
GEMMA_4 = {"model_type": "gemma4_text", "hidden_size": 2304, "num_hidden_layers": 30, "num_attention_heads": 8}
GEMMA_4 |= {"intermediate_size": 9216, "vocab_size": 262144, "hidden_size_per_layer_input": 0}


@pytest.fixture
def explained(tmp_path):
    def explain(config, encoding="utf-8", **keywords):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text, encoding=encoding)
        return onchip.explain(model=tmp_path, device="h100", **keywords)

    return explain


def test_a_70b_model_on_an_h100(capsys):
    found = onchip.explain(model=SAMPLE, device="h100")
    assert round(found.weight_bytes / 1e9) == 141
    assert (round(found.decode.floor_seconds * 1e3), round(found.decode.tokens_per_second)) == (42, 24)
    assert (found.prefill.bound, found.decode.bound) == ("compute", "memory")
    assert (found.kv_bytes_per_token, found.fits, found.max_batch) == (320 * 1024, False, 0)
    assert main(["explain", "--model", str(SAMPLE), "--device", "h100"]) == 0
    assert "does not fit in 80 GB" in capsys.readouterr().out


def test_an_h200_speeds_up_decode_alone():
    h100, h200 = (onchip.explain(model=SAMPLE, device=device) for device in ("h100", "h200"))
    assert round(h100.decode.floor_seconds / h200.decode.floor_seconds, 1) == 1.4
    assert h100.prefill.floor_seconds == h200.prefill.floor_seconds


def test_the_batch_that_fits_fills_the_memory(explained):
    found = explained(LLAMA | SMALLER, kv_len=8192)
    spare = (80 << 30) - found.weight_bytes - found.max_batch * 8192 * found.kv_bytes_per_token
    assert 0 <= spare < 8192 * found.kv_bytes_per_token
    full = explained(LLAMA | SMALLER, kv_len=8192, batch=found.max_batch)
    assert full.decode.tokens_per_second == found.max_tokens_per_second
    assert "reading the KV cache" in full.advice
    assert "does not fit" in explained(LLAMA | SMALLER, kv_len=8192, batch=found.max_batch + 1).advice


def test_fp8_halves_the_weights_or_the_cache(explained):
    plain, weights, cache = explained(LLAMA), explained(LLAMA, dtype="fp8"), explained(LLAMA, fp8_cache=True)
    assert (weights.weight_bytes, weights.fits) == (plain.weight_bytes / 2, True)
    assert cache.kv_bytes_per_token == plain.kv_bytes_per_token / 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_nested_config_with_a_byte_order_mark(explained, encoding):
    nested = {"model_type": "llava", "vision_config": {"hidden_size": 1024}, "text_config": LLAMA}
    assert explained(nested, encoding) == explained(LLAMA)


@pytest.mark.parametrize(
    ("change", "kv_heads", "head_dim"),
    [({"head_dim": 64}, 8, 64), ({"head_dim": None}, 8, 128), ({"num_key_value_heads": None}, 64, 128)],
)
def test_heads_follow_the_config(explained, change, kv_heads, head_dim):
    assert explained(LLAMA | change).kv_bytes_per_token == 80 * 4 * kv_heads * head_dim


def test_decode_reads_only_the_experts_that_its_batch_chooses(explained):
    one, many = explained(MIXTRAL), explained(MIXTRAL, batch=64)
    assert one.model.parameters == pytest.approx(46.7e9, rel=0.002)
    assert one.decode.weight_bytes == pytest.approx(2 * 12.75e9, rel=0.002)
    assert many.decode.weight_bytes == pytest.approx(one.weight_bytes, rel=0.005)


def test_a_window_bounds_the_cache_of_its_layers(explained):
    windowed = LLAMA | {"sliding_window": 1024}
    alternating = windowed | {"layer_types": ["sliding_attention", "full_attention"] * 40}
    configs = (windowed, alternating, windowed | {"use_sliding_window": False})
    found = [explained(config) for config in configs]
    assert [each.kv_bytes_per_sequence / each.kv_bytes_per_token for each in found] == [1024, 2560, 4096]
    assert found[0].decode.attention_bytes == pytest.approx(found[0].kv_bytes_per_sequence, rel=0.01)


def test_mla_caches_a_latent_and_expands_only_long_prompts(explained):
    found = explained(DEEPSEEK_V3)
    assert round(found.model.parameters / 1e9) == 671
    assert found.kv_bytes_per_token == 61 * 2 * 576
    assert explained(DEEPSEEK_V3, fp8_cache=True).kv_bytes_per_token == 61 * 656
    assert found.decode.attention == (onchip.explain(device="h100", **ABSORBED_DECODE),)
    (prompt,) = found.prefill.attention
    assert (prompt.shape.kv_heads, prompt.shape.head_dim, prompt.shape.v_head_dim) == (128, 192, 128)
    assert "predicted" in found.fields()["prefill attention"]
    assert "at least (bound by memory)" in found.fields()["decode attention"]

    short, long = (explained(DEEPSEEK_V3, q_len=q_len, kv_len=32768).prefill for q_len in (128, 256))
    assert (short.attention[0].shape.absorbed, long.attention[0].shape.absorbed) == (True, False)
    alone = explained(DEEPSEEK_V3, q_len=256).prefill
    expansion = (long.flops - long.attention_flops) - (alone.flops - alone.attention_flops)
    assert expansion == pytest.approx(61 * 2 * (32768 - 256) * 512 * 128 * 256)


def test_of_a_sparse_model_only_the_indexer_grows_with_the_context(explained):
    short, long = (explained(DEEPSEEK_V32, kv_len=kv_len) for kv_len in (8192, 65536))
    assert short.kv_bytes_per_token == 61 * 2 * (576 + 128)
    assert short.decode.attention_flops == long.decode.attention_flops == 61 * 2 * 128 * 2048 * 1088
    assert (long.decode.indexer_flops, long.decode.indexer_bytes) == (61 * 2 * 65536 * 64 * 128, 61 * 65536 * 256)
    assert long.decode.hbm_bytes - short.decode.hbm_bytes == long.decode.indexer_bytes - short.decode.indexer_bytes
    assert long.prefill.attention[0].shape.top_k == 2048
    assert not explained(DEEPSEEK_V32, kv_len=2048).prefill.attention[0].shape.absorbed


@pytest.mark.parametrize(
    "sharing",
    [{"indexer_types": ["full", "full", "shared", "full"]}, {"index_topk_pattern": "FFSF"}, {"index_topk_freq": 2}],
)
def test_a_layer_that_shares_an_indexer_caches_no_key_for_it(explained, sharing):
    found = explained(DEEPSEEK_V32 | {"model_type": "glm_moe_dsa", "num_hidden_layers": 4} | sharing)
    assert found.kv_bytes_per_token == 2 * (4 * 576 + 3 * 128)


def test_the_global_layers_of_gemma_4_are_wider(explained):
    found = explained(GEMMA_4)
    assert "8/4 heads of 256 and 8/4 heads of 512" in found.fields()["model"]
    assert found.kv_bytes_per_sequence == 2 * 2 * 4 * (25 * 512 * 256 + 5 * 4096 * 512)
    assert [call.plan is None for call in found.prefill.attention] == [False, True]
    sharing = explained(GEMMA_4 | {"num_kv_shared_layers": 12})
    assert sharing.kv_bytes_per_token == found.kv_bytes_per_token * 18 / 30
    assert sharing.decode.attention_bytes == found.decode.attention_bytes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "is not JSON"),
        ("[]", "expected an object"),
        ({"text_config": {"hidden_size": 4096}}, "text_config of .* has no num_hidden_layers"),
        (LLAMA | {"hidden_size": "8192"}, "hidden_size is '8192'"),
        (LLAMA | {"num_key_value_heads": 7}, "not a multiple of 7"),
        (LLAMA | {"head_dim": 1024}, "1024"),
        (LLAMA | {"num_local_experts": 8}, "no num_experts_per_tok"),
        (LLAMA | {"kv_lora_rank": 512}, "no qk_rope_head_dim"),
        (LLAMA | {"index_topk": 512}, "an indexer only beside MLA"),
        (DEEPSEEK_V32 | {"indexer_types": ["full"]}, "full or shared for 61 layers"),
        (GEMMA_4 | {"per_layer_config": {"5": {"intermediate_size": 8}}}, "layer 5 of .* sets intermediate_size"),
        (GEMMA_4 | {"per_layer_config": [512]}, "expected an object for each layer"),
        (LLAMA | {"layer_types": ["linear_attention"] * 80}, "linear_attention"),
        (LLAMA | {"block_types": ["recurrent", "attention"]}, "recurrent layers"),
        (LLAMA | {"global_head_dim": 512}, "layers of different sizes"),
    ],
)
def test_an_unusable_config_gets_a_message(explained, config, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        explained(config)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (LLAMA | {"model_type": "novel"}, "model_type novel"),
        (LLAMA | {"model_type": None}, "model_type none"),
        ({"model_type": "novel_vl", "text_config": LLAMA}, "model_type novel_vl"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_figures_that_no_test_vouches_for_say_so(explained, config, reason):
    found = explained(config)
    assert reason in found.model.unchecked == found.fields()["unchecked"]
    assert "unchecked" in found.advice
    assert "unchecked" not in str(explained(LLAMA))


def test_a_key_in_the_file_outranks_the_default_of_its_synonym(explained):
    config = MIXTRAL | {"model_type": "qwen3_moe"}
    assert (explained(config).model.experts, explained(config | {"num_experts": 16}).model.experts) == (128, 16)


@pytest.fixture(scope="module")
def sweep():
    pytest.importorskip("transformers")
    return runpy.run_path(str(SAMPLE.parents[2] / "tools/sweep_explain.py"))["check"]


@pytest.mark.parametrize(
    ("model_type", "verdict"),
    [
        *((name, "matched") for name in ("arcee", "gemma3_text", "gemma4_text", "glm_moe_dsa", "gpt2", "qwen2_moe")),
        *((name, "refused") for name in ("deepseek_v4", "recurrent_gemma")),
        ("doge", "unchecked"),
    ],
)
def test_a_sample_of_types_agrees_with_transformers(sweep, model_type, verdict):
    found, details = sweep(model_type)
    assert found == verdict, details


def test_the_sweep_finds_a_wrong_count(sweep, monkeypatch):
    monkeypatch.setattr("onchip._tools.explain.config.UNGATED", ())
    assert sweep("arcee")[0] == "wrong"
