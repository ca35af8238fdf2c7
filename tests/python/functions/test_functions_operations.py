"""Each operation that can be traced gives PyTorch's value and derivative.

A GPU would compile for each, so it gets them side by side: one function, with another operation in each head.
"""

import math
import operator
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import onchip
from onchip._tracing.builder import OP_CODES

REALS = torch.tensor([-30.0, -2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 1.5, 2.0, 7.25])
POSITIVE = torch.tensor([1e-3, 0.3, 1.0, 2.0, 8.0])
INTEGERS = torch.tensor([-9, -4, -1, 0, 1, 2, 7, 12])
HUGE = torch.tensor([-(2**62) - 3, -(2**31), -5, 2**24 + 1, 2**30, 2**53 + 1, 2**63 - 1])
BOOLS = torch.tensor([False, True])
SHIFTS = torch.tensor([0, 1, 5, 33, 62])


def by_rows(function, *columns):
    """With one key, a row's LSE is its score."""
    q, k = torch.zeros(1, len(columns[0]), 1, 1), torch.zeros(1, 1, 1, 1)
    lse = onchip.attention(q, k, k, score_mod=lambda s, b, h, i, j: function(*(x[i] for x in columns)), return_lse=True)
    return lse[1].flatten()


def combinations(choices):
    grids = torch.meshgrid(*(torch.arange(len(values)) for values in choices), indexing="ij")
    return [values[grid.flatten()] for values, grid in zip(choices, grids, strict=True)]


def check(function, *choices):
    columns = combinations(choices)
    leaves = [x.requires_grad_() for x in columns if x.is_floating_point()]
    expected = function(*(x.double() if x.is_floating_point() else x for x in columns))
    if not expected.is_floating_point():
        assert by_rows(lambda *row: function(*row[:-1]) == row[-1], *columns, expected).all()
        return
    actual = by_rows(function, *columns)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-6)
    if expected.requires_grad:
        got, wanted = (torch.autograd.grad(x.sum(), leaves, materialize_grads=True) for x in (actual, expected))
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-6)


def in_place(a, b):
    total = a * 1
    alias = total
    total += b
    total.mul_(3)
    return alias


def of_torch(names):
    return [getattr(torch, name) for name in names.split()]


def of_python(names):
    return [getattr(operator, name) for name in names.split()]


def name_of(function):
    return function.__name__


ON_NUMBERS = [*of_torch("abs neg sign square floor ceil round trunc relu clone ones_like"), *of_python("abs neg pos")]
ON_REALS = [*of_torch("exp exp2 expm1 tanh sigmoid sin cos tan erf"), F.softplus, F.logsigmoid, F.silu, F.gelu, F.relu]
ROOTS_AND_LOGS = of_torch("sqrt rsqrt log log2 log10 log1p reciprocal")
COMPARISONS = [*of_python("lt le gt ge eq ne"), *of_torch("less greater_equal")]
ARITHMETIC = [*of_python("add sub mul"), *of_torch("minimum maximum max logical_and logical_xor"), in_place]
DIVISIONS = [*of_python("truediv mod"), *of_torch("div remainder fmod")]


@pytest.mark.parametrize("function", ON_NUMBERS + ON_REALS, ids=name_of)
def test_unary(function):
    check(function, REALS)
    if function in ON_NUMBERS:
        check(function, INTEGERS)


@pytest.mark.parametrize("function", ROOTS_AND_LOGS, ids=name_of)
def test_unary_of_positive_numbers(function):
    check(function, POSITIVE)
    check(function, INTEGERS[INTEGERS > 0])


@pytest.mark.parametrize("function", COMPARISONS + ARITHMETIC, ids=name_of)
def test_binary(function):
    check(function, REALS, REALS)
    check(function, REALS, INTEGERS)
    check(function, HUGE, HUGE)


@pytest.mark.parametrize("function", DIVISIONS, ids=name_of)
def test_divisions(function):
    check(function, REALS, torch.tensor([-2.0, 0.25, 4.0]))
    check(function, INTEGERS, INTEGERS[INTEGERS != 0])


@pytest.mark.parametrize("function", [*of_python("floordiv mod and_ or_ xor"), torch.floor_divide], ids=name_of)
def test_integers_are_exact(function):
    check(function, INTEGERS, INTEGERS[INTEGERS != 0])
    check(function, HUGE, torch.cat([HUGE, torch.tensor([-1, 3])]))


@pytest.mark.parametrize(
    "function", of_python("add sub mul truediv floordiv mod pow and_ lshift rshift lt ge"), ids=name_of
)
def test_a_number_on_either_side(function):
    check(lambda a: function(a, 3), SHIFTS[1:3])
    check(lambda a: function(3, a), SHIFTS[1:3])


def test_bools_and_bits():
    for function in of_python("and_ or_ xor add mul eq lt"):
        check(function, BOOLS, BOOLS)
    for values in (BOOLS, HUGE):
        check(operator.invert, values)
    check(operator.lshift, INTEGERS, SHIFTS)
    check(operator.rshift, HUGE, SHIFTS)


def test_powers():
    check(operator.pow, POSITIVE, REALS[1:])
    check(operator.pow, INTEGERS, torch.arange(-2, 19))
    for exponent in (0, 2, 2.0, 3):
        check(lambda a, exponent=exponent: a**exponent, REALS)


