"""Randomly generated functions. Wrong bounds would skip a tile that holds a key, or keep one that is hidden."""

import os
import random

import pytest
import torch

import onchip
from functions import check, dense_mask, operands, table

SEED = int(os.environ.get("ONCHIP_TEST_SEED", "0"))
EFFORT = float(os.environ.get("ONCHIP_TEST_EFFORT", "1"))
INTEGER_LEAVES = ["b", "h", "i", "i", "j", "j", "(i - j)", "(i + {n})", "(j - {n})", "ids[b, i]", "ids[b, j]"]
# Each rule is an expression with holes: a smaller {Integer}, {Bool} or {Real}, a number {n}, or a divisor {d}.
RULES = {
    "I": """({I} + {I}); ({I} - {I}); ({I} * {I}); ({I} * {d}); ({I} * 2**61); ({I} // {d}); ({I} % {d}); (-{I});
        (~{I}); ({I} // (h + 1)); ({I} % (j + 1)); ({I} // (-1 - i)); {I}.abs(); ({I} >> 5); ({I} << h);
        ({I} & {I}); ({I} | {I}); ({I} ^ {I}); torch.minimum({I}, {I}); torch.maximum({I}, {I});
        torch.where({B}, {I}, {I}); {B}.long(); ({I} ** 3); ids[-1, {I}.clamp(-400, 399)]; ids[b, {I} % 400];
        grid[{I} % 5, ({I} // 64).clamp(-6, 5)]; wide[i, j]""",
    "B": """({I} < {I}); ({I} <= {I}); ({I} > {n}); ({I} <= {n}); ({I} == {I}); ({I} != {I}); {I}.bool();
        ({B} & {B}); ({B} | {B}); ({B} ^ {B}); (~{B}); torch.where({B}, {B}, {B}); flags[i // 64, j // 64];
        ((i - j) * 0.5 < {n})""",
    "R": """({R} + {R}); ({R} - {R}); ({R} * {R}.tanh()); ({R} / (1 + {R} ** 2)); {R}.sin(); {R}.cos(); {R}.erf();
        {R}.sigmoid(); {R}.tanh().exp(); (1 + {R} ** 2).log(); (1 + {R} ** 2).sqrt(); (2 ** {R}.sin());
        ({R} * {d} / 64); torch.where({B}, {R}, {R}); weights[h, {I} % 50]; ({I} % 7 / 4)""",
}
LEAVES = {
    "I": INTEGER_LEAVES,
    "B": ["(i >= j)", "(j < {n})", "(i < {n})"],
    "R": ["s", "s", "gain", "weights[h, j % 50]"],
}


def expression(rng, kind, depth):
    rule = rng.choice(LEAVES[kind] if depth == 0 or rng.random() < 0.1 else RULES[kind].split(";")).strip()
    first, *holes = rule.split("{")
    numbers = {"n": lambda: rng.randint(-50, 350), "d": lambda: rng.choice([-70, -3, 2, 48, 129])}
    filled = [f"({numbers[x[0]]()})" if x[0] in numbers else expression(rng, x[0], depth - 1) for x in holes]
    return first + "".join(value + hole[2:] for value, hole in zip(filled, holes, strict=True))


@pytest.fixture(scope="module")
def captured():
    return {
        "torch": torch,
        "ids": (table(2, 400).detach() > 2).cumsum(1),
        "grid": (table(6, 5).detach() * 3).long().T,
        "wide": (torch.arange(400) // 150).expand(400, 400),
        "flags": table(7, 7).detach() > -0.5,
        "weights": table(4, 50),
        "gain": table(),
    }


@pytest.mark.parametrize("part", range(4))
def test_masks_keep_exactly_their_pairs(part, captured):
    rng = random.Random(f"masks {SEED} {part}")
    sizes = batch, heads, q_len, kv_len = 2, 2, 200, 330
    q, k = torch.zeros(batch, q_len, heads, 1), torch.zeros(batch, kv_len, 1 + part % 2, 1)
    for _ in range(round(40 * EFFORT)):
        source = "lambda b, h, i, j: " + expression(rng, "B", rng.randint(1, 3))
        function = eval(source, captured)
        dense = dense_mask(function, *sizes)
        prepared = onchip.prepare_mask(function, q_len, kv_len, batch=batch, heads=heads)
        for mask in ({"mask_mod": function}, {"mask": prepared}):
            kept = onchip.attention(q, k, k, return_lse=True, **mask)[1].exp().round()
            assert torch.equal(kept.long(), dense.sum(-1)), source
        for row, key in ((0, 0), (1, 2)):
            tile = dense[..., row * 128 : row * 128 + 128, key * 128 : key * 128 + 128].flatten(2)
            assert (prepared._any_kept[..., row, key] == tile.any(-1)).all(), source
            assert (prepared._all_kept[..., row, key] == tile.all(-1)).all(), source


@pytest.mark.parametrize("part", range(4))
def test_outputs_and_gradients(part, captured):
    rng = random.Random(f"scores {SEED} {part}")
    for _ in range(round(12 * EFFORT)):
        sources = f"lambda s, b, h, i, j: {expression(rng, 'R', 3)}", f"lambda b, h, i, j: {expression(rng, 'B', 1)}"
        print(*sources, sep="\n")
        qkv = operands(2, rng.randint(1, 70), rng.randint(1, 130), 4, rng.choice([1, 4]), 8)
        check(qkv, *(eval(source, captured) for source in sources), [captured["weights"], captured["gain"]], 2e-4)
