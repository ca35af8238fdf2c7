"""What only a GPU has: compilation, CUDA graphs, and sizes past the limits of its tables."""

import os
import time
from functools import partial

import pytest
import torch

import onchip
from checks import with_peak_bytes
from functions import assert_alike, assert_results, on_a_gpu, operands, reference, table
from problems import offsets
from processes import run_python

pytestmark = on_a_gpu

# `step` makes a call with new tensors, and returns the seconds of each pass.
PRELUDE = """
import os, pathlib, time, torch, onchip
def step(batch, q_len, kv_len, window, factor):
    q = torch.randn(batch, q_len, 4, 128, device="cuda").bfloat16().requires_grad_()
    k = torch.randn(batch, kv_len, 4, 128, device="cuda").bfloat16()
    bias = torch.randn(4, q_len + kv_len, device="cuda", requires_grad=True)
    document = torch.arange(max(q_len, kv_len), device="cuda") // (window % 900 + 9)
    d_out = torch.ones_like(q)
    times = [now()]
    out = onchip.attention(
        q, k, k,
        score_mod=lambda s, b, h, i, j: s * factor + bias[h, i - j + kv_len],
        mask_mod=lambda b, h, i, j: (document[i] == document[j]) & (i - j < window),
    )
    times.append(now())
    torch.autograd.grad(out, [q, bias], d_out)
    return times[1] - times[0], now() - times[1]
def now():
    torch.cuda.synchronize()
    return time.perf_counter()
def kernels():
    return sorted(path.name for path in pathlib.Path(os.environ["ONCHIP_CACHE_DIR"]).rglob("*"))
"""


def random_inputs(device, *shape):
    """q, k, v and the output's gradient, made on the device because they are large."""
    generator = torch.Generator(device).manual_seed(0)
    *qkv, d_out = (torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16) for _ in range(4))
    return [x.requires_grad_() for x in qkv], d_out


def both_passes(qkv, d_out, **options):
    out, lse = onchip.attention(*qkv, return_lse=True, **options)
    return [out.detach(), lse.detach(), *torch.autograd.grad(out, qkv, d_out)]


def assert_same_attention(actual, expected):
    """The LSE is float32, so it shows a single wrong tile among very many."""
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-3)
    assert_alike(actual, expected)


def test_new_contents_numbers_lengths_and_batch_sizes_compile_nothing(device, tmp_path):
    script = """
step(2, 300, 300, 100, 0.5)
first = kernels()
assert first
for sizes in [(2, 300, 300, 1, 1.0), (1, 1, 9000, 2**27 - 1, -3e7), (7, 2500, 1111, 0, 0.0), (40, 65, 1, -77, 2.0)]:
    step(*sizes)
    assert kernels() == first, (sizes, set(kernels()) - set(first))
"""
    run_python("-c", PRELUDE + script, ONCHIP_CACHE_DIR=str(tmp_path))


@pytest.mark.timing
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself: run without -n")
def test_the_first_call_of_a_function_compiles_quickly(device, tmp_path):
    script = PRELUDE + "print(*step(2, 2000, 2000, 100, 0.5))"
    # The driver keeps a cache of its own, in which NVRTC would find earlier runs' work.
    printed = run_python("-c", script, ONCHIP_CACHE_DIR=str(tmp_path), CUDA_CACHE_DISABLE="1")
    forward, backward = map(float, printed.split()[-2:])
    print(f"first call with new functions: {forward:.2f} s; its backward pass: {backward:.2f} s")
    assert forward < 5


