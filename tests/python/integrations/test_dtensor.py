"""DTensors in real processes, against the call on whole tensors. Functions that take `group` first run on each rank."""

import warnings

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import scaled_dot_product_attention as pytorchs
from torch.testing import assert_close

import onchip
from problems import randn
from ranks import World

RANKS = 4
BATCH, TOKENS, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()

# The placements on a mesh of 4 or of 2 x 2, the batch size, and the heads of Q and of K.
SPLITS = {
    "batch": ((BATCH,), 4, 4, 2),
    "uneven batch": ((BATCH,), 3, 4, 2),
    "heads": ((HEADS,), 2, 8, 4),
    "fewer KV heads than ranks": ((HEADS,), 2, 8, 2),
    "KV heads that do not divide": ((HEADS,), 2, 12, 6),
    "heads that do not divide": ((HEADS,), 2, 6, 3),
    "batch and heads": ((BATCH, HEADS), 2, 4, 1),
    "heads twice": ((HEADS, HEADS), 2, 8, 2),
    "tokens": ((TOKENS, HEADS), 2, 4, 2),
    "replicas": ((WHOLE, BATCH), 2, 4, 2),
}
_meshes = {}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with World(RANKS, tmp_path_factory.mktemp("world")) as world:
        yield world


def spread(tensor, placements):
    rank = len(placements)
    if rank not in _meshes:
        _meshes[rank] = init_device_mesh("cpu", (RANKS,) if rank == 1 else (2, 2))
    return distribute_tensor(tensor, _meshes[rank], placements)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def operands(batch, heads, kv_heads):
    shapes = {"q": (batch, 10, heads, 16), "k": (batch, 12, kv_heads, 16), "v": (batch, 12, kv_heads, 8)}
    shapes |= {"sinks": (heads,), "bias": (heads, 10, 12)}
    return {name: randn(*shape, seed=seed, dtype=torch.float32) for seed, (name, shape) in enumerate(shapes.items())}


def both_passes(group, placements, tensors, **options):
    """Sinks stay a plain tensor, and the bias is replicated."""
    of = {"q": placements, "k": placements, "v": placements, "bias": placements and [WHOLE] * len(placements)}
    leaves = {
        name: (spread(x, of[name]) if of.get(name) else x.clone()).requires_grad_() for name, x in tensors.items()
    }
    out, lse = onchip.attention(**leaves, **options, return_lse=True)
    assert isinstance(out, DTensor) == bool(placements)
    out, lse = (x.full_tensor() if placements else x for x in (out, lse))
    (out.sin().sum() + lse.cos().sum()).backward()
    return {"out": whole(out), "lse": whole(lse)} | {name: whole(leaf.grad) for name, leaf in leaves.items()}


@pytest.mark.parametrize("split", SPLITS)
def test_both_passes(split, world):
    placements, batch, heads, kv_heads = SPLITS[split]
    tensors = operands(batch, heads, kv_heads)
    options = {"causal": True, "alibi_slopes": torch.rand(batch, heads), "mask": torch.rand(batch, 1, 1, 12) > 0.2}
    for found in world.results(RANKS, both_passes, placements, tensors, **options):
        assert_close(found, both_passes(None, None, tensors, **options), atol=3e-5, rtol=1e-5)


def test_a_packed_batch_by_heads(world):
    tensors = {name: x.flatten(0, 1) for name, x in operands(2, 8, 4).items() if name in "qkv"}
    options = {"cu_seqlens_q": torch.tensor([0, 3, 20]), "cu_seqlens_k": torch.tensor([0, 9, 24])}
    found, *_ = world.results(RANKS, both_passes, (Shard(1),), tensors, **options)
    assert_close(found, both_passes(None, None, tensors, **options))


def under_the_override(group, q):
    q = spread(q, (Shard(0), Shard(1))).requires_grad_()
    with onchip.override_sdpa(), CommDebugMode() as messages, warnings.catch_warnings():
        warnings.filterwarnings("error", "onchip")
        out = pytorchs(q, q, q, is_causal=True)
        out.backward(out.detach())
    return whole(out), whole(q.grad), out.placements, messages.get_total_counts()


def test_the_override_serves_shards_without_communication(world):
    q = randn(2, 4, 10, 16, seed=0, dtype=torch.float32)
    (out, d_q, placements, messages), *_ = world.results(RANKS, under_the_override, q)
    expected = onchip.scaled_dot_product_attention(q.requires_grad_(), q, q, is_causal=True)
    assert out.equal(expected)
    assert_close(d_q, torch.autograd.grad(expected, q, expected)[0])
    assert (placements, messages) == ((Shard(0), Shard(1)), 0)


def compiled(group, q):
    q = spread(q, (BATCH, HEADS)).requires_grad_()
    out = torch.compile(lambda q: onchip.attention(q, q, q, causal=True), fullgraph=True, backend="aot_eager")(q)
    out.backward(out.detach())
    return whole(out), whole(q.grad)


def test_compiled(world):
    q = randn(2, 10, 4, 16, seed=0, dtype=torch.float32)
    found, *_ = world.results(RANKS, compiled, q)
    expected = onchip.attention(q.requires_grad_(), q, q, causal=True)
    assert_close(found, (expected, *torch.autograd.grad(expected, q, expected)))


def with_dropout(group, seed):
    torch.manual_seed(torch.distributed.get_rank())
    q = spread(randn(1, 10, 1, 16, seed=0).repeat(2, 1, 1, 1), (WHOLE, BATCH))
    return onchip.attention(q, q, q, dropout=0.5, dropout_seed=seed).to_local()


@pytest.mark.parametrize("seed", [None, 7])
def test_shards_drop_other_elements_and_replicas_the_same(seed, world):
    first, second, replica_of_first, replica_of_second = world.results(RANKS, with_dropout, seed)
    assert not first.equal(second)
    assert first.equal(replica_of_first)
    assert second.equal(replica_of_second)


def mistaken(group, mistake):
    plain = torch.zeros(4, 6, 4, 16)
    q = spread(plain, (HEADS,))
    return {
        "one shard's sinks": lambda: onchip.attention(q, q, q, sinks=torch.zeros(1)),
        "plain q": lambda: onchip.attention(plain, q, q),
        "out": lambda: onchip.attention(q, q, q, out=q),
        "prepared mask": lambda: onchip.attention(q, q, q, mask=onchip.prepare_mask(torch.ones(4, 6, 6).bool())),
    }[mistake]()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ("one shard's sinks", ValueError, r"sinks has shape \[1\].*expected 4"),
        ("plain q", TypeError, "make q a DTensor"),
        ("out", NotImplementedError, "out="),
        ("prepared mask", NotImplementedError, "prepared mask"),
    ],
)
def test_mistakes_are_named(mistake, error, message, world):
    with pytest.raises(error, match=message):
        world.results(RANKS, mistaken, mistake)
