"""torch.vmap and torch.func, against a loop over the samples with plain autograd. In float32 on the CPU."""

import pytest
import torch
from torch.func import functionalize, grad, jacrev, vmap
from torch.testing import assert_close

import onchip
from problems import randn

SAMPLES, BATCH, Q_LEN, KV_LEN, HEADS, KV_HEADS, DIM = 3, 2, 9, 12, 4, 2, 16
SHAPES = {
    "q": (BATCH, Q_LEN, HEADS, DIM),
    "k": (BATCH, KV_LEN, KV_HEADS, DIM),
    "v": (BATCH, KV_LEN, KV_HEADS, DIM),
}
PACKED = {"q": (18, HEADS, DIM), "k": (24, KV_HEADS, DIM), "v": (24, KV_HEADS, DIM)}
OFFSETS = {"cu_seqlens_q": torch.tensor([0, 5, 18]), "cu_seqlens_k": torch.tensor([0, 14, 24])}

# More tensors by their shapes, the names of those that are mapped, and options.
CALLS = {
    "all mapped": ({}, "q k v", {"causal": True}),
    "shared keys": ({}, "q", {}),
    "shared queries": ({}, "k v", {"window": (3, 1)}),
    "shared sinks": ({"sinks": (HEADS,)}, "q k v", {}),
    "mapped sinks": ({"sinks": (HEADS,)}, "sinks", {}),
    "shared slopes": ({"alibi_slopes": (BATCH, HEADS)}, "q", {}),
    "mapped slopes": ({"alibi_slopes": (HEADS,)}, "q alibi_slopes", {}),
    "shared bias": ({"bias": (HEADS, Q_LEN, KV_LEN)}, "q k v", {}),
    "shared bias of each sequence": ({"bias": (BATCH, 1, Q_LEN, KV_LEN)}, "q", {}),
    "mapped bias": ({"bias": (Q_LEN, KV_LEN)}, "q bias", {}),
    "mapped bias of each sequence": ({"bias": (BATCH, HEADS, 1, KV_LEN)}, "bias", {}),
    "shared mask": ({"mask": (BATCH, 1, 1, KV_LEN)}, "q", {}),
    "mapped mask": ({"mask": (Q_LEN, KV_LEN)}, "mask", {}),
    "mapped indices": ({"indices": (BATCH, Q_LEN, 1, 4)}, "q indices", {}),
    "dropout": ({}, "q k v", {"dropout": 0.3, "dropout_seed": 5}),
    "packed": (PACKED, "q v", OFFSETS),
}


def drawn(name, *shape):
    tensor = randn(*shape, seed=sum(name.encode()), dtype=torch.float32)
    if name == "indices":
        return (100 * tensor).int() % KV_LEN
    return tensor > -0.5 if name == "mask" else tensor


def samples(call):
    """The tensors for vmap, where the samples lie, and the tensors of each sample."""
    more, mapped, _ = CALLS[call]
    shapes, mapped = SHAPES | more, mapped.split()
    dims = {name: 1 if name in mapped else None for name in shapes}
    tensors = {
        name: drawn(name, SAMPLES, *shape).movedim(0, 1) if name in mapped else drawn(name, *shape)
        for name, shape in shapes.items()
    }
    each = [{name: x.select(1, index) if name in mapped else x for name, x in tensors.items()} for index in range(3)]
    return tensors, dims, each


def loss(results):
    out, lse = results
    return out.sin().sum() + lse.cos().sum()


def stacked(results):
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize("call", CALLS)
def test_vmap(call):
    def attend(tensors):
        return onchip.attention(**tensors, **CALLS[call][2], return_lse=True)

    tensors, dims, each = samples(call)
    assert_close(list(vmap(attend, (dims,))(tensors)), stacked(map(attend, each)))


@pytest.mark.parametrize("call", CALLS)
def test_gradients_of_each_sample(call):
    def apart(tensors):
        leaves = {name: x for name, x in tensors.items() if name in ("q", "k", "v", "sinks", "bias")}
        return leaves, {name: x for name, x in tensors.items() if name not in leaves}

    def function(leaves, others):
        return loss(onchip.attention(**leaves, **others, **CALLS[call][2], return_lse=True))

    def by_autograd(leaves, others):
        leaves = {name: x.clone().requires_grad_() for name, x in leaves.items()}
        return torch.autograd.grad(function(leaves, others), list(leaves.values()))

    tensors, dims, each = samples(call)
    found = vmap(grad(function), apart(dims))(*apart(tensors))
    assert_close(list(found.values()), stacked(by_autograd(*apart(sample)) for sample in each))


def operands():
    return [drawn(name, *shape) for name, shape in SHAPES.items()]


def test_autograd_through_vmap():
    q, (_, k, v) = drawn("q", SAMPLES, *SHAPES["q"]), operands()
    leaves = [q.requires_grad_(), k.requires_grad_()]
    found = torch.autograd.grad(vmap(lambda q: onchip.attention(q, k, v))(q).sin().sum(), leaves)
    assert_close(found, torch.autograd.grad(sum(onchip.attention(one, k, v).sin().sum() for one in q), leaves))


def test_a_jacobian():
    def function(q):
        return onchip.attention(q, k, v, causal=True)[0, -1, 0]

    q, k, v = operands()
    assert_close(jacrev(function)(q), torch.autograd.functional.jacobian(function, q))


def test_merged_parts():
    def whole(q):
        return loss(onchip.attention(q, k, v, return_lse=True))

    def merged(q):
        parts = [onchip.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(5), slice(5, None))]
        return loss(onchip.merge(*zip(*parts, strict=True)))

    q, (_, k, v) = drawn("q", SAMPLES, *SHAPES["q"]), operands()
    assert_close(vmap(grad(merged))(q), vmap(grad(whole))(q))


def test_prepared_masks():
    masks, (q, k, v) = drawn("mask", SAMPLES, BATCH, 1, Q_LEN, KV_LEN), operands()
    found = vmap(lambda mask: onchip.attention(q, k, v, mask=onchip.prepare_mask(mask)))(masks)
    assert_close(found, torch.stack([onchip.attention(q, k, v, mask=mask) for mask in masks]))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_drawn_dropout_follows_randomness(randomness):
    q, k, v = operands()
    first, second = vmap(lambda q: onchip.attention(q, k, v, dropout=0.5), randomness=randomness)(torch.stack([q, q]))
    assert first.equal(second) == (randomness == "same")


def test_compiled_vmap():
    q, (_, k, v) = drawn("q", SAMPLES, *SHAPES["q"]), operands()
    function = vmap(lambda q: onchip.attention(q, k, v, causal=True))
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(q), function(q))


def test_functionalize():
    assert functionalize(onchip.attention)(*operands()).equal(onchip.attention(*operands()))


def test_a_wrong_batch_is_named_as_the_caller_gave_it():
    q, k, v = operands()
    with pytest.raises(ValueError, match=r"k has shape \[1, 12, 2, 16\]"):
        vmap(lambda q: onchip.attention(q, k[:1], v[:1]))(torch.stack([q, q]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_has_no_gradient_is_refused():
    q, k, v = operands()
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad(lambda q: grad(lambda q: onchip.attention(q, k, v).sum())(q).sum())(q)
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        grad(lambda slopes: vmap(lambda s: onchip.attention(q, k, v, alibi_slopes=s))(slopes).sum())(torch.ones(2, 4))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: onchip.attention(q, k, v), (q,), (q,))
    with pytest.raises(ValueError, match="8-bit attention has no backward"):
        grad(lambda q: vmap(lambda q: onchip.attention(q, k, v, precision="fp8"))(q).sum())(q[None])
