"""Accuracy beside cuDNN, and memory at great lengths."""

import pytest
import torch

import onchip
import reference
from checks import assert_attention, with_peak_bytes
from peers import cudnn_attention, error_ratio
from problems import Problem

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_error_is_close_to_cudnns(dim, causal):
    *inputs, _ = Problem(2_048, batch=1, heads=4, kv_heads=4, dim=dim, peak=4).make("cuda")
    q, k, v = (tensor.contiguous() for tensor in inputs)
    exact, _ = reference.attention(q, k, v, causal=causal)
    ratio = error_ratio(onchip.attention(q, k, v, causal=causal), cudnn_attention(q, k, v, causal)[0], exact)
    print(f"dim {dim}, causal {causal}: error {ratio:.3f} times cuDNN's")
    assert ratio <= 1.15


def test_a_million_causal_tokens():
    length = 2**20
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, length, 1, 128, dtype=torch.bfloat16, device="cuda")
    out, peak = with_peak_bytes(lambda: onchip.attention(q, k, v, causal=True))
    extra = peak - out.nbytes
    print(f"{length} tokens: {extra} bytes beyond inputs and output")
    assert extra <= 1_024
    assert out.isfinite().all()
    for end in (4, 65_538, 555_555, length):
        rows = slice(end - 4, end)
        assert_attention(out[:, rows], q[:, rows], k[:, :end], v[:, :end], causal=True)
