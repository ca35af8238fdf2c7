"""torch.compile, and the operators behind it."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import onchip
from catalogue import each
from checks import assert_same_bits
from onchip._arguments import Inputs, Options
from onchip._torch import ops
from onchip.compat.fa3 import flash_attn_func, flash_attn_varlen_func
from problems import Problem
from processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def with_gradients(function, *tensors, **options):
    tensors = [tensor.detach().contiguous().requires_grad_() for tensor in tensors]
    results = function(*tensors, **options)
    loss = sum(result.float().square().sum() for result in results)
    return [tensor.detach().clone() for tensor in (*results, *torch.autograd.grad(loss, tensors))]


def assert_all_same_bits(actual, expected):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(*pair, f"result {index}")


def layer(q, k, v, **options):
    return onchip.attention(q, k, v, return_lse=True, deterministic=True, **options)


@each([Problem(40, 50, causal=True), Problem((30, 7), (20, 9), sinks=True, dropout=0.25)])
def test_opcheck(problem, device):
    *qkv, options = problem.make(device)
    qkv = [tensor.contiguous() for tensor in qkv]
    side = {name: options.get(name) for name in ("sinks", "cu_seqlens_q", "cu_seqlens_k")}
    if not problem.sinks:
        side |= {"mask": torch.arange(50, device=device) % 3 > 0, "bias": qkv[0][:, :, 0, :50].unsqueeze(1).half()}
    inputs, options = Inputs(*qkv, **side), Options(causal=problem.causal, dropout=problem.dropout, deterministic=True)
    out, lse = ops.attention(*inputs, **options)
    torch.library.opcheck(ops.attention_into, (torch.zeros_like(out), *inputs), options)
    wanted = [True, False, True, problem.sinks, False]
    torch.library.opcheck(ops.attention_backward, (wanted, out, None, out, lse, *inputs), options)
    for tensor in (*qkv, out, lse, *([] if problem.sinks else [side["bias"]])):
        tensor.requires_grad_()
    torch.library.opcheck(ops.attention, tuple(inputs), options)
    torch.library.opcheck(ops.merge, ([out, out], [lse, lse]))


def test_one_graph_serves_every_length_and_window(device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (q_len, kv_len, left) in enumerate([(40, 50, 11), (130, 300, 70), (7, 9, 3)]):
        q, k, v, _ = Problem(q_len, kv_len, batch=5 + index).make(device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = with_gradients(compiled, q, k, v, window=(left, 0))
        assert_all_same_bits(actual, with_gradients(layer, q, k, v, window=(left, 0)))


def test_every_option_in_one_graph(device):
    problem = Problem((30, 70), dim=256, window=(20, 3), softcap=4.0, alibi="head", sinks=True, dropout=0.25, scale=0.1)
    q, k, v, options = problem.make(device)
    options |= {"cu_seqlens_q": options["cu_seqlens_q"].long(), "max_seqlen_q": 70, "dropout_seed": 5}
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_all_same_bits(with_gradients(compiled, q, k, v, **options), with_gradients(layer, q, k, v, **options))


def test_merge_autocast_and_the_flash_attention_interface(device):
    def blocks(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            parts = [
                flash_attn_func(q, k[:, i::2], v[:, i::2], deterministic=True, return_attn_probs=True) for i in (0, 1)
            ]
        return onchip.merge([part[0] for part in parts], torch.stack([part[1] for part in parts]))

    q, k, v, _ = Problem(40, 60, dtype=torch.float32).make(device)
    compiled = torch.compile(blocks, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, q, k, v), with_gradients(blocks, q, k, v))


@pytest.mark.usefixtures("data_dependent_values")
def test_options_may_be_numpy_scalars():
    q, k, v, _ = Problem(40).make("cpu")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for size in (8, 20):
        options = {"scale": 1 / np.sqrt(size), "window": (np.int64(size), 0)}
        assert_all_same_bits(with_gradients(compiled, q, k, v, **options), with_gradients(layer, q, k, v, **options))


def test_length_hints_may_be_tensors():
    q, k, v, options = Problem((30, 7)).make("cpu")
    offsets = options["cu_seqlens_q"]
    call = (q, k, v, offsets, offsets, offsets.diff().max(), offsets.diff().max())
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*call), flash_attn_varlen_func(*call))


def test_out(device):
    q, k, v, _ = Problem(40).make(device)
    actual, expected = torch.zeros(2, *q.shape, device=device)
    torch.compile(layer, fullgraph=True, backend="aot_eager")(q, k, v, out=actual)
    layer(q, k, v, out=expected)
    assert_same_bits(actual, expected)


def test_inductor_trains_with_dropout(device):
    """On a GPU this mode replays CUDA graphs from the third step on."""
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)
    q, k, v, _ = Problem(40).make(device)
    # On a busy GPU, PyTorch's first replay can race with its capture and repeat the generator's very first draw.
    torch.rand(1, device=device)
    outs = []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        out, _, _, _, d_v = with_gradients(compiled, q, k, v, dropout=0.25)
        # The squared output is of degree 2 in v, so this holds only if both passes drop the same elements.
        assert (d_v.double() * v).sum().item() == pytest.approx(2 * out.double().square().sum().item(), rel=0.005)
        assert not any(out.equal(earlier) for earlier in outs)
        outs.append(out)


def test_the_first_call_may_be_a_compiled_one():
    script = """
import onchip, torch
q = torch.randn(1, 8, 2, 16, requires_grad=True)
compiled = torch.compile(lambda q: onchip.attention(q, q, q, causal=True), fullgraph=True, backend="aot_eager")
out = compiled(q)
out.sum().backward()
print(out.equal(onchip.attention(q, q, q, causal=True)), q.grad.isfinite().all().item())
"""
    assert run_python("-c", script).split() == ["True", "True"]


def test_dispatch_modes_see_the_operator():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    q, k, v, _ = Problem(10).make("cpu")
    with Recorder():
        onchip.attention(q, k, v)
    assert seen == [ops.attention]