def test_choices_and_casts():
    check(torch.where, BOOLS, REALS, INTEGERS)
    check(lambda c, a, b: a.where(c, b), BOOLS, HUGE, INTEGERS)
    check(lambda c, a: a.masked_fill(c, -3), BOOLS, REALS)
    check(lambda a, b: torch.add(a, b, alpha=2) + a.new_full((), 4) + a.new_zeros(()), REALS, INTEGERS)
    for values in (REALS, INTEGERS):
        check(lambda a: a.clamp(-2, 3) + 2 * a.clamp(min=0.7) + 4 * a.clamp_max(4), values)
        check(lambda a, b: torch.div(a, b, rounding_mode="trunc"), values, torch.tensor([-2, 4]))
    for values in (REALS, INTEGERS, BOOLS):
        check(lambda a: a.long() + 100 * a.bool() + a.to(torch.float32), values)
        check(lambda a: a.to(int), values)


def test_special_values():
    special = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1.5])
    for function in (torch.isnan, torch.isinf, torch.isfinite, lambda a: torch.minimum(a.new_ones(()), a).isnan()):
        check(function, special)
    saturated = torch.tensor([0, 2**63 - 1, -(2**63), 2**63 - 1, -1])
    assert by_rows(lambda a, b: a.long() == b, special, saturated).all()
    for values in (INTEGERS, HUGE):
        assert by_rows(lambda a: (a // 0 == 0) & (a % 0 == 0) & (a << 64 == 0), values).all()


def by_heads(device, functions, finish, *tables):
    """[heads, rows]: each head's function of its row in the tables, and then `finish` of that and the last table."""

    def score_mod(s, b, h, i, j):
        *values, last = (x[h, i] for x in tables)
        result = 0
        for head, function in enumerate(functions):
            result = torch.where(h == head, function(*values), result)
        return finish(result, last)

    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q = torch.zeros(1, tables[0].shape[1], len(functions), 64, dtype=dtype, device=device)
    return onchip.attention(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)[1][0].cpu()


def names_where(wrong, functions):
    return {f"{head}: {name_of(functions[head])}" for head, _ in wrong.nonzero().tolist()}


CHOICES = [
    lambda a, b: a.where(a > b, b).masked_fill(b == 4, -3),
    lambda a, b: a.clamp(-2, 3) + 2 * a.clamp(min=0.75) + a.long() + 9 * a.bool(),
    lambda a, b: torch.div(a, b, rounding_mode="trunc") + torch.div(a, b, rounding_mode="floor"),
]
REAL_GROUPS = {
    "unary": (ON_NUMBERS + ON_REALS + [lambda a: a**3], REALS),
    "binary": (
        [*COMPARISONS, *ARITHMETIC, *DIVISIONS, *CHOICES, lambda a, b: (a.abs() + 0.25) ** b]
        + [lambda a, b, of=of: of(a.abs() + 0.125) for of in ROOTS_AND_LOGS],
        REALS,
        torch.tensor([-2.0, 0.5, 1.0, 4.0]),
    ),
}


@pytest.mark.parametrize("group", REAL_GROUPS)
def test_reals_side_by_side(group, device):
    functions, *choices = REAL_GROUPS[group]
    tables = [x.double().repeat(len(functions), 1).requires_grad_() for x in combinations(choices)]
    exact = torch.stack([function(*(x[head] for x in tables)).double() for head, function in enumerate(functions)])
    weights = 1 / exact.detach().abs().clamp(min=1)  # so that no score is too large for its LSE to give 1 back
    leaves = [x.detach().to(device, torch.float32).requires_grad_() for x in tables]
    actual = by_heads(device, functions, operator.mul, *leaves, weights.to(device, torch.float32))
    found = actual, *torch.autograd.grad(actual.sum(), leaves)
    expected = exact * weights, *torch.autograd.grad(exact, tables, weights)
    tolerance = 1e-5 if device == "cpu" else 4e-3  # a GPU's tanh is good to 11 bits
    for got, wanted in zip(found, expected, strict=True):
        assert names_where(~torch.isclose(got.cpu().double(), wanted, tolerance, tolerance), functions) == set()


def or_zero(divide):
    return lambda a, b: torch.where(b == 0, 0, divide(a, b + (b == 0)))


SPECIAL = [
    lambda a, b: (a / (b * 0)).isnan() + 2 * (a / (b * 0)).isinf().long() + 4 * (a / b).isfinite().long(),
    lambda a, b: torch.minimum(a.new_ones(()), a / (b * 0)).isnan() & torch.maximum(a / (b * 0), b.float()).isnan(),
]
# Each function, and what PyTorch must run to give the same.
ON_INTEGERS = {
    **{x: x for x in (*COMPARISONS, *ARITHMETIC, *of_python("and_ or_ xor"), *SPECIAL)},
    **{x: or_zero(x) for x in of_python("floordiv mod")},
    **{
        x: x
        for x in (
            lambda a, b: ~a + a.abs() - a.sign(),
            lambda a, b: a // 7 + a % -3 + a // -64 + a % 128,
            lambda a, b: a << (b & 31),
            lambda a, b: a >> (b & 63),
            lambda a, b: a ** (b & 7),
            lambda a, b: (a < 0) ^ (b < 0) | ~(a == b) & (a > 1),
        )
    },
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_side_by_side(dtype, device):
    values = torch.cat([INTEGERS, HUGE if dtype == torch.int64 else torch.tensor([1 - 2**31, 2**24 + 1, 2**31 - 1])])
    columns, functions = combinations([values, values]), list(ON_INTEGERS)
    expected = torch.stack([function(*columns).long() for function in ON_INTEGERS.values()]).to(device)
    tables = [x.to(device, dtype).expand(expected.shape) for x in columns]
    assert names_where(by_heads(device, functions, operator.eq, *tables, expected).round() != 1, functions) == set()


def test_the_codes_are_those_of_the_header():
    header = (Path(onchip.get_include()) / "onchip" / "onchip.h").read_text()
    declared = re.findall(r"^  ONCHIP_OP_(\w+)", header, re.MULTILINE)
    assert {name.lower(): code for code, name in enumerate(declared, 1)} == OP_CODES
