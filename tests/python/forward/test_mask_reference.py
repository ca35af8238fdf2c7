"""Masks and biases against float64, from the simplest case to the hardest.

A test checks the forward pass first, then the gradients. Options are mixed sparingly: each mix costs GPU compiles.
"""

import itertools

import pytest
import torch

import masks
import onchip
from catalogue import each
from checks import assert_same_bits, check_backward, check_forward, gradients
from masks import blocks, full_shape, random_bias, scattered
from problems import Problem, randn

SEVERAL_TILES = Problem(300, 530, batch=1, heads=2, kv_heads=1)
BROADCASTS = ["".join(sides) for sides in itertools.product("b1", "h1", "q1", "k1")]


def check(q, k, v, **options):
    check_forward(q, k, v, **options)
    return check_backward(q, k, v, **options)


def operands(kind, shape, device):
    found = {"mask": blocks(shape).to(device)} if "mask" in kind else {}
    return found | ({"bias": random_bias(shape, device)} if "bias" in kind else {})


def broadcast_shape(sides, q, k):
    return [1 if side == "1" else length for side, length in zip(sides, full_shape(q, k), strict=True)]


@pytest.mark.parametrize("passes", [check_forward, check_backward], ids=["forward", "backward"])
@pytest.mark.parametrize("kind", ["all_true", "scattered", "zero_bias", "bias"])
def test_one_tile(kind, passes, device):
    q, k, v, _ = Problem(64, batch=1, heads=1, kv_heads=1).make(device)
    shape = full_shape(q, k)
    name, operand = {
        "all_true": ("mask", torch.ones(shape, dtype=torch.bool)),
        "scattered": ("mask", scattered(shape)),
        "zero_bias": ("bias", torch.zeros(shape, dtype=q.dtype)),
        "bias": ("bias", random_bias(shape)),
    }[kind]
    passes(q, k, v, **{name: operand.to(device)})


@pytest.mark.parametrize(
    "pattern",
    [
        masks.one_key_a_row,
        masks.all_but_one,
        scattered,
        pytest.param(blocks, marks=pytest.mark.small),
        masks.documents,
    ],
)
def test_mask_patterns(pattern, device):
    q, k, v, _ = SEVERAL_TILES.make(device)
    check(q, k, v, mask=pattern(full_shape(q, k)).to(device))


@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.small), torch.float32], ids=str)
@pytest.mark.parametrize("kv_len", [384, 331])
def test_bias_and_its_gradient(kv_len, dtype, device):
    q, k, v, _ = Problem(150, kv_len, batch=1, heads=2, kv_heads=1).make(device)
    check(q, k, v, bias=random_bias(full_shape(q, k), device, dtype))


def test_the_bias_alone_requires_a_gradient(device):
    q, k, v, _ = Problem(70, 140).make(device)
    check_backward(q, k, v, bias=random_bias(full_shape(q, k), device), wanted=("bias",), through=("out", "lse"))


@pytest.mark.parametrize("sides", ["bhqk", "11qk", pytest.param("b11k", marks=pytest.mark.small)])
def test_a_prepared_mask_gives_the_same_bits(sides, device):
    q, k, v, _ = Problem(270, 300, heads=2, kv_heads=1).make(device)
    mask = blocks(broadcast_shape(sides, q, k), side=128).to(device)
    prepared = onchip.prepare_mask(mask)

    def results(mask):
        options = {"mask": mask, "return_lse": True, "deterministic": True}
        out, lse = onchip.attention(q, k, v, **options)
        return {"out": out, "lse": lse} | gradients(onchip.attention, q, k, v, {"out": q}, **options)

    expected = results(mask)
    mask.logical_not_()
    for name, actual in results(prepared).items():
        assert_same_bits(actual, expected[name], name)


@pytest.mark.parametrize("sides", BROADCASTS)
@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_broadcast(kind, sides, device):
    # The sum over a bias's broadcast sides must cross tiles on the GPU.
    q, k, v, _ = Problem(*((140, 270) if device == "cuda" else (20, 35)), heads=4, kv_heads=2).make(device)
    shape = broadcast_shape(sides, q, k)
    if kind == "bias" and sides.endswith("1"):
        # A bias that is the same for all keys moves only the LSE, so only the LSE gives it a gradient.
        options = {"bias": random_bias(shape, device)}
        check_forward(q, k, v, **options)
        check_backward(q, k, v, through=("lse",), **options)
    else:
        check(q, k, v, **{kind: (scattered if kind == "mask" else random_bias)(shape).to(device)})


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_leading_sides_may_be_left_out(rank, device):
    q, k, v, _ = Problem(20, 35).make(device)
    shape = full_shape(q, k)[-rank:]
    check(q, k, v, mask=scattered(shape).to(device), bias=random_bias(shape, device))


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (1, 129), (129, 1), (63, 65), (127, 255), (257, 33)])
def test_odd_lengths(q_len, kv_len, kind, device):
    q, k, v, _ = Problem(q_len, kv_len, heads=2, kv_heads=1).make(device)
    check(q, k, v, **{kind: (scattered if kind == "mask" else random_bias)(full_shape(q, k)).to(device)})


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("layout", masks.LAYOUTS)
def test_strides(layout, kind, device):
    q, k, v, _ = Problem(70, 141, batch=1, heads=2, kv_heads=1).make(device)
    operand = (scattered if kind == "mask" else random_bias)(full_shape(q, k)).to(device)
    check(q, k, v, **{kind: masks.LAYOUTS[layout](operand)})


