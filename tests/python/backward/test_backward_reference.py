"""Gradients for every option and shape against float64."""

import pytest
import torch

import catalogue
import onchip
from catalogue import each
from checks import assert_same_bits, check_backward, gradients
from problems import Problem, randn


@each(catalogue.HEAD_DIMS + catalogue.GROUPS + catalogue.LENGTHS + catalogue.MASKS + catalogue.SCORES)
def test_dense(problem, device):
    q, k, v, options = problem.make(device)
    check_backward(q, k, v, **options)


@each(catalogue.PACKED)
def test_packed(problem, device):
    q, k, v, options = problem.make(device)
    check_backward(q, k, v, **options)


@each(catalogue.LONG_KEYS)
def test_long_keys(problem, device):
    q, k, v, options = problem.make(device)
    check_backward(q, k, v, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@each(catalogue.MANY_TILES)
def test_many_tiles(problem, deterministic):
    q, k, v, options = problem.make("cuda")
    check_backward(q, k, v, deterministic=deterministic, **options)


@each(catalogue.DROPOUT)
def test_dropout(problem, device):
    q, k, v, options = problem.make(device)
    check_backward(q, k, v, through=("out", "lse"), **options)


@each(catalogue.RANDOM)
def test_random(problem, device):
    q, k, v, options = problem.make(device)
    check_backward(q, k, v, through=("out", "lse"), **options)


@pytest.mark.parametrize(("max_q", "max_k"), [(300, 2_000), (1, 1), (10**6, 10**6)])
def test_length_hints_do_not_change_the_result(max_q, max_k, device):
    q, k, v, options = Problem((300, 2, 129), (300, 2_000, 7), causal=True).make(device)
    check_backward(q, k, v, max_seqlen_q=max_q, max_seqlen_k=max_k, **options)


@each(
    [
        Problem(900, batch=1, heads=6, dim=64, causal=True),
        Problem(900, batch=1, heads=8, kv_heads=1, sinks=True),
        Problem(900, batch=1, causal=True),
        Problem(900, batch=1, dim=192, v_dim=128, causal=True),
        Problem(900, batch=1, dim=256, causal=True),
        Problem(500, 1_200, window=(300, 40)),
        Problem(300, 400, causal=True, small=True),
        Problem((97, 0, 700, 1, 300), (97, 50, 811, 260, 0), causal=True, margins=(2, 3)),
        Problem(140, batch=9, heads=16, kv_heads=8, dim=64, causal=True),
    ]
)
def test_deterministic_gradients_have_the_same_bits(problem, device):
    q, k, v, options = problem.make(device)
    d_out = randn(*q.shape[:-1], v.shape[-1], seed=0, device=device)
    first = check_backward(q, k, v, d_out=d_out, deterministic=True, **options)
    for _ in range(4):
        again = gradients(
            onchip.attention, q, k, v, {"out": d_out}, first, return_lse=True, deterministic=True, **options
        )
        for name in first:
            assert_same_bits(again[name], first[name], f"d_{name}")


def test_pytorchs_switch_turns_determinism_on(device, monkeypatch):
    q, k, v, options = Problem(900, batch=1, causal=True).make(device)
    arguments = (onchip.attention, q, k, v, {"out": q})
    expected = gradients(*arguments, return_lse=True, deterministic=True, **options)

    asked, backward = [], onchip._core.backward
    monkeypatch.setattr(
        onchip._core, "backward", lambda *call: asked.append(call[1]["deterministic"]) or backward(*call)
    )
    # The public setter imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        actual = gradients(*arguments, return_lse=True, **options)
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert asked == [True]
    for name in expected:
        assert_same_bits(actual[name], expected[name], f"d_{name}")
