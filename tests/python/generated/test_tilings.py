"""Runs the cases of tests/tilings.txt, which tests/cpp/jit/tilings_test.cpp holds to every tiling of the planner."""

import itertools
from pathlib import Path

import pytest

from generated.cases import Cache, Case, Kind, Pattern

LINES = [line.split() for line in (Path(__file__).parents[2] / "tilings.txt").read_text().splitlines() if line]
SHAPES = [(call, *map(int, numbers)) for _, call, *numbers in (words for words in LINES if words[0] == "shape")]
KINDS = [
    Kind(words[1], int(dim), int(v_dim), tuple(words[4:]))
    for words in LINES
    if words[0] == "kind"
    for dim, v_dim in itertools.product(words[2].split(","), words[3].split(","))
]


def cases_of(kind):
    """The C++ test plans the same calls."""
    return [_case(kind, *numbers) for call, *numbers in SHAPES if call == kind.call]


def _case(kind, batch, q_len, kv_len, heads, kv_heads, multiprocessors):
    return Case(
        kind,
        (q_len,) * batch,
        (kv_len,) * batch,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        layouts=("padded",) * 4,
        scale=-0.1 if "odd_scale" in kind else None,
        window=(kv_len * 3 // 4, None) if "window" in kind else None,
        chunk=kv_len * 3 // 4 if "chunk" in kind else None,
        softcap=5.0 if "softcap" in kind else None,
        alibi="head" if "alibi" in kind else None,
        dropout=0.25 if "dropout" in kind else 0.0,
        mask=Pattern("blocks") if "mask" in kind else None,
        bias=Pattern() if "bias" in kind or "float32_bias" in kind else None,
        max_multiprocessors=multiprocessors,
        wanted=() if "no_gradients" in kind else Case.wanted,
        cache=Cache(2 if "small_pages" in kind else 16, exact_scales=True) if kind.call == "paged" else None,
    )


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_tiling(kind, search_on):
    search = search_on("cuda")
    for case in cases_of(kind):
        search.run(case)
    if report := search.report():
        pytest.fail(report, pytrace=False)
