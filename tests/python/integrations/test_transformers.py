"""Small random models under attn_implementation="onchip", against eager attention in float32.

On the CPU the models run in float32. On the GPU they run in BF16, and may err about as much as eager attention does.
"""

import copy
import functools
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from transformers.masking_utils import create_masks_for_generate

import onchip
from masks import as_bias, scattered
from onchip.integrations.transformers import register

register()

compiles_models = pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot trace transformers' own decorators")

LENGTH, VOCABULARY = 40, 96
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Every token goes to every expert, so that rounding cannot change the routing.
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 48},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
    "mistral": {"sliding_window": 9, "num_hidden_layers": 1},
    "llama4_text": {"attention_chunk_size": 16, "moe_layers": [], "intermediate_size_mlp": 64},
    "gemma4_text": {
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
    },
    # Rounding could change which keys an indexer picks, so this one lists them all.
    "deepseek_v32": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "index_n_heads": 2,
        "index_topk": LENGTH,
    },
}
MAIN = ["llama", "gemma2", "gpt_oss"]


@functools.cache
def prototype(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").bfloat16()


def model_of(family, implementation, device="cpu", dtype=torch.float32):
    model = copy.deepcopy(prototype(family)).to(device, dtype)
    model.set_attn_implementation(implementation)
    return model


def batch_of(kind, device="cpu"):
    """Gives the arguments of a model, and which tokens are real."""
    tokens = torch.randint(1, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    place = torch.arange(LENGTH)
    real = {"left": torch.stack([place >= 13, place >= 0]), "right": torch.stack([place >= 0, place < 22])}.get(kind)
    arguments = {"input_ids": tokens} | ({} if real is None else {"attention_mask": real.long()})
    if kind == "packed":
        arguments["position_ids"] = torch.stack([place % 17, torch.where(place < 3, place, place - 3)])
    if kind == "custom":
        arguments["attention_mask"] = as_bias(custom_mask(), torch.finfo(torch.bfloat16).min)
    real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
    return {name: tensor.to(device) for name, tensor in arguments.items()}, real.to(device)


def custom_mask():
    return scattered((2, 1, LENGTH, LENGTH)) | torch.eye(LENGTH, dtype=torch.bool)


def logits_and_gradients(model, arguments, real):
    logits = model(**{"use_cache": False} | arguments).logits[real].float()
    torch.nn.functional.cross_entropy(logits, arguments["input_ids"].roll(-1, 1)[real]).backward()
    trained = ((name, weight) for name, weight in model.named_parameters() if ".indexer." not in name)
    return {"logits": logits.detach()} | {name: weight.grad.float() for name, weight in trained}


def assert_as_eager(run, family, device, run_eager=None):
    """`run` takes a model and gives tensors by name."""
    run_eager = run_eager or run
    exact = run_eager(model_of(family, "eager", device))
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    ours = run(model_of(family, "onchip", device, dtype))
    theirs = exact if device == "cpu" else run_eager(model_of(family, "eager", device, dtype))
    for name, expected in exact.items():
        error, their_error = ((found[name] - expected).norm().item() for found in (ours, theirs))
        # The errors of a few numbers, such as sinks, are too much a matter of luck to be compared.
        floor = 1e-4 if device == "cpu" else 0.01 if expected.numel() > 16 else 0.1
        assert error <= 2 * their_error + floor * expected.norm().item(), name


@pytest.fixture
def seen(monkeypatch):
    """The keywords of each call of onchip.attention, and the shape of each mask that is prepared."""
    calls, prepared, attention, prepare_mask = [], [], onchip.attention, onchip.prepare_mask
    monkeypatch.setattr(onchip, "attention", lambda *qkv, **given: calls.append(given) or attention(*qkv, **given))
    monkeypatch.setattr(onchip, "prepare_mask", lambda mask: prepared.append(mask.shape) or prepare_mask(mask))
    return calls, prepared


@pytest.mark.parametrize("kind", ["plain", "left", "right", "packed", "custom"])
@pytest.mark.parametrize("family", MAIN)
def test_logits_and_gradients(family, kind, device, seen):
    arguments, real = batch_of(kind, device)

    def run_eager(model):
        masks = {}
        if (family, kind) == ("gpt_oss", "packed"):  # which tells its masks nothing of the positions
            like = torch.empty(*real.shape, 0, dtype=model.dtype, device=device)
            masks["attention_mask"] = create_masks_for_generate(
                model.config, like, None, None, arguments["position_ids"]
            )
        return logits_and_gradients(model, arguments | masks, real)

    assert_as_eager(lambda model: logits_and_gradients(model, arguments, real), family, device, run_eager)
    calls, prepared = seen
    assert len(calls) == 2
    if kind in ("plain", "packed"):
        assert all(call["causal"] and call.get("mask") is None and call["bias"] is None for call in calls)
    kinds_of_layer = 1 if family == "llama" else 2
    assert prepared == [(2, 1, 1, LENGTH)] * kinds_of_layer * (kind in ("left", "right"))


@pytest.mark.parametrize("kind", ["plain", "left", "packed"])
def test_chunks(kind):
    assert_as_eager(lambda model: logits_and_gradients(model, *batch_of(kind)), "llama4_text", "cpu")


@pytest.mark.parametrize("kind", ["plain", "left"])
@pytest.mark.parametrize(("family", "widest_head"), [("gemma4_text", 512), ("deepseek_v32", 192)])
def test_wide_heads_and_indices(family, widest_head, kind, device, monkeypatch):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    dims, attention = [], onchip.attention
    monkeypatch.setattr(
        onchip, "attention", lambda q, *kv, **rest: dims.append(q.shape[-1]) or attention(q, *kv, **rest)
    )
    assert_as_eager(lambda model: logits_and_gradients(model, *batch_of(kind, device)), family, device)
    assert max(dims) == widest_head


@pytest.mark.parametrize("form", ["bool_mask", "cu_seq_lens", "positions_with_a_cache", "checkpointing"])
def test_forms_that_eager_attention_lacks(form):
    arguments, real = batch_of("custom" if form == "bool_mask" else "packed")
    ends = torch.tensor([0, 17, 34, 40, 43, 80], dtype=torch.int32)
    changed = {
        "bool_mask": {"attention_mask": custom_mask()},
        # Rotary embeddings depend only on distances, so the positions need not restart.
        "cu_seq_lens": {"position_ids": None, "cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 37},
        "positions_with_a_cache": {"use_cache": True},
    }.get(form, {})

    def run(model):
        if form == "checkpointing":
            model.train().gradient_checkpointing_enable()
        return logits_and_gradients(model, arguments | changed, real)

    assert_as_eager(run, "gemma2", "cpu", lambda model: logits_and_gradients(model, arguments, real))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "plain"), ("gemma2", "left"), ("gpt_oss", "left"), ("mistral", "left")]
)
def test_generate(family, kind, cache, device):
    arguments, _ = batch_of(kind, device)

    def run(model):
        # The tokens are forced, so that a near tie in BF16 cannot part the runs.
        output = model.generate(
            **arguments,
            max_new_tokens=4,
            prefix_allowed_tokens_fn=lambda _, tokens: [len(tokens)],
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {f"step {step}": logits for step, logits in enumerate(output.logits)}

    assert_as_eager(run, family, device)


@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_two_parts(static):
    arguments, real = batch_of("left")

    def run(model):
        cache = transformers.StaticCache(model.config, 64) if static else transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            for part in (slice(0, 25), slice(25, LENGTH)):
                logits = model(arguments["input_ids"][:, part], real[:, : part.stop], past_key_values=cache).logits
        return {"logits": logits}

    assert_as_eager(run, "gemma2", "cpu")


def test_an_encoder_and_decoder_with_position_biases():
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=32, d_ff=32, num_layers=1, dropout_rate=0.0)
    arguments, real = batch_of("right")
    arguments["decoder_input_ids"] = arguments["input_ids"]
    found = []
    for name in ("eager", "onchip"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), attn_implementation=name)
        found.append(logits_and_gradients(model, arguments, real))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@compiles_models
@pytest.mark.usefixtures("data_dependent_values")
@pytest.mark.parametrize("kind", ["left", "packed"])
def test_compiled_training(kind, device):
    torch.compiler.reset()
    batch = batch_of(kind, device)

    def run(model):
        model.model.compile(fullgraph=True, backend="eager")
        return logits_and_gradients(model, *batch)

    assert_as_eager(run, "mistral", device, lambda model: logits_and_gradients(model, *batch))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@compiles_models
def test_compiled_decoding_from_a_static_cache():
    torch.compiler.reset()
    arguments, _ = batch_of("left")
    options = arguments | {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    model, graphs = model_of("llama", "onchip"), []
    settings = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    settings._compile_all_devices = True
    assert model.generate(**options, compile_config=settings).equal(model_of("llama", "eager").generate(**options))
    assert len(graphs) == 1


def test_the_timing_example(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["time_llama.py", "--device", "cpu", "--layers", "1"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "time_llama.py"), run_name="__main__")
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split()[0] for row in rows] == ["training", "prefill"]
    assert all(float(row.split()[-1]) < 0.02 for row in rows)
