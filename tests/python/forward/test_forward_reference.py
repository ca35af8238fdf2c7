"""Every option and shape against float64."""

import pytest
import torch

import catalogue
import onchip
import reference
from catalogue import each
from checks import assert_attention, assert_same_bits, check_forward
from problems import Problem


@each(catalogue.HEAD_DIMS + catalogue.GROUPS + catalogue.LENGTHS + catalogue.MASKS + catalogue.SCORES)
def test_dense(problem, device):
    q, k, v, options = problem.make(device)
    check_forward(q, k, v, **options)


@each([Problem(133, 211, dim=dim, v_dim=v_dim, causal=True) for dim, v_dim in ((512, 128), (512, 256), (320, 128))])
def test_wide_queries_with_narrow_values(problem, device):
    q, k, v, options = problem.make(device)
    check_forward(q, k, v, **options)


@each(catalogue.PACKED)
def test_packed(problem, device):
    q, k, v, options = problem.make(device)
    check_forward(q, k, v, **options)


def check_right_and_repeatable(problem, device):
    q, k, v, options = problem.make(device)
    out, lse = check_forward(q, k, v, **options)
    for _ in range(2):
        out_again, lse_again = onchip.attention(q, k, v, return_lse=True, **options)
        assert_same_bits(out_again, out, "out")
        assert_same_bits(lse_again, lse, "lse")
    assert_same_bits(onchip.attention(q, k, v, **options), out, "out without lse")


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_last_wave_that_is_launched_apart(precision):
    """Three multiprocessors leave one tile over."""
    q, k, v, options = Problem(1_200, 9_000, batch=1, heads=1, kv_heads=1, sinks=True).make("cuda")
    whole = onchip.attention(q, k, v, precision=precision, max_multiprocessors=1, return_lse=True, **options)
    parted = onchip.attention(q, k, v, precision=precision, max_multiprocessors=3, return_lse=True, **options)
    assert not torch.equal(parted[0][:, :32], whole[0][:, :32]), "the first rows were not split"
    assert_same_bits(parted[0][:, 200:], whole[0][:, 200:], "out")
    assert (parted[0] - whole[0])[:, :200].norm() < (0.06 if precision else 0.006) * whole[0][:, :200].norm()
    torch.testing.assert_close(parted[1], whole[1], rtol=0, atol=1e-4)


@each(catalogue.LONG_KEYS)
def test_long_keys(problem, device):
    check_right_and_repeatable(problem, device)


@pytest.mark.gpu
@each(catalogue.MANY_TILES)
def test_many_tiles(problem):
    check_right_and_repeatable(problem, "cuda")


@each(catalogue.RANDOM)
def test_random(problem, device):
    q, k, v, options = problem.make(device)
    check_forward(q, k, v, **options)


@pytest.mark.parametrize(("max_q", "max_k"), [(300, 5_000), (1, 1), (10**6, 10**6), (1, 10**6)])
def test_length_hints_do_not_change_the_result(max_q, max_k, device):
    q, k, v, options = Problem((300, 2, 129), (300, 5_000, 7), causal=True).make(device)
    check_forward(q, k, v, max_seqlen_q=max_q, max_seqlen_k=max_k, **options)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("rise", [0.004, 0.05, 1.0, -0.05, -1.0])
def test_row_maxima_that_keep_moving(rise, dim, device):
    """Scores change by `rise` a key in even rows, and the opposite way in some others of the same warp."""
    q, k, v, _ = Problem(256, 1_500, batch=1, dim=dim).make(device)
    # On this grid float32 holds every partial sum, so the yardstick does not depend on the order that BLAS takes.
    q, k = ((4 * tensor).round() / 4 for tensor in (q, k))
    q[..., :2] = 0
    q[:, ::2, :, :2] = 1
    q[:, 1::6, :, :2] = -1
    ramp = (64 * torch.arange(1_500, device=device)[:, None] * rise * dim**0.5).round() / 64
    k[..., 0] = ramp
    k[..., 1] = ramp - k[..., 0]
    out, _ = check_forward(q, k, v, causal=True)
    # Unfused attention rounds such large scores too coarsely to be a yardstick.
    exact, _ = reference.attention(q, k, v, causal=True)
    torch.testing.assert_close(out.double(), exact, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("key", [0, 700, 1_499])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_key_far_above_the_rest(key, dtype, device):
    q, k, v, _ = Problem(130, 1_500, batch=1, dtype=dtype).make(device)
    q[..., 0] = torch.linspace(0, 32, 130, device=device)[:, None]
    k[..., 0] = 0
    k[:, key, :, 0] = 40
    check_forward(q, k, v)


@each([Problem(333, 411, causal=True), Problem(3, 5_001, batch=1), Problem((50, 0, 200), margins=(3, 140))])
def test_float32_output(problem, device):
    q, k, v, options = problem.make(device)
    out = torch.full(q.shape, torch.nan, device=device)
    assert onchip.attention(q, k, v, out=out, **options) is out
    assert_attention(out, q, k, v, **options)
    assert (out != out.to(q.dtype)).any(), "the output went through q's type"


def test_extreme_sinks(device):
    q, k, v, _ = Problem(200, 100).make(device)
    sinks = torch.tensor([-torch.inf, -1e30, 60.0, 1e4], device=device)
    check_forward(q, k, v, sinks=sinks, causal=True)


def test_reference_agrees_with_pytorch():
    q, k, v, _ = Problem(50, dim=16, dtype=torch.float64).make("cpu")
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(reference.attention(q, k, v, causal=True)[0], expected.transpose(1, 2))
