"""Calls large enough that the preprocess and the postprocess run beside the backward kernel.

BackwardPlan.SparesSmsForManyShortSequences checks that the planner overlaps such shapes.
"""

import pytest
import torch

import onchip
from catalogue import each
from checks import assert_same_bits, check_backward, gradients
from problems import Problem

pytestmark = pytest.mark.gpu

MANY = {"batch": 48, "heads": 12, "kv_heads": 12}


@each(
    [
        Problem(301, **MANY, causal=True),
        Problem(301, batch=96, heads=12, kv_heads=12, dim=64, sinks=True),
        Problem(301, **MANY, dim=192, v_dim=128, causal=True),
        Problem(301, batch=96, heads=6, kv_heads=3, dim=256, window=(100, 0)),
    ]
)
def test_gradients_owe_nothing_to_the_previous_call(problem):
    q, k, v, options = problem.make("cuda")
    # This leaves NaN in the workspace that the next call gets.
    spoilt = torch.full((*q.shape[:-1], v.shape[-1]), torch.nan, dtype=q.dtype, device="cuda")
    gradients(onchip.attention, q, k, v, {"out": spoilt}, return_lse=True, **options)
    check_backward(q, k, v, through=("out", "lse"), **options)


def test_a_replayed_graph_gives_the_bits_of_a_call():
    torch.manual_seed(0)
    q, k, v, d_out = torch.randn(4, 48, 301, 12, 128, dtype=torch.bfloat16, device="cuda")

    def step():
        return gradients(onchip.attention, q, k, v, {"out": d_out}, return_lse=True, causal=True, deterministic=True)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(20):
        d_out.normal_()
        graph.replay()
        for name, expected in step().items():
            assert_same_bits(replayed[name], expected, f"d_{name}")
