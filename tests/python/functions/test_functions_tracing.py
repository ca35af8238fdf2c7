"""What tracing keeps, what it refuses, and torch.compile."""

import math
import re

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import onchip
from functions import assert_all_close, operands, reference, table, with_gradients
from onchip._tracing.trace import trace_score

X = torch.ones(1, 6, 2, 8)
TABLE = torch.ones(2, 6)
CPU = torch.device("cpu")


def identity(s, b, h, i, j):
    return s


def causal(b, h, i, j):
    return i >= j


def test_values_are_no_part_of_the_structure():
    def form(bias, factor, window):
        return trace_score(lambda s, b, h, i, j: torch.where(i - j < window, s * factor + bias[h, j], 1.0), CPU)

    first, second = form(TABLE, 1.0, 5), form(torch.zeros(9, 70), np.float32(0.5), np.int64(2**40))
    assert first.nodes == second.nodes
    assert (second.integers, second.reals) == ([2**40], [0.5, 1.0])


def test_each_call_sees_the_present_values():
    qkv, state = operands(q_len=9, kv_len=20), {"window": 3, "bias": table(4, 20)}

    def function(s, b, h, i, j):
        return torch.where(j < state["window"], s + state["bias"][h][j].to(s.dtype), 0)

    for window in (3, 11):
        state.update(window=window, bias=table(4, 20, seed=window))
        expected = reference(*qkv, lambda s, b, h, i, j: torch.where(j < state["window"], s + state["bias"][h, j], 0))
        assert_all_close(onchip.attention(*qkv, score_mod=function, return_lse=True), expected)


REFUSED = [
    (lambda s, b, h, i, j: s if i > j else -s, NotImplementedError, "in Python (__bool__)"),
    (lambda s, b, h, i, j: math.tanh(s), NotImplementedError, "in Python (__float__)"),
    (lambda s, b, h, i, j: s * [1, 2][h], NotImplementedError, "in Python (__index__)"),
    (lambda s, b, h, i, j: torch.lgamma(s), NotImplementedError, "uses `lgamma`"),
    (lambda s, b, h, i, j: s.data, NotImplementedError, "uses `data`"),
    (lambda s, b, h, i, j: TABLE[h].sum(), NotImplementedError, "uses `sum`"),
    (lambda s, b, h, i, j: s.max(), NotImplementedError, "uses `max` with 1 arguments"),
    (lambda s, b, h, i, j: torch.max(s, 0), NotImplementedError, "along a dimension"),
    (lambda s, b, h, i, j: s.round(decimals=2), NotImplementedError, "decimals="),
    (lambda s, b, h, i, j: TABLE[:, j], NotImplementedError, "indexes with slice"),
    (lambda s, b, h, i, j: s + TABLE[h], ValueError, "shape [2, 6] with 1 indices"),
    (lambda s, b, h, i, j: s + TABLE, ValueError, "shape [2, 6] with 0 indices"),
    (lambda s, b, h, i, j: TABLE[h, j / 2], ValueError, "indexes with a bool or a real number"),
    (lambda s, b, h, i, j: X[None][0, b, i, h, j], ValueError, "5 dimensions; the limit is 4"),
    (lambda s, b, h, i, j: s & 1, ValueError, "bitwise and to a real number"),
    (lambda s, b, h, i, j: sum(s for _ in range(10**9)), ValueError, "more than 512 operations"),
    (lambda s, b, h, i, j: sum(TABLE.clone()[h, j] for _ in range(17)), ValueError, "more than 16 tensors"),
]


@pytest.mark.parametrize(("function", "kind", "words"), REFUSED)
def test_errors_name_the_operation_and_the_line(function, kind, words):
    with pytest.raises(kind, match=re.escape(words)) as raised:
        onchip.attention(X, X, X, score_mod=function)
    assert f'File "{__file__}", line {function.__code__.co_firstlineno}: (lambda s' in str(raised.value)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"score_mod": TABLE}, TypeError, "score_mod is a Tensor; expected a function"),
        ({"score_mod": lambda *_: None}, TypeError, "returns a NoneType"),
        ({"score_mod": causal}, TypeError, "takes 4 positional arguments"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "expected a bool"),
        ({"mask_mod": causal, "precision": "fp8"}, ValueError, "FP8 attention takes no mask_mod"),
        ({"score_mod": identity, "indices": torch.zeros(1, 6, 1, 2).int()}, ValueError, "takes no score_mod"),
        ({"score_mod": lambda s, *_: s * table(), "out": X.clone()}, ValueError, "out= cannot be differentiated"),
    ],
)
def test_bad_arguments(options, kind, words):
    with pytest.raises(kind, match=words):
        onchip.attention(X, X, X, **options)


def test_what_takes_no_functions():
    with pytest.raises(TypeError, match="need PyTorch tensors"):
        onchip.attention(*[X.numpy()] * 3, mask_mod=causal)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(lambda x: onchip.attention(x, x, x, mask_mod=causal))(X[None])
    with pytest.raises(NotImplementedError, match="paged_attention has no gradients"):
        onchip.paged_attention(X, X, X, None, torch.tensor([6]), score_mod=lambda s, *_: s * table())


def test_flops_are_counted_as_without_functions():
    def count(**options):
        qkv = operands(q_len=5, kv_len=7)
        with FlopCounterMode(display=False) as counter:
            onchip.attention(*qkv, **options).sum().backward()
        return counter.get_total_flops()

    assert count(score_mod=identity) == count() > 0


def test_compile_makes_one_graph_for_any_values_and_lengths():
    def layer(q, k, v, bias, document, window):
        centred = bias - bias.mean()

        def score_mod(s, b, h, i, j):
            return torch.where(3 < j, 2 * torch.tanh(s / 2), 1 - s) + centred[h, (i - j).abs()].to(s.dtype)  # noqa: SIM300

        def mask_mod(b, h, i, j):
            return (document[i] == document[j]) & ~(i - j > window)

        return onchip.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod, return_lse=True)

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    counts = []
    for length, window in ((30, 7), (70, 19)):
        leaves = [*operands(q_len=length, kv_len=length, kv_heads=4), table(4, length, seed=length)]
        arguments = *leaves, torch.arange(length) // 25, window
        assert_all_close(with_gradients(compiled(*arguments), leaves), with_gradients(layer(*arguments), leaves), 1e-6)
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0


def test_under_compile_an_error_is_the_same():
    with pytest.raises(NotImplementedError, match="uses `lgamma`"):
        torch.compile(lambda x: onchip.attention(x, x, x, score_mod=REFUSED[3][0]), backend="eager")(X)
