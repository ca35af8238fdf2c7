"""torch.utils.flop_counter gives onchip's calls the figures that it gives PyTorch's fused attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as pytorchs
from torch.utils import flop_counter

import onchip
from processes import run_python


def counted(function, *arguments, **keywords):
    with flop_counter.FlopCounterMode(display=False) as counter:
        function(*arguments, **keywords)
    return counter.get_total_flops()


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("causal", [False, True])
def test_both_passes_under_the_override(causal):
    q, k, v = (zeros(2, 3, length, dim).requires_grad_() for length, dim in [(30, 32), (30, 32), (30, 16)])
    forward = flop_counter.sdpa_flop_count(q.shape, k.shape, v.shape)
    backward = flop_counter.sdpa_backward_flop_count(v.shape, q.shape, k.shape, v.shape)
    with onchip.override_sdpa():
        assert counted(pytorchs, q, k, v, is_causal=causal) == forward
        assert counted(lambda: pytorchs(q, k, v, is_causal=causal).sum().backward()) == forward + backward


def test_the_pairs_of_each_kind_of_call():
    q, k, a_pair = zeros(2, 5, 4, 16), zeros(2, 8, 2, 16), 4 * 4 * 16
    assert counted(onchip.attention, q, k, k, out=torch.empty_like(q)) == 80 * a_pair
    assert counted(onchip.attention, *onchip.quantize(q, k, k)) == 80 * a_pair
    assert counted(onchip.attention, q, k, k, indices=torch.zeros(2, 5, 1, 3).int()) == 30 * a_pair
    assert counted(onchip.paged_attention, q, k, k, None, torch.tensor([8, 6])) == 70 * a_pair
    offsets = {"cu_seqlens_q": torch.tensor([0, 1, 10]), "cu_seqlens_k": torch.tensor([0, 12, 16])}
    assert counted(onchip.attention, *(x.flatten(0, 1) for x in (q, k, k)), **offsets) == (12 + 9 * 4) * a_pair


def test_a_counter_that_starts_before_the_first_call():
    program = """
import torch, onchip
from torch.utils.flop_counter import FlopCounterMode
q = torch.zeros(1, 5, 1, 8)
with FlopCounterMode(display=False) as counter:
    onchip.attention(q, q, q)
print(counter.get_total_flops())
"""
    assert int(run_python("-c", program)) == 4 * 25 * 8
