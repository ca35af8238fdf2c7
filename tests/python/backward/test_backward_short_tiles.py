"""Tiles of a single step, in which the loader refills a stage as soon as it is released.

A race there is rare, so each call is repeated and must give the same bits.
"""

from functools import partial

import pytest
import torch

import onchip
from checks import assert_same_bits, check_backward, gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dim", "v_dim", "biased"), [(192, 32, False), (256, 256, False), (128, 128, True)])
def test_a_stage_is_not_refilled_while_it_is_read(dim, v_dim, biased):
    torch.manual_seed(0)
    q, k, v, d_out, bias = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((1, 7, 8, dim), (1, 4096, 8, dim), (1, 4096, 8, v_dim), (1, 7, 8, v_dim), (1, 8, 7, 4096))
    )
    options = {"max_multiprocessors": 8, "deterministic": True} | ({"bias": bias} if biased else {})
    check_backward(q, k, v, d_out=d_out, wanted=("q", "k", "v"), **options)
    attend = partial(onchip.attention, return_lse=True)
    first, *later = (gradients(attend, q, k, v, {"out": d_out}, **options) for _ in range(200))
    for found in later:
        for name, gradient in found.items():
            assert_same_bits(gradient, first[name], name)
