"""onchip.scaled_dot_product_attention against PyTorch's in float64, and the switch that overrides PyTorch's."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import onchip
from checks import assert_gradient, assert_same_bits
from masks import scattered
from onchip._arguments import Inputs
from onchip._torch import kernels, ops, sdpa_override
from problems import randn

# The shapes of q, k and v without the head dim, then options, of which "mask" and "bias" are shapes.
CALLS = {
    "plain": ((2, 3, 20), (2, 3, 30), (2, 3, 30), {"scale": 0.2}),
    "causal": ((2, 3, 20), (2, 3, 20), (2, 3, 20), {"is_causal": True}),
    "causal_with_more_keys": ((2, 3, 20), (2, 3, 30), (2, 3, 30), {"is_causal": True}),
    "causal_with_fewer_keys": ((2, 3, 30), (2, 3, 20), (2, 3, 20), {"is_causal": True}),
    "grouped": ((2, 6, 20), (2, 2, 30), (2, 2, 30), {"enable_gqa": True}),
    "k_and_v_grouped_differently": ((2, 12, 20), (2, 2, 30), (2, 3, 30), {"enable_gqa": True}),
    "one_query": ((2, 6, 1), (2, 2, 700), (2, 2, 700), {"enable_gqa": True}),
    "several_tiles": ((2, 4, 300), (2, 2, 300), (2, 2, 300), {"enable_gqa": True, "is_causal": True}),
    "one_kv_head": ((2, 3, 20), (2, 1, 30), (2, 1, 30), {}),
    "broadcast": ((2, 1, 20), (1, 3, 30), (3, 30), {}),
    "rank_2": ((20,), (30,), (30,), {"mask": (20, 30)}),
    "rank_3": ((3, 20), (3, 30), (3, 30), {"bias": (3, 1, 30)}),
    "rank_5": ((2, 3, 2, 20), (2, 1, 2, 30), (2, 1, 2, 30), {"mask": (3, 1, 20, 30)}),
    "rank_5_with_one_bias": ((2, 3, 2, 20), (2, 3, 2, 30), (2, 3, 2, 30), {"bias": (20, 30)}),
    "padding": ((2, 3, 20), (2, 3, 30), (2, 3, 30), {"mask": (2, 1, 1, 30)}),
    "bias_of_rank_2": ((2, 3, 20), (2, 3, 30), (2, 3, 30), {"bias": (20, 30)}),
    "rows_without_keys": ((2, 3, 20), (2, 3, 30), (2, 3, 30), {"mask": (2, 3, 20, 1)}),
    "no_queries": ((2, 3, 0), (2, 3, 30), (2, 3, 30), {}),
    "empty_batch": ((0, 3, 20), (0, 3, 30), (0, 3, 30), {}),
}


def inputs(device="cpu", dtype=torch.bfloat16, dim=128):
    return list(randn(3, 2, 2, 20, dim, seed=0, device=device, dtype=dtype))


def results(function, tensors, dtype, **options):
    leaves = [
        tensor.to(dtype).detach().requires_grad_() if tensor.is_floating_point() else tensor for tensor in tensors
    ]
    out = function(*leaves, **options)
    d_out = randn(*out.shape, seed=9, device=out.device).to(dtype)
    return [out, *torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], d_out)]


def assert_as_pytorch(function, tensors, **options):
    with onchip.override_sdpa(False), sdpa_kernel(SDPBackend.MATH):
        exact, theirs = (results(pytorchs, tensors, dtype, **options) for dtype in (torch.float64, torch.bfloat16))
    ours = results(function, tensors, torch.bfloat16, **options)
    for name, *versions in zip(("out", "d_q", "d_k", "d_v", "d_attn_mask"), ours, exact, theirs, strict=False):
        assert versions[0].shape == versions[1].shape
        assert_gradient(name, *(tensor.flatten() for tensor in versions), torch.bfloat16)


@pytest.fixture
def calls(monkeypatch):
    """The names of the passes that reach the library."""
    made = []

    def counting(name, function):
        return lambda *arguments: made.append(name) or function(*arguments)

    for name in ("attention", "backward"):
        monkeypatch.setattr(onchip._core, name, counting(name, getattr(onchip._core, name)))
    monkeypatch.setattr(sdpa_override, "_reasons_given", set())
    return made


def transposed(tensor):
    """The same values, with the heads after the tokens in memory."""
    return tensor if tensor.dim() < 3 else tensor.transpose(-2, -3).contiguous().transpose(-2, -3)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, transposed])
@pytest.mark.parametrize("name", CALLS)
def test_matches_pytorch(name, layout, device):
    *shapes, options = CALLS[name]
    options = dict(options)
    tensors = [layout(randn(*shape, 128, seed=seed, device=device)) for seed, shape in enumerate(shapes)]
    if "mask" in options:
        tensors.append(scattered(options.pop("mask")).to(device))
    if "bias" in options:
        tensors.append(randn(*options.pop("bias"), seed=3, device=device))
    assert_as_pytorch(onchip.scaled_dot_product_attention, tensors, **options)


@pytest.mark.parametrize("q_len", [10, 20, 30])
def test_a_mask_combines_with_is_causal(q_len):
    _, k, v = inputs()
    q, mask = randn(2, 2, q_len, 128, seed=1), scattered((q_len, 20))
    combined = onchip.scaled_dot_product_attention(q, k, v, mask, is_causal=True)
    torch.testing.assert_close(combined, onchip.scaled_dot_product_attention(q, k, v, mask.tril()))


def test_pytorchs_causal_bias_objects():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = inputs()
    for bias, diagonal in ((causal_upper_left(5, 20), 0), (causal_lower_right(5, 20), 15)):
        masks = (bias, torch.ones(5, 20, dtype=torch.bool).tril(diagonal))
        torch.testing.assert_close(*(onchip.scaled_dot_product_attention(q[:, :, :5], k, v, mask) for mask in masks))


@pytest.mark.parametrize("mask", [None, scattered((20, 20))], ids=["plain", "masked"])
def test_the_result_lies_in_memory_as_the_query_does(mask):
    q, k, v = inputs()
    tokens_first = transposed(q)
    first, second = (onchip.scaled_dot_product_attention(query, k, v, mask) for query in (q, tokens_first))
    assert (first.stride(), second.stride()) == (q.stride(), tokens_first.stride())
    assert_same_bits(first, second)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, transposed])
def test_gradients_lie_in_memory_as_the_inputs_do(layout, device):
    tensors = [layout(tensor) for tensor in inputs(device)]
    found = results(onchip.scaled_dot_product_attention, tensors, torch.bfloat16)
    assert {tensor.stride() for tensor in found} == {tensors[0].stride()}


@pytest.mark.parametrize("heads_first", ["contiguous", "transposed"])
def test_the_operator_describes_its_results_in_either_layout(heads_first):
    q, k, v = (tensor.requires_grad_() for tensor in randn(3, 2, 3, 5, 16, seed=0, dtype=torch.float32))
    torch.library.opcheck(ops.attention, tuple(Inputs(q, k, v)), {"heads_first": heads_first})


@pytest.mark.parametrize("heads_first", [None, "contiguous", "transposed"])
@pytest.mark.parametrize(("heads", "length"), [(3, 5), (1, 5), (3, 1), (3, 0)])
def test_new_tensors_have_the_strides_that_the_compiler_is_told(heads, length, heads_first):
    """The extension lays out the real ones. opcheck overlooks the strides of sides that are shorter than 2."""
    sides = (heads, length) if heads_first else (length, heads)
    call = Inputs(*(torch.zeros(2, *sides, dim) for dim in (16, 16, 8)))
    results = ops.attention(*call, heads_first=heads_first)
    backward = ([True] * 3 + [False] * 2, results[0], None, *results, *call)
    real = [*results, *ops.attention_backward(*backward, heads_first=heads_first)]
    told = [*kernels.new_results(*call, heads_first=heads_first)]
    told += kernels.new_gradients(*backward, heads_first=heads_first)
    assert [(x.shape, x.stride(), x.dtype) for x in real] == [(x.shape, x.stride(), x.dtype) for x in told]


def test_dropout():
    q, k, _ = inputs()
    out = onchip.scaled_dot_product_attention(q * 0, k, torch.eye(20, dtype=q.dtype), dropout_p=0.25)
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)], "enable_gqa"),
        ([(2, 4, 5, 8), (3, 4, 5, 8), (3, 4, 5, 8)], "broadcast"),
        ([(2, 4, 5, 8), (2, 4, 5, 8), (2, 4, 5, 8), (3, 5, 5)], "attn_mask"),
        ([(8,), (5, 8), (5, 8)], "query"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        onchip.scaled_dot_product_attention(*map(torch.zeros, shapes))


def test_the_override_reaches_a_function_imported_earlier(device, calls):
    tensors = inputs(device)
    with onchip.override_sdpa():
        assert_as_pytorch(pytorchs, tensors, is_causal=True)
        assert calls == ["attention", "backward"]
        with torch.inference_mode():
            pytorchs(*tensors)
        with torch.autocast(device, torch.bfloat16):
            assert pytorchs(*(tensor.float() for tensor in tensors)).dtype == torch.bfloat16
    pytorchs(*tensors)
    assert calls == ["attention", "backward", "attention", "attention"]


def test_the_global_switch_reaches_other_threads_and_pytorchs_modules(calls):
    layer, x = torch.nn.MultiheadAttention(32, 2), torch.randn(10, 2, 32)
    expected, _ = layer(x, x, x, need_weights=False)
    onchip.override_sdpa()
    try:
        with ThreadPoolExecutor(1) as pool:
            actual, _ = pool.submit(layer, x, x, x, need_weights=False).result()
    finally:
        onchip.override_sdpa(False)
    layer(x, x, x, need_weights=False)
    assert calls == ["attention"]
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_override_reaches_compiled_code(mode, device, calls):
    q, k, v = (tensor.requires_grad_(mode is torch.enable_grad) for tensor in inputs(device))
    compiled = torch.compile(lambda: 2 * pytorchs(q, k, v, is_causal=True), fullgraph=True, backend="aot_eager")
    for enabled in (False, True):
        torch.compiler.reset()
        with onchip.override_sdpa(enabled), mode():
            out = compiled()
    if out.requires_grad:
        out.backward(out)
    assert calls == ["attention", "backward"][: 1 + out.requires_grad]
    assert_same_bits(out, 2 * onchip.scaled_dot_product_attention(q, k, v, is_causal=True))


def test_one_compiled_graph_serves_every_length():
    torch.compiler.reset()
    compiled = torch.compile(onchip.scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="eager")
    for index, length in enumerate((20, 33)):
        call = (*randn(3, 2, 4, length, 16, seed=0), scattered((length, length)))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_bits(compiled(*call), onchip.scaled_dot_product_attention(*call))


@pytest.mark.parametrize(
    ("device", "dtype", "dim", "reason"),
    [
        ("cpu", torch.float64, 16, "float64"),
        ("cpu", torch.float32, 584, "head dim"),
        pytest.param("cuda", torch.float32, 16, "float32 on cuda", marks=pytest.mark.gpu),
    ],
)
def test_what_cannot_be_served_stays_with_pytorch_and_warns_once(device, dtype, dim, reason, calls):
    tensors = inputs(device, dtype, dim)
    expected = results(pytorchs, tensors, dtype)
    with onchip.override_sdpa(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(results(pytorchs, tensors, dtype), expected)
    assert calls == []
    assert [reason in str(warning.message) for warning in caught if "onchip" in str(warning.message)] == [True]


@pytest.mark.filterwarnings("error")
def test_the_math_backend_stays_with_pytorch_for_second_derivatives(calls):
    def second_derivative():
        (gradient,) = torch.autograd.grad(pytorchs(q, k, v).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), q)[0]

    q, k, v = (tensor.requires_grad_() for tensor in inputs(dtype=torch.float32))
    with sdpa_kernel(SDPBackend.MATH):
        expected = second_derivative()
        with onchip.override_sdpa():
            assert_same_bits(second_derivative(), expected)
    assert calls == []
    with onchip.override_sdpa(), sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
        pytorchs(q, k, v)
    assert calls == ["attention"]


def test_function_transforms_stay_with_pytorch():
    q, k, v = inputs(dtype=torch.float32)
    gradient = torch.func.grad(lambda q: pytorchs(q, k, v).sum())
    expected = gradient(q)
    with onchip.override_sdpa(), pytest.warns(UserWarning, match="torch.func"):
        torch.testing.assert_close(gradient(q), expected)


@pytest.mark.filterwarnings("error")
def test_wrong_arguments_get_pytorchs_error_under_the_override():
    q, k, v = inputs()
    with onchip.override_sdpa(), pytest.raises(RuntimeError, match="same dtype"):
        pytorchs(q, k.float(), v)
