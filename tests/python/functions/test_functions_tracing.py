"""What tracing keeps, what it refuses, and torch.compile."""

import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import onchip
from functions import assert_alike, assert_results, operands, reference, table, with_gradients
from onchip._tracing.trace import device_of_mask, trace_score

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


def test_each_call_sees_the_present_values(device):
    qkv, state = operands(device, q_len=9, kv_len=20), {}

    def function(s, b, h, i, j):
        return torch.where(j < state["window"], s + state["bias"][h][j].to(s.dtype), 0)

    def plain(s, b, h, i, j):
        return torch.where(j < state["window"], s + state["bias"][h, j], 0)

    for window in (3, 11):
        state.update(window=window, bias=table(device, 4, 20, seed=window))
        with torch.no_grad():
            results = onchip.attention(*qkv, score_mod=function, return_lse=True)
            assert_results(results, qkv, partial(reference, score_mod=plain))


def test_a_single_number_on_the_cpu_joins_any_device():
    elsewhere, number, flag = torch.ones(6, device="meta"), torch.tensor(2.0, requires_grad=True), torch.tensor(True)
    form = trace_score(lambda s, b, h, i, j: s * number * flag, elsewhere.device)
    found = [(x.is_meta, x.dtype, x.requires_grad) for x in form.tensors]
    assert found == [(True, torch.float32, True), (True, torch.bool, False)]
    assert device_of_mask(lambda b, h, i, j: (i > number) & (elsewhere[j] > 0)) == elsewhere.device
    assert device_of_mask(lambda b, h, i, j: i > number) == CPU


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
        ({"mask_mod": causal, "precision": "fp8"}, ValueError, "8-bit attention takes no mask_mod"),
        ({"score_mod": identity, "indices": torch.zeros(1, 6, 1, 2).int()}, ValueError, "takes no score_mod"),
        ({"score_mod": lambda s, *_: s * table("cpu"), "out": X.clone()}, ValueError, "out= cannot be differentiated"),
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
        onchip.paged_attention(X, X, X, None, torch.tensor([6]), score_mod=lambda s, *_: s * table("cpu"))


def test_flops_are_counted_as_without_functions():
    def count(**options):
        qkv = operands("cpu", q_len=5, kv_len=7)
        with FlopCounterMode(display=False) as counter:
            onchip.attention(*qkv, **options).sum().backward()
        return counter.get_total_flops()

    assert count(score_mod=identity) == count() > 0


def test_compile_makes_one_graph_for_any_values_and_lengths(device):
    def layer(q, k, v, bias, document, window):
        centred = bias - bias.mean()

        def score_mod(s, b, h, i, j):
            return torch.where(3 < j, 2 * torch.tanh(s / 2), 1 - s) + centred[h, (i - j).abs()].to(s.dtype)  # noqa: SIM300

        def mask_mod(b, h, i, j):
            return (document[i] == document[j]) & ~(i - j > window)

        return onchip.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod, return_lse=True)

    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    counts = []
    for length, window in ((30, 7), (70, 19)):
        leaves = [*operands(device, q_len=length, kv_len=length, kv_heads=4), table(device, 4, length, seed=length)]
        arguments = *leaves, torch.arange(length, device=device) // 25, window
        assert_alike(with_gradients(compiled(*arguments), leaves), with_gradients(layer(*arguments), leaves), 1e-6)
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0


def test_under_compile_an_error_is_the_same():
    with pytest.raises(NotImplementedError, match="uses `lgamma`"):
        torch.compile(lambda x: onchip.attention(x, x, x, score_mod=REFUSED[3][0]), backend="eager")(X)
