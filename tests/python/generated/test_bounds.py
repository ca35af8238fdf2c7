"""The generator's own tests: it notices small faults, and what it prints can be run again."""

import dataclasses

import pytest
import torch

import onchip
from generated import calls
from generated.cases import Cache, Case, Kind, parse
from generated.kinds import gpu_kinds
from generated.search import Search
from generated.strategies import cases
from generated.test_tilings import KINDS, cases_of
from onchip._arguments import Gradients
from onchip._torch import launch

PLAIN = Case(Kind("attention", 64, 64), (150,), (300,), group=2)


def spoil_gradient(monkeypatch, name, spoil):
    backward = launch.backward

    def spoilt(inputs, options, out, lse, gradients, *rest):
        results = backward(inputs, options, out, lse, gradients, *rest)
        if (result := getattr(Gradients(None, None, *results), name)) is not None:
            spoil(result)
        return results

    monkeypatch.setattr(launch, "backward", spoilt)


@pytest.mark.parametrize("name", ["d_q", "d_k", "d_v"])
@pytest.mark.parametrize(("options", "factor"), [((), 1.025), (("float16",), 1.005)])
def test_a_gradient_that_is_slightly_off_in_one_tile_fails(name, options, factor, monkeypatch):
    case = dataclasses.replace(PLAIN, kind=Kind("attention", 64, 64, options))
    calls.check(case, "cpu")
    spoil_gradient(monkeypatch, name, lambda gradient: gradient[:, 64:128, 0].mul_(factor))
    with pytest.raises(AssertionError, match=f"^{name}: .* head 0 of"):
        calls.check(case, "cpu")


@pytest.mark.parametrize("call", ["attention", "fp8"])
def test_a_wrong_block_of_values_fails(call, monkeypatch):
    attention = onchip.attention

    def spoilt(v, **options):
        return attention(v=torch.cat([v[:, :-32], v[:, :32]], 1), **options)

    case = Case(Kind(call, 128, 128), (100,), (1000,), wanted=())
    calls.check(case, "cpu")
    monkeypatch.setattr(onchip, "attention", spoilt)
    with pytest.raises(AssertionError, match=r"^out"):
        calls.check(case, "cpu")


def test_an_append_that_writes_elsewhere_fails(monkeypatch):
    append = onchip.append_kv

    def spoilt(v_cache, **options):
        v_cache[0, 0, 0, 0] = 0
        return append(v_cache=v_cache, **options)

    monkeypatch.setattr(onchip, "append_kv", spoilt)
    with pytest.raises(AssertionError, match="v_cache changed outside the new tokens: 1"):
        calls.check(Case(Kind("append", 32, 32), (3,), (40,), cache=Cache()), "cpu")


def test_a_failure_is_shrunk_and_printed_as_a_case(monkeypatch, tmp_path):
    spoil_gradient(monkeypatch, "d_v", lambda gradient: gradient[..., 20:, :, :].fill_(torch.nan))
    report = Search("cpu", tmp_path / "case").explore(cases(Kind("attention", 8, 8), "cpu"), 6, 0, shrink_seconds=2)
    smallest = parse(report.splitlines()[1])
    with pytest.raises(AssertionError, match=r"^d_v: nan"):
        calls.check(smallest, "cpu")


def test_no_seed_leaves_out_a_padded_head_dim():
    for seed in range(3):
        for call in ("attention", "fp8", "int8", "paged"):
            kinds = [kind for kind in gpu_kinds(seed) if kind.call == call]
            assert {-(-kind.dim // 16) for kind in kinds} & {-(-kind.v_dim // 16) for kind in kinds} >= {*range(1, 17)}


@pytest.mark.parametrize("call", ["attention", "fp8", "paged"])
def test_the_tilings_cases_are_valid_calls(call):
    kind = max((kind for kind in KINDS if kind.call == call), key=lambda kind: len(kind.options))
    calls.check(cases_of(kind)[0], "cpu")
