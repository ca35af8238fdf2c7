"""What the adapter recognises, what it hands back to the model, and what it refuses. All in float32 on the CPU."""

import pytest
import torch
import transformers
from transformers import masking_utils

import onchip
from onchip.integrations.transformers import register
from onchip.integrations.transformers._attention import attention
from onchip.integrations.transformers._rules import Rules, recognise
from small_models import build, small_config

register()

LENGTHS = [9, 3, 12]
TOKENS = torch.randint(5, 30, (1, sum(LENGTHS)), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
ENDS = torch.tensor([0, 9, 12, 24], dtype=torch.int32)


def model_of(model_type, implementation="onchip", **changes):
    config = small_config(model_type, **changes)
    return build(transformers.MODEL_MAPPING[type(config)], config, implementation)


def each_text_alone(model_type, first=0):
    model = model_of(model_type, "eager")
    texts = zip(TOKENS.split(LENGTHS, 1), (POSITIONS + first).split(LENGTHS, 1), strict=True)
    return torch.cat([model(text, position_ids=positions)[0] for text, positions in texts], 1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def causal_mask(implementation, **given):
    config = transformers.LlamaConfig(attn_implementation=implementation)
    return masking_utils.create_causal_mask(
        config, torch.empty(1, 24, 0), given.pop("attention_mask", None), None, **given
    )


def operands():
    torch.manual_seed(0)
    return [torch.randn(1, 2, 24, 16, requires_grad=True) for _ in range(3)]


def eager(q, k, v, mask, sinks=None):
    scores = q @ k.mT / 4 + mask
    scores = scores if sinks is None else torch.cat([scores, sinks], -1)
    return (scores.softmax(-1)[..., :24] @ v).transpose(1, 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_only_known_rules_are_recognised(compiled):
    def found(table):
        both, causal = masking_utils.and_masks, masking_utils.causal_mask_function
        packed = masking_utils.packed_sequence_mask_function(table)
        functions = [
            both(causal, packed),
            both(masking_utils.sliding_window_causal_mask_function(5), packed),
            masking_utils.sliding_window_bidirectional_mask_function(5),
            masking_utils.chunked_causal_mask_function(5, table[0]),
            masking_utils.sliding_window_causal_mask_function(6),
            both(masking_utils.or_masks(causal, masking_utils.blockwise_overlay(table)), packed),
            both(causal, masking_utils.blockwise_overlay(table)),
            lambda b, h, q, k: k <= q + 1,
            lambda b, h, q, k: q <= k,
        ]
        return table + 1, [recognise(function, 5) for function in functions]

    run = torch.compile(found, fullgraph=True, backend="eager") if compiled else found
    known = [(True, None, None, True), (True, (4, 0), None, True), (False, (5, 5), None, False), (True, None, 5, False)]
    assert run(POSITIONS)[1] == [Rules(*rules) for rules in known] + [None] * 5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_packed_rows_that_hold_images(compiled):
    images = torch.full((1, 24), -1)
    images[0, 2:7], images[0, 14:20] = 0, 1
    given = {"position_ids": POSITIONS, "block_sequence_ids": images}
    config, layer = transformers.LlamaConfig(attn_implementation="onchip"), torch.nn.Module()

    def run(q, k, v):
        mask = masking_utils.create_causal_mask(config, torch.empty(1, 24, 0), None, None, **given)
        return attention(layer, q, k, v, mask)[0]

    run = torch.compile(run, fullgraph=True, backend="eager") if compiled else run
    assert_close(run(*operands()), eager(*operands(), causal_mask("eager", **given)))


@pytest.mark.parametrize(("model_type", "first"), [("eurobert", 0), ("bert", 0), ("roberta", 2)])
def test_a_bidirectional_model_keeps_packed_texts_apart(model_type, first):
    found = model_of(model_type)(TOKENS, position_ids=POSITIONS + first)[0]
    assert_close(found, each_text_alone(model_type, first))


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_an_attention_mask_says_that_a_row_is_one_text(model_type):
    given = {"position_ids": POSITIONS, "attention_mask": torch.ones_like(TOKENS)}
    assert_close(model_of(model_type)(TOKENS, **given)[0], model_of(model_type, "eager")(TOKENS, **given)[0])


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "modernbert"])
@pytest.mark.parametrize(
    ("before", "after", "ends"),
    [(0, 4, [0, 9, 12, 24]), (0, 4, [0, 9, 12, 24, 28]), (4, 0, [0, 9, 12, 24]), (4, 0, [0, 13, 16, 28])],
)
def test_offsets_with_padding(model_type, before, after, ends):
    tokens, positions, kept = (
        torch.nn.functional.pad(part, (before, after)) for part in (TOKENS, POSITIONS, torch.ones_like(TOKENS))
    )
    ends = torch.tensor(ends, dtype=torch.int32)
    found = model_of(model_type)(tokens, kept, position_ids=positions, cu_seq_lens_q=ends, cu_seq_lens_k=ends)[0]
    assert_close(found[:, before : before + 24], each_text_alone(model_type))


@pytest.mark.parametrize("use_cache", [False, True])
def test_chunks_start_anew_in_each_packed_text(use_cache):
    given = {"cu_seq_lens_q": ENDS, "cu_seq_lens_k": ENDS, "use_cache": use_cache}
    changes = {"attn_temperature_tuning": False}
    ours, theirs = (model_of("llama4_text", name, **changes) for name in ("onchip", "eager"))
    expected = torch.cat([theirs(text)[0] for text in TOKENS.split(LENGTHS, 1)], 1)
    assert_close(ours(TOKENS, position_ids=POSITIONS, **given)[0], expected)


def test_offsets_with_a_bias_and_a_sink_for_each_token():
    tensors = [*operands(), torch.randn(1, 2, 24, 24, requires_grad=True), torch.randn(1, 2, 24, 1, requires_grad=True)]
    q, k, v, bias, sinks = tensors
    given = {"position_bias": bias, "sinks": sinks, "cu_seq_lens_q": ENDS, "cu_seq_lens_k": ENDS}
    found = attention(torch.nn.Module(), q, k, v, causal_mask("onchip"), **given)[0]
    expected = eager(q, k, v, bias + causal_mask("eager", position_ids=POSITIONS), sinks)
    assert_close(*([out, *torch.autograd.grad(out.square().sum(), tensors)] for out in (found, expected)))


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.ones(24) + mask,
        lambda mask: (1.0 - mask) * 0.5,
        lambda mask: mask[:, 0, -1] < 0,
        lambda mask: torch.where(mask == 0, 1, 2),
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.nn.functional.pad(mask, (0, 2)),
        lambda mask: mask.to(torch.float64).expand(-1, 2, -1, -1),
        lambda mask: torch.tensor([*mask.shape, mask.size(-1), mask.dim(), torch.finfo(mask.dtype).bits]),
    ],
)
def test_a_model_that_reads_the_mask_gets_eager_attentions(use):
    ours, theirs = (use(causal_mask(name, attention_mask=POSITIONS != 1)) for name in ("onchip", "eager"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mask_that_is_edited_in_place(mode):
    with mode():
        ours, theirs = causal_mask("onchip"), causal_mask("eager")
        for mask in (ours, theirs):
            mask[..., :5] = 0
        assert_close(attention(torch.nn.Module(), *operands(), ours)[0], eager(*operands(), theirs))


@pytest.mark.parametrize("given", [{}, {"attention_mask": torch.arange(24)[None] > 3}, {"position_ids": POSITIONS}])
def test_llama_gets_no_dense_mask_and_its_layers_read_no_tensor(given, monkeypatch):
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("__bool__", "__int__", "item", "tolist", "nonzero")
            return func(*args, **kwargs or {})

    monkeypatch.setattr(masking_utils, "sdpa_mask", None)
    monkeypatch.setattr(onchip, "attention", lambda q, k, v, **options: q)
    counts = []
    for layers in (1, 3):
        model = model_of("llama", num_hidden_layers=layers)
        with Reads() as reads:
            model(TOKENS, **given)
        counts.append(reads.count)
    assert counts[0] == counts[1] <= 2


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"temperatures": torch.ones(2)}, NotImplementedError, 'passes temperatures, which onchip .*"eager"'),
        ({"indices": torch.ones(1, 24, 4)}, NotImplementedError, 'float32 indices of .* onchip .*"eager"'),
        ({"sinks": torch.ones(4)}, NotImplementedError, r'sinks of shape \(4,\), and onchip .*"eager"'),
        ({"cu_seq_lens_q": ENDS}, ValueError, "onchip needs both"),
        (
            {"cu_seq_lens_q": ENDS[:3], "cu_seq_lens_k": ENDS[:3], "attention_mask": POSITIONS != 1},
            ValueError,
            "ends before the last token .* onchip",
        ),
    ],
)
def test_keywords_that_are_refused(given, error, message):
    with pytest.raises(error, match=message):
        model_of("llama")(TOKENS, **given)


