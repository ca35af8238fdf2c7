"""The error of absorbed MLA beside FlashMLA's, where that is installed."""

from dataclasses import replace

import pytest
import torch

from onchip._layout import SCALED_CHANNELS
from onchip._tools.bench import flash_attention, mla
from onchip._tools.bench.suites import mla_cases
from peers import error_ratio

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

# Those of the benchmark that FlashMLA runs, with few enough queries for float64.
CASES = [replace(case, batch=min(case.batch, 4), q_len=min(case.q_len, 8)) for case in mla_cases()[:9]]


def exact_keys(case, step):
    stored = step.stored
    if case.cache_scales:
        parts = mla.fp8_parts(case, stored)
        scales = parts["k_scale"].double().repeat_interleave(SCALED_CHANNELS, -1)
        stored = torch.cat([parts["k_cache"].double() * scales, parts["k_rope_cache"].double()], -1)
    return stored.double()[step.page_table].flatten(1, 3)


def exact_output(case, step):
    keys = exact_keys(case, step)
    places = torch.arange(case.kv_len, device="cuda")
    seen = (places <= places[-case.q_len :, None])[None, :, None]
    if step.indices is not None:
        seen = seen.new_zeros(case.batch, case.q_len, 1, case.kv_len).scatter(3, step.indices.long(), True)
    scores = torch.einsum("bqhd,bkd->bqhk", step.q.double(), keys) * case.head_dim**-0.5
    return torch.einsum(
        "bqhk,bkd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), keys[..., : case.v_head_dim]
    )


@pytest.mark.parametrize("peak", [1, 4])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_error_is_close_to_flashmlas(case, peak):
    if flash_attention.is_missing("flashmla"):
        pytest.skip("needs FlashMLA")
    step = mla.random_step(case, torch.Generator("cuda").manual_seed(0))
    step.q.mul_(peak)
    exact = exact_output(case, step)
    ours, theirs = (make(case, step)().reshape(exact.shape) for make in (mla.attend, mla.flash_mla))
    ratio = error_ratio(ours, theirs, exact)
    print(f"{case.label}, Q times {peak}: error over FlashMLA's {ratio:.3f}")
    assert (ours - exact).norm() < 0.01 * exact.norm()
    assert ratio <= 1.15
