"""Accuracy of gradients beside cuDNN, and memory at great lengths."""

import pytest
import torch

import onchip
import reference
from checks import assert_gradient, gradients, with_peak_bytes
from peers import cudnn_attention, error_ratio
from problems import Problem, randn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_error_is_close_to_cudnns(dim, causal):
    *inputs, _ = Problem(2_048, batch=1, heads=4, kv_heads=4, dim=dim, peak=4).make("cuda")
    q, k, v = (tensor.contiguous() for tensor in inputs)
    seeds = {"out": randn(*q.shape, seed=0, device="cuda")}
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), seeds, causal=causal)
    ours = gradients(onchip.attention, q, k, v, seeds, causal=causal, return_lse=True)
    theirs = gradients(cudnn_attention, q, k, v, seeds, causal=causal)
    ratios = {f"d_{name}": round(error_ratio(ours[name], theirs[name], exact[name]), 3) for name in exact}
    print(f"dim {dim}, causal {causal}: error over cuDNN's {ratios}")
    assert all(ratio <= 1.25 for ratio in ratios.values()), ratios


def test_memory_is_linear_at_a_quarter_of_a_million_tokens():
    length, tail = 2**18, slice(-32, None)
    torch.manual_seed(0)
    q, k, v, d_out = torch.randn(4, 1, length, 1, 128, dtype=torch.bfloat16, device="cuda")
    found, peak = with_peak_bytes(
        lambda: gradients(onchip.attention, q, k, v, {"out": d_out}, causal=True, return_lse=True)
    )
    extra = peak - 4 * q.nbytes
    print(f"{length} tokens: {extra / length:.0f} bytes a token beyond inputs, output and gradients")
    assert extra <= 540 * length  # 512 are the float32 sums of dQ
    assert all(gradient.isfinite().all() for gradient in found.values())

    # Only the last rows see the last keys, so they alone decide the last gradients.
    seeds = {"out": d_out[:, tail]}
    exact = gradients(reference.attention, q[:, tail].double(), k.double(), v.double(), seeds, causal=True)
    unfused = gradients(reference.attention, q[:, tail], k, v, seeds, causal=True, precision=q.dtype)
    for name, gradient in found.items():
        ours, true, theirs = (tensor[:, tail].double() for tensor in (gradient, exact[name], unfused[name]))
        size = true.std()  # these gradients are tiny, and the check is made for values near 1
        assert_gradient(f"d_{name}", ours / size, true / size, theirs / size, q.dtype)
    # Each row's probabilities sum to 1, which ties all the other keys down.
    total = d_out.double().sum(1)
    assert (found["v"].double().sum(1) - total).norm() <= 0.01 * total.norm()
