"""One argument turns 8 bits on for the drop-in function, the override and transformers."""

import functools

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import onchip
from checks import assert_same_bits, relative_error
from masks import scattered
from onchip import _core
from onchip._info import HOPPER, info
from onchip._torch.precision import FEWEST_QUERIES, Work
from onchip.integrations.transformers import register
from problems import randn
from small_models import build, class_of, small_config

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
each_precision = pytest.mark.parametrize("precision", [pytest.param("fp8", marks=pytest.mark.hopper), "int8"])


@pytest.fixture
def precisions(monkeypatch):
    """That of each call that reaches the library."""
    seen, attention = [], _core.attention

    def spy(inputs, options, *results):
        seen.append(options.get("precision"))
        return attention(inputs, options, *results)

    monkeypatch.setattr(_core, "attention", spy)
    torch.compiler.reset()
    yield seen
    register()


@pytest.fixture
def small_calls_repay(monkeypatch):
    monkeypatch.setattr("onchip._torch.precision.SCORES_PER_ROW", 0)


def inputs(device="cpu", q_len=FEWEST_QUERIES, dim=64):
    return [randn(2, 2, length, dim, seed=seed, device=device) for seed, length in enumerate((q_len, 300, 300))]


@each_precision
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.usefixtures("small_calls_repay")
def test_the_function_and_the_override_give_what_attention_does(precision, masked, device):
    tensors = inputs(device)
    mask = scattered((FEWEST_QUERIES, 300)).to(device) if masked else None
    expected = onchip.attention(*(x.transpose(1, 2) for x in tensors), mask=mask, precision=precision).transpose(1, 2)
    assert_same_bits(onchip.scaled_dot_product_attention(*tensors, mask, precision=precision), expected)
    with onchip.override_sdpa(precision=precision):
        assert_same_bits(pytorchs(*tensors, mask), expected)


