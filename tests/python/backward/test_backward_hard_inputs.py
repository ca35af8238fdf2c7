"""Inputs that have broken other libraries' gradients."""

import itertools

import pytest
import torch

import onchip
from catalogue import BAD_OFFSETS, each
from checks import assert_gradient, assert_same_bits, check_backward, gradients, with_peak_bytes
from layouts import LAYOUTS
from problems import Problem, randn

SUBSETS = [names for size in (1, 2, 3, 4) for names in itertools.combinations(("q", "k", "v", "sinks"), size)]


@pytest.mark.small
@pytest.mark.parametrize("causal", [False, True])
def test_unmatched_tokens_get_zero_gradients(causal, device):
    q, k, v, options = Problem((0, 0, 130, 5), (0, 1, 257, 0), causal=causal).make(device)
    found = check_backward(q, k, v, **options)
    assert not found["q"][130:].any()
    assert not found["k"][0].any()
    assert not found["v"][0].any()


@each(
    [Problem(5, 0), Problem(5, 0, sinks=True), Problem(0, 5), Problem(5, 5, batch=0), Problem((0, 0), margins=(4, 4))]
)
def test_nothing_to_attend(problem, device):
    q, k, v, options = problem.make(device)
    assert not any(gradient.any() for gradient in check_backward(q, k, v, **options).values())


def test_tokens_after_the_last_sequence_get_zero_gradients(device):
    q, k, v, options = Problem((50, 80), margins=(0, 30), causal=True).make(device)
    d_out = randn(*q.shape, seed=0, device=device)
    d_out[130:] = torch.nan
    assert not any(gradient[130:].any() for gradient in check_backward(q, k, v, d_out=d_out, **options).values())


def test_rows_without_keys_get_zero_gradients(device):
    q, k, v, _ = Problem(200, 8).make(device)
    assert not check_backward(q, k, v, window=(None, 16), through=("out", "lse"))["q"][:, :176].any()


@pytest.mark.parametrize("poisoned", ["q", "k", "v", "d_out"])
@pytest.mark.parametrize(("bad", "clean"), [(slice(50, 130), slice(0, 50)), (slice(0, 50), slice(50, 130))])
def test_nan_stays_in_its_sequence(bad, clean, poisoned, device):
    q, k, v, options = Problem((50, 80), causal=True).make(device)
    d_out = randn(*q.shape, seed=0, device=device)
    options |= {"return_lse": True, "deterministic": True}
    expected = gradients(onchip.attention, q, k, v, {"out": d_out}, **options)
    {"q": q, "k": k, "v": v, "d_out": d_out}[poisoned][bad] = torch.nan
    for name, gradient in gradients(onchip.attention, q, k, v, {"out": d_out}, **options).items():
        assert_same_bits(gradient[clean], expected[name][clean], f"d_{name}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("q_len", [65, 3])
def test_all_logits_far_below_zero(q_len, dtype, device):
    q, k, v, _ = Problem(q_len, 65, dtype=dtype).make(device)
    q[..., :8], k[..., :8] = 13.5, -13.5  # about -128 after scaling
    assert all(gradient.isfinite().all() for gradient in check_backward(q, k, v).values())


def test_scale_zero(device):
    q, k, v, _ = Problem(300).make(device)
    found = check_backward(q, k, v, causal=True, scale=0.0)
    assert not found["q"].any()
    assert not found["k"].any()


@each([Problem(150, 210, causal=True), Problem((70, 130), sinks=True), Problem(150, softcap=5.0)])
def test_a_loss_on_the_lse_alone(problem, device):
    q, k, v, options = problem.make(device)
    assert not check_backward(q, k, v, through=("lse",), **options)["v"].any()


def test_the_sum_of_the_lse(device):
    q, k, v, _ = Problem(150, 1, heads=2).make(device)
    _, lse = onchip.attention(q.requires_grad_(), k, v, scale=0.125, return_lse=True)
    lse.sum().backward()
    exact = 0.125 * k.double().expand(q.shape)
    assert_gradient("d_q", q.grad, exact, exact, q.dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, device):
    q, k, v, options = Problem(150, 210, causal=True).make(device)
    d_out = LAYOUTS[layout](randn(*q.shape, seed=0, device=device))
    check_backward(q, k, v, d_out=d_out, **options)
    check_backward(*map(LAYOUTS[layout], (q, k, v)), **options)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 1, 1, 128), (2, 1, 4, 128), (2, 150, 4, 1)], ids=str)
def test_expanded_output_gradient(shape, device):
    q, k, v, options = Problem(150, 210, causal=True).make(device)
    check_backward(q, k, v, d_out=randn(*shape, seed=0, device=device).expand(q.shape), **options)


def test_expanded_keys_and_values(device):
    q, k, v, options = Problem(150, 210, causal=True).make(device)
    check_backward(q, k[:1, :, :1].expand(k.shape), v[:1, :, :1].expand(v.shape), **options)


@pytest.mark.parametrize("wanted", SUBSETS, ids="+".join)
def test_every_subset_of_inputs(wanted, device):
    q, k, v, options = Problem(150, 210, causal=True, sinks=True).make(device)
    assert tuple(check_backward(q, k, v, wanted=wanted, **options)) == wanted


def test_a_huge_batch_of_tiny_sequences(device):
    # Eight distinct entries repeated: the reference for all would take gigabytes.
    q, k, v, _ = Problem(2, batch=8, heads=16, kv_heads=16).make(device)
    d_out = randn(*q.shape, seed=0, device=device)
    expected = check_backward(q, k, v, d_out=d_out)
    q, k, v, d_out = (tensor.repeat(1_025, 1, 1, 1) for tensor in (q, k, v, d_out))
    found, peak = with_peak_bytes(lambda: gradients(onchip.attention, q, k, v, {"out": d_out}, return_lse=True))
    assert peak <= 6.75 * q.nbytes  # the output, the gradients, float32 sums of dQ, and a centre for every two keys
    for name, gradient in found.items():
        gradient = gradient.unflatten(0, (1_025, 8))
        torch.testing.assert_close(gradient, expected[name].expand_as(gradient), atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("bad", BAD_OFFSETS, ids=str)
def test_bad_offsets_do_no_harm_on_the_gpu(bad, name, deterministic):
    q, k, v, options = Problem((100, 100, 100), causal=True).make("cuda")
    broken = options | {name: torch.tensor(bad, dtype=torch.int32, device="cuda")}
    gradients(onchip.attention, q, k, v, {"out": q}, return_lse=True, deterministic=deterministic, **broken)
    check_backward(q, k, v, **options)


@pytest.mark.parametrize("dim", [64, 128])
def test_a_delta_that_is_not_finite_leaves_d_v(dim, device):
    q, k, v, _ = Problem(200, dim=dim).make(device)
    seeds = {"out": randn(*q.shape, seed=1, device=device)}
    expected = gradients(onchip.attention, q, k, v, seeds, return_lse=True)
    seeds["lse"] = torch.zeros(2, 4, 200, device=device)
    seeds["lse"][0, 1, 77], seeds["lse"][1, 2, 5] = torch.nan, torch.inf
    found = gradients(onchip.attention, q, k, v, seeds, return_lse=True)
    assert_same_bits(found["v"], expected["v"])
    spoilt = ~found["q"].isfinite()
    assert spoilt[0, 77, 1].all()
    assert spoilt[1, 5, 2].all()
    assert spoilt.sum() == 2 * dim
