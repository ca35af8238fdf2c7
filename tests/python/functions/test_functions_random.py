"""Randomly generated functions. Wrong bounds would skip a tile that holds a key, or keep one that is hidden."""

import functools
import math
import os
import random
import re

import torch

import onchip
from functions import check, dense_mask, each_on, operands, table

SEED = int(os.environ.get("ONCHIP_TEST_SEED", "0"))
EFFORT = float(os.environ.get("ONCHIP_TEST_EFFORT", "1"))
# The CPU draws many functions in each of a few tests. A GPU compiles each function, so there each has its own test.
each_part = each_on("part", cpu=range(4), gpu=range(math.ceil(14 * EFFORT)))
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


@functools.cache
def captured(device):
    return {
        "torch": torch,
        "ids": (table(device, 2, 400).detach() > 2).cumsum(1),
        "grid": (table(device, 6, 5).detach() * 3).long().T,
        "wide": (torch.arange(400, device=device) // 150).expand(400, 400),
        "flags": table(device, 7, 7).detach() > -0.5,
        "weights": table(device, 4, 50),
        "gain": table(device),
    }


def drawn_mask(rng, device, sizes):
    """A GPU's few draws are not spent on masks that keep almost all or almost nothing."""
    while True:
        source = "lambda b, h, i, j: " + expression(rng, "B", rng.randint(1, 3) if device == "cpu" else 3)
        dense = dense_mask("cpu", eval(source, captured("cpu")), *sizes)
        if device == "cpu" or 0.05 < dense.float().mean() < 0.95:
            return source, dense.to(device)


def drawn_score(rng, device):
    """Nor on functions that ignore the score or learn nothing."""
    while True:
        body = expression(rng, "R", 3)
        if device == "cpu" or (re.search(r"\bs\b", body) and re.search("weights|gain", body)):
            return f"lambda s, b, h, i, j: {body}"


@each_part
def test_masks_keep_exactly_their_pairs(part, device):
    rng = random.Random(f"masks {SEED} {part}")
    sizes = batch, heads, q_len, kv_len = 2, 2, 200, 330
    dim = 1 if device == "cpu" else (64, 128)[part // 2 % 2]
    q, k, _ = (torch.zeros_like(x) for x in operands(device, batch, q_len, kv_len, heads, 1 + part % 2, dim))
    for _ in range(round(40 * EFFORT) if device == "cpu" else 1):
        source, dense = drawn_mask(rng, device, sizes)
        function = eval(source, captured(device))
        masks = [{"mask_mod": function}]
        if device == "cpu" or part % 3 == 0:
            prepared = onchip.prepare_mask(function, q_len, kv_len, batch=batch, heads=heads, device=device)
            masks.append({"mask": prepared})
            for row, key in ((0, 0), (1, 2)):
                tile = dense[..., row * 128 : row * 128 + 128, key * 128 : key * 128 + 128].flatten(2)
                assert (prepared._any_kept[..., row, key] == tile.any(-1)).all(), source
                assert (prepared._all_kept[..., row, key] == tile.all(-1)).all(), source
        for mask in masks:
            kept = onchip.attention(q, k, k, return_lse=True, **mask)[1].exp().round()
            assert torch.equal(kept.long(), dense.sum(-1)), source


@each_part
def test_outputs_and_gradients(part, device):
    rng, names = random.Random(f"scores {SEED} {part}"), captured(device)
    most_rows, most_keys, dim = (70, 130, 8) if device == "cpu" else (400, 400, (64, 128)[part % 2])
    for _ in range(round(12 * EFFORT) if device == "cpu" else 1):
        q_len, kv_len = rng.randint(1, most_rows), rng.randint(1, most_keys)
        sources = drawn_score(rng, device), drawn_mask(rng, device, (2, 4, q_len, kv_len))[0]
        print(*sources, sep="\n")
        qkv = operands(device, 2, q_len, kv_len, 4, rng.choice([1, 4]), dim)
        functions = (eval(source, names) for source in sources)
        check(qkv, *functions, [names["weights"], names["gain"]], tolerance=2e-4, slack=0.02)