UNSUITED = {
    "gradients": lambda: ([x.requires_grad_() for x in inputs()], {}),
    "dropout": lambda: (inputs(), {"dropout_p": 0.1}),
    "bias": lambda: (inputs(), {"attn_mask": torch.zeros(1, 300, dtype=torch.bfloat16)}),
    "wide heads": lambda: (inputs(dim=264), {}),
    "few queries": lambda: (inputs(q_len=FEWEST_QUERIES - 1), {}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reason", UNSUITED)
def test_calls_that_8_bits_do_not_suit_stay_in_16(reason, precisions):
    tensors, options = UNSUITED[reason]()
    with onchip.override_sdpa(precision="int8"):
        out = pytorchs(*tensors, **options)
    assert precisions == [None]
    assert out.requires_grad == (reason == "gradients")


@pytest.mark.parametrize(
    ("slower", "change"),
    [
        (Work(8, 1024, 1024, 16, 16), {"q_len": 4096, "kv_len": 4096}),
        (Work(8, 3072, 3072, 32, 32, causal=True), {"kv_heads": 8}),
        (Work(1, 2048, 2048, 32, 8), {"batch": 8}),
        (Work(8, 256, 8192, 32, 8, causal=True), {"q_len": 1024}),
        (Work(4, 4096, 512, 32, 32), {"kv_len": 2048}),
        (Work(1, 16384, 16384, 32, 8, causal=True, window=(511, None)), {"window": (4095, None)}),
        (Work(1, 16384, 16384, 32, 8, window=(511, 0)), {"window": (511, None)}),
        (Work(1, 16384, 16384, 32, 8, causal=True, chunk=2048), {"chunk": 8192}),
        (Work(1, 16384, 16384, 32, 8, leaves_fast_loop=True), {"leaves_fast_loop": False}),
    ],
)
def test_which_calls_repay_quantizing(slower, change):
    assert not slower.repays_quantizing()
    assert slower._replace(**change).repays_quantizing()


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_a_gpu_keeps_16_bits_where_they_are_faster(compiles, precisions):
    attend = functools.partial(onchip.scaled_dot_product_attention, precision="int8")
    if compiles:
        attend = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    x = randn(4, 16, 3072, 128, seed=0, device="cuda")
    attend(x, x, x)
    attend(x, x, x, is_causal=True)
    attend(x[:, :2], x[:, :2], x[:, :2])
    assert precisions == ["int8", None, None]


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("model_type", "length", "window", "expected"),
    [
        ("mistral", 16384, None, "int8"),
        ("mistral", 4096, None, None),
        ("mistral", 16384, 512, None),
        ("gemma2", 16384, 16384, None),  # for its softcap
    ],
)
def test_transformers_on_a_gpu_keeps_16_bits_where_they_are_faster(
    model_type, length, window, expected, packed, precisions
):
    register(precision="int8")
    config = small_config(model_type, max_position_embeddings=length, sliding_window=window)
    model = build(class_of(model_type), config, "onchip").to("cuda", torch.bfloat16)
    positions = torch.arange(length, device="cuda").repeat(1, 2 if packed else 1)
    with torch.no_grad():
        model(positions % 200, position_ids=positions, use_cache=False)
    assert set(precisions) == {expected}


def test_a_transform_gets_its_gradient():
    q, k, v = inputs()

    def gradient(**options):
        attend = torch.vmap(lambda q: onchip.scaled_dot_product_attention(q, k, v, **options))
        return torch.func.grad(lambda q: attend(q).float().sum())(q[None])

    assert_same_bits(gradient(precision="int8"), gradient())


@pytest.mark.gpu
@pytest.mark.usefixtures("small_calls_repay")
def test_fp8_stays_in_16_bits_on_a_gpu_that_lacks_it(precisions):
    onchip.scaled_dot_product_attention(*inputs("cuda"), precision="fp8")
    assert precisions == ["fp8" if info().gpus[0].arch == HOPPER else None]


def test_blocks_restore_the_earlier_precision(precisions):
    tensors = inputs()
    with onchip.override_sdpa(precision="int8"):
        for inner in (None, "fp8"):
            with onchip.override_sdpa(precision=inner):
                pytorchs(*tensors)
            pytorchs(*tensors)
    pytorchs(*tensors)
    assert precisions == [None, "int8", "fp8", "int8"]


@each_precision
@pytest.mark.parametrize("overrides", [False, True])
@pytest.mark.usefixtures("small_calls_repay")
def test_compiled_code_chooses_as_eager_code_does(precision, overrides, device, precisions):
    direct = functools.partial(onchip.scaled_dot_product_attention, precision=precision)
    attend = pytorchs if overrides else direct
    compiled = torch.compile(lambda *x: attend(*x, is_causal=True), fullgraph=True, dynamic=True, backend="aot_eager")
    with onchip.override_sdpa(overrides, precision=precision):
        out = compiled(*inputs(device))
        compiled(*inputs(device, q_len=5))
        compiled(*(x.requires_grad_() for x in inputs(device))).sum().backward()
    assert precisions == [precision, None, None]
    assert_same_bits(out, direct(*inputs(device), is_causal=True))


def test_an_unknown_precision_is_refused_at_once():
    function = functools.partial(onchip.scaled_dot_product_attention, *inputs(q_len=1))
    for call in (function, onchip.override_sdpa, register):
        with pytest.raises(ValueError, match="precision is 'int4'"):
            call(precision="int4")


def llama():
    register()
    config = small_config("llama", max_position_embeddings=512)
    tokens = torch.randint(5, 300, (2, FEWEST_QUERIES + 9), generator=torch.Generator().manual_seed(0))
    return build(class_of("llama"), config, "onchip"), tokens


@each_precision
@pytest.mark.parametrize("padding", [0, 7])
def test_transformers_prefills_in_8_bits_and_decodes_and_trains_in_16(precision, padding, precisions):
    model, tokens = llama()
    layers, real = model.config.num_hidden_layers, torch.ones_like(tokens)
    real[0, :padding] = 0
    with torch.no_grad():
        expected = model(tokens, attention_mask=real).logits[real.bool()]
        register(precision=precision)
        assert 0 < relative_error(model(tokens, attention_mask=real).logits[real.bool()], expected) < 0.1
    precisions.clear()
    model.generate(tokens, attention_mask=real, min_new_tokens=2, max_new_tokens=2)
    model(tokens, attention_mask=real, labels=tokens).loss.backward()
    assert precisions == [precision] * layers + [None] * 2 * layers


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot trace transformers' own decorators")
def test_a_compiled_model(precisions):
    model, tokens = llama()
    register(precision="int8")
    with torch.no_grad():
        logits = torch.compile(model, fullgraph=True, backend="eager")(tokens).logits
        assert_same_bits(logits, model(tokens).logits)
    assert set(precisions) == {"int8"}


def test_generate_batch(precisions):
    pytest.importorskip("psutil", reason="older versions of transformers measure the free memory with it")
    model, tokens = llama()
    register(precision="int8")
    greedy = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)
    [result] = model.generate_batch(tokens[:1].tolist(), greedy, batching, progress_bar=False).values()
    assert len(result.generated_tokens) == 2, result.error
    assert "int8" in precisions
    assert precisions[-1] is None