def test_a_graph_replays_on_new_contents(device):
    qkv, bias = operands(device, q_len=500, kv_len=500), table(device, 4, 999)
    document, on_the_host = torch.arange(500, device=device) // 128, torch.tensor(0.5)
    functions = {
        "score_mod": lambda s, b, h, i, j: s * on_the_host + bias[h, i - j + 499],
        "mask_mod": lambda b, h, i, j: document[i] == document[j],
    }
    d_out = operands(device, q_len=500, seed=1)[0].detach()

    def step():
        out, lse = onchip.attention(*qkv, return_lse=True, **functions)
        return out.detach(), lse.detach(), *torch.autograd.grad(out, [*qkv, bias], d_out)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    # Tiles that were empty at the capture become full, and then partial.
    for length in (500, 77):
        document.copy_(torch.arange(500) // length)
        bias.detach().copy_(table(device, 4, 999, seed=length).detach())
        graph.replay()
        assert_alike(replayed, step())
        assert_results(replayed[:2], qkv, partial(reference, **functions))


def test_a_mask_whose_bits_pass_64_mb(device):
    batch, heads, q_len, kv_len = 3, 6, 8100, 8300
    qkv, d_out = random_inputs(device, batch, kv_len, heads, 128)
    qkv[0], d_out = qkv[0][:, :q_len], d_out[:, :q_len]

    def keeps(b, h, i, j):
        return (i * (h + 1) + j * (b + 1) + i // 97 + j // 89) % 7 < 3

    rows, keys = (torch.arange(length, dtype=torch.int32, device=device) for length in (q_len, kv_len))
    dense = torch.empty(batch, heads, q_len, kv_len, dtype=torch.bool, device=device)
    for b in range(batch):
        for h in range(heads):
            dense[b, h] = keeps(b, h, rows[:, None], keys)
    assert_same_attention(both_passes(qkv, d_out, mask_mod=keeps), both_passes(qkv, d_out, mask=dense))


def test_documents_in_a_million_tokens_take_under_a_gigabyte(device):
    tokens = 2**20
    lengths = [700, 2300, 310, 1450, 520, 1900, 1012] * (tokens // 8192)
    document = torch.repeat_interleave(torch.tensor(lengths)).to(device)
    qkv, d_out = random_inputs(device, 1, tokens, 1, 128)

    def measured(name, call):
        call()  # may compile
        torch.cuda.synchronize()
        start = time.perf_counter()
        results, peak = with_peak_bytes(call)
        torch.cuda.synchronize()
        extra = peak - sum(x.nbytes for x in results)
        print(f"{name}: {(time.perf_counter() - start) * 1e3:.1f} ms, and {extra / 1e6:.0f} MB beyond its tensors")
        return results, extra

    def run(name, qkv, d_out, **options):
        (out, lse), forward = measured(f"{name}, forward", partial(onchip.attention, *qkv, return_lse=True, **options))
        of_inputs = partial(torch.autograd.grad, out, qkv, d_out, retain_graph=True)
        gradients, backward = measured(f"{name}, backward", of_inputs)
        return [out.detach(), lse.detach(), *gradients], (forward, backward)

    actual, extras = run("function", qkv, d_out, mask_mod=lambda b, h, i, j: document[i] == document[j])
    ends = offsets(lengths, device)
    packing = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": max(lengths), "max_seqlen_k": max(lengths)}
    expected, _ = run("packed", [x[0] for x in qkv], d_out[0], **packing)
    assert_same_attention([x[0] for x in actual], expected)
    assert max(extras) < 1e9


def test_a_mask_whose_lists_of_blocks_pass_64_mb(device):
    """Each head has a window of its own, and sees most of the sequence."""
    tokens, heads = 131_072, 16
    qkv, d_out = random_inputs(device, 1, tokens, heads, 64)
    left, right, step = tokens * 6 // 10, tokens * 7 // 10, tokens // 131

    def keeps(b, h, i, j):
        return (i - j <= left + step * h) & (j - i <= right - step * h)

    actual = both_passes(qkv, d_out, mask_mod=keeps)
    for h in range(heads):
        *one, its_d_out = (x[:, :, h, None] for x in (*qkv, d_out))
        expected = both_passes(one, its_d_out, window=(left + step * h, right - step * h))
        assert_same_attention([x[:, h, None] if x.dim() == 3 else x[:, :, h, None] for x in actual], expected)