@pytest.mark.parametrize("kind", ["mask", "bias"])
@each(
    [
        Problem(270, 300, batch=1, heads=2, kv_heads=2, causal=True),
        Problem(300, 140, batch=1, heads=2, kv_heads=1, causal=True),
        Problem(270, 400, batch=1, heads=2, kv_heads=1, window=(130, 20)),
        Problem(40, 300, batch=1, heads=12, kv_heads=2, sinks=True, scale=0.2),
        Problem(270, 300, batch=1, heads=2, kv_heads=1, dim=64),
    ]
)
def test_options(problem, kind, device):
    q, k, v, options = problem.make(device)
    check(q, k, v, **options, **operands(kind, full_shape(q, k), device))


@each(
    [
        Problem(270, 300, batch=1, heads=2, kv_heads=1, small=True),
        Problem(140, 300, batch=1, heads=2, kv_heads=1, dim=64, causal=True, softcap=2.0, alibi="head", peak=3.0),
        Problem(140, 300, batch=1, heads=2, kv_heads=1, dim=64, dropout=0.25),
        Problem(140, 300, batch=1, heads=2, kv_heads=1, dim=256),
        Problem(140, 300, batch=1, heads=2, kv_heads=1, dim=192, v_dim=128, causal=True, dtype=torch.float16),
    ]
)
def test_mask_and_bias_together(problem, device):
    q, k, v, options = problem.make(device)
    shape = full_shape(q, k)
    check(q, k, v, **options, mask=blocks(shape).to(device), bias=random_bias(shape, device, q.dtype))


@pytest.mark.parametrize("causal", [False, True])
def test_padding_on_either_side(causal, device):
    q, k, v, _ = Problem(280, batch=3, heads=1, kv_heads=1).make(device)
    keys = torch.arange(280, device=device)
    check(q, k, v, mask=torch.stack([keys >= 140, keys < 100, keys >= 0])[:, None, None], causal=causal)


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize(("q_len", "sides"), [(1, "b11k"), (3, "bhqk")])
def test_few_rows_and_many_keys(q_len, sides, kind, device):
    """The keys are split among multiprocessors, and some splits keep nothing."""
    q, k, v, _ = Problem(q_len, 9_000 if device == "cuda" else 2_100, batch=1, heads=4, kv_heads=1).make(device)
    mask = blocks(broadcast_shape(sides, q, k), side=k.shape[1] // 4).to(device)
    check(
        q,
        k,
        v,
        **({"mask": mask} if kind == "mask" else {"bias": masks.as_bias(mask) + random_bias(mask.shape, device)}),
    )


@pytest.mark.parametrize(
    ("kind", "sides"), [("mask", "bhqk"), ("mask,bias", "bhqk"), ("bias", "11qk"), ("bias", "b11k")]
)
def test_deterministic_gradients_have_the_same_bits(kind, sides, device):
    q, k, v, _ = Problem(800 if device == "cuda" else 70, heads=4, kv_heads=2).make(device)
    options = operands(kind, broadcast_shape(sides, q, k), device) | {"deterministic": True}
    d_out = randn(*q.shape, seed=0, device=device)
    first = check_backward(q, k, v, d_out=d_out, **options)
    for _ in range(3):
        for name, again in gradients(
            onchip.attention, q, k, v, {"out": d_out}, first, return_lse=True, **options
        ).items():
            assert_same_bits(again, first[name], f"d_{name}")


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "causal"), [("mask", False), ("mask", True), ("bias", False), ("mask,bias", False)])
def test_many_tiles(kind, causal):
    """Each multiprocessor takes several tiles of work, with different numbers of key tiles."""
    q, k, v, _ = Problem(1_500, 1_700, batch=3, heads=12, kv_heads=4).make("cuda")
    check(q, k, v, causal=causal, **operands(kind, (3, 1, 1_500, 1_700), "cuda"))