@pytest.mark.parametrize("padding", [None, POSITIONS != 1])
def test_indices_narrow_the_mask_of_their_own_layer_alone(padding):
    (q, k, v), layer = operands(), torch.nn.Module()
    shared, hidden = (causal_mask(name, attention_mask=padding) for name in ("onchip", "eager"))
    indices = torch.tensor([-1, 0, 5, 5, 23, 1]).repeat(1, 24, 1)
    unlisted = torch.zeros(24).masked_fill(~torch.isin(torch.arange(24), indices), -torch.inf)
    assert_close(attention(layer, q, k, v, shared, indices=indices)[0], eager(q, k, v, hidden + unlisted))
    assert_close(attention(layer, q, k, v, shared)[0], eager(q, k, v, hidden))


def test_keywords_that_trainers_and_tokenizers_add():
    model = model_of("llama")
    added = {"num_items_in_batch": 3, "token_type_ids": TOKENS, "shift_labels": TOKENS, "seq_idx": TOKENS, "new": None}
    assert model(TOKENS, **added)[0].equal(model(TOKENS)[0])


def test_a_decoders_packing_is_not_applied_to_an_encoders_keys():
    layer = torch.nn.Module()
    layer.config = transformers.BartConfig()
    with pytest.raises(ValueError, match=r"onchip cannot tell .* pad the batch"):
        attention(layer, *operands(), None, position_ids=POSITIONS)
    q, k, v = operands()
    for query in (q, q[:, :, :20]):  # across to an encoder, and within one
        with pytest.raises(ValueError, match=r"does not describe the keys .* pad the batch"):
            attention(layer, query, k[:, :, :20], v[:, :, :20], None, cu_seq_lens_q=ENDS, cu_seq_lens_k=ENDS)


def test_a_part_that_computes_attention_itself_stays_with_eager_attention():
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(small_config("mpnet"), small_config("bert"))
    with pytest.warns(UserWarning, match="MPNetModel computes attention itself"):
        ours = build(transformers.EncoderDecoderModel, config, "onchip")
    assert [part.config._attn_implementation for part in (ours.encoder, ours.decoder)] == ["eager", "onchip"]
    given = {"input_ids": TOKENS, "attention_mask": POSITIONS != 1, "decoder_input_ids": TOKENS}
    assert_close(ours(**given).logits, build(transformers.EncoderDecoderModel, config, "eager")(**given).logits)


def test_a_mask_that_the_model_did_not_extend_to_its_keys():
    q, k, v = operands()
    with pytest.raises(NotImplementedError, match=r'48 keys, and left onchip.s mask at 24; .*"eager"'):
        attention(torch.nn.Module(), q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1), causal_mask("onchip"))
