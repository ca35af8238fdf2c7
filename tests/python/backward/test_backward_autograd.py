"""How gradients fit in with the rest of PyTorch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import onchip
import reference
from checks import assert_gradients, assert_same_bits, gradients
from onchip.compat.fa3 import flash_attn_func
from problems import Problem, randn, random_parts


def leaves(problem, device):
    return [tensor.requires_grad_() for tensor in problem.make(device)[:3]]


def test_gradients_flow_through_merge(device):
    def in_two_blocks(q, k, v):
        # The first 100 rows see no key of the second block.
        first = onchip.attention(q, k[:, :200], v[:, :200], window=(None, 100), return_lse=True)
        second = onchip.attention(q, k[:, 200:], v[:, 200:], causal=True, return_lse=True)
        return onchip.merge(*zip(first, second, strict=True))

    q, k, v, _ = Problem(200, 300).make(device)
    seeds = {"out": randn(*q.shape, seed=0, device=device), "lse": randn(2, 4, 200, seed=1, device=device)}
    assert_gradients(gradients(in_two_blocks, q, k, v, seeds), q, k, v, seeds, causal=True)


@pytest.mark.parametrize("shape", [(2, 9, 3, 16), (9, 3, 16)], ids=str)
@pytest.mark.parametrize("count", [1, 3, 35])
def test_merge_gradients(count, shape, device):
    outs, lses = (tensor.requires_grad_() for tensor in random_parts(count, device, shape, torch.float32))
    seeds = [tensor.detach()[0].flip(-1) for tensor in (outs, lses)]
    actual = torch.autograd.grad(onchip.merge(outs, lses), (outs, lses), seeds)
    exact = torch.autograd.grad(reference.merge(outs, lses), (outs, lses), [seed.double() for seed in seeds])
    torch.testing.assert_close(actual, exact, atol=1e-4, rtol=1e-4)


def test_merge_gives_no_gradient_to_rows_without_keys(device):
    outs, lses = random_parts(2, device)
    outs[:, :, :5], lses[..., :5] = 0, -torch.inf
    out, lse = onchip.merge(outs.requires_grad_(), lses.requires_grad_())
    (out.sum() + lse.sum()).backward()
    assert not outs.grad[:, :, :5].any()
    assert not lses.grad[..., :5].any()
    assert lses.grad.isfinite().all()


def test_sinks_keep_their_type(device):
    q, k, v, options = Problem(causal=True, sinks=True).make(device)
    narrow = torch.nn.Parameter(options["sinks"].bfloat16())
    wide = narrow.detach().float().requires_grad_()
    for sinks in (narrow, wide):
        onchip.attention(q, k, v, causal=True, sinks=sinks, deterministic=True).sum().backward()
    assert_same_bits(narrow.grad, wide.grad.bfloat16())


def test_flash_attention_interface_has_gradients(device):
    q, k, v, _ = Problem().make(device)
    found = gradients(flash_attn_func, q, k, v, {"out": q}, causal=True, return_attn_probs=True)
    assert_gradients(found, q, k, v, {"out": q}, causal=True)


def test_autocast(device):
    q, k, v = leaves(Problem(dtype=torch.float32), device)
    with torch.autocast(device, torch.bfloat16):
        out, lse = onchip.attention(q, k.bfloat16(), v, return_lse=True)
        with torch.no_grad():
            assert_same_bits(onchip.attention(q, k, v), out)
    assert_same_bits(out, onchip.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    out.sum().backward()
    assert (lse.dtype, q.grad.dtype) == (torch.float32, torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_elements_again(reentrant, device):
    def layer(q, k, v):
        return onchip.attention(q, k, v, dropout=0.25, deterministic=True)

    found = []
    for run in (layer, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=reentrant)):
        inputs = leaves(Problem(), device)
        torch.manual_seed(0)
        run(*inputs).square().sum().backward()
        found.append([tensor.grad for tensor in inputs])
    for plain, checkpointed in zip(*found, strict=True):
        assert_same_bits(checkpointed, plain)


@pytest.mark.gpu
def test_a_graphed_training_step_draws_a_new_mask_at_each_replay():
    q, k, v, _ = Problem().make("cuda")

    def step():
        inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        out = onchip.attention(*inputs, dropout=0.25, deterministic=True)
        return out.detach(), *torch.autograd.grad(out, inputs, q)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    torch.manual_seed(0)
    expected = [step(), step()]
    assert not expected[0][0].equal(expected[1][0])
    torch.manual_seed(0)
    for eager_results in expected:
        graph.replay()
        for replayed, eager in zip(results, eager_results, strict=True):
            assert_same_bits(replayed, eager)


def test_no_graph_is_recorded_when_none_is_wanted(device):
    q, k, v = leaves(Problem(10), device)
    expected = onchip.attention(q, k, v)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            out = onchip.attention(q, k, v, out=torch.empty_like(q))
        assert not out.requires_grad
        assert_same_bits(out, expected)


def test_overwriting_a_saved_tensor_is_noticed(device):
    q, k, v, _ = Problem(10).make(device)
    saved, weight = torch.zeros_like(q), torch.ones_like(q, requires_grad=True)
    loss = (saved * weight).sum()
    onchip.attention(q, k, v, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["k", "out", "mask"])
def test_overwriting_what_attention_saved_is_noticed(name, device):
    q, k, v, _ = Problem(10).make(device)
    mask = torch.ones(10, 10, dtype=torch.bool, device=device)
    out = onchip.attention(q.requires_grad_(), k, v, mask=mask)
    {"k": k, "out": out.detach(), "mask": mask}[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_tensor_that_has_outlived_a_transform(device):
    q, k, v = leaves(Problem(10), device)
    kept = []
    torch.func.grad(lambda x: kept.append(2 * x) or x.sum())(q)
    outs = [onchip.attention(query, k, v) for query in (kept[0], 2 * q)]
    assert_same_bits(*(torch.autograd.grad(out, q, out)[0] for out in outs))


def test_what_has_no_derivative_says_so(device):
    q, k, v = leaves(Problem(10), device)
    (d_q,) = torch.autograd.grad(onchip.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        d_q.sum().backward()
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        onchip.attention(q, k, v, alibi_slopes=torch.ones(4, device=device, requires_grad=True))
    with pytest.raises(ValueError, match="out="):
        onchip.attention(q, k, v, out=torch.empty_like(q))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_is_refused():
    q, k, v, _ = Problem(10).make("cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        onchip.attention(forward_ad.make_dual(q.clone(), q.clone()), k, v)
