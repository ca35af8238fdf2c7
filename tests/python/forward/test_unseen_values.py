"""NaN and infinity in keys that no row sees, and in rows that see no key, have no effect."""

import pytest
import torch

import onchip
from checks import assert_same_bits, gradients
from paged import Paged
from problems import Problem, randn

JUNK = pytest.mark.parametrize("junk", [torch.nan, torch.inf])


def both_passes(q, k, v, d_out, options):
    out, lse = onchip.attention(q, k, v, return_lse=True, **options)
    wanted = ("q", "k", "v", "bias")
    found = gradients(onchip.attention, q, k, v, {"out": d_out}, wanted, return_lse=True, deterministic=True, **options)
    return {"out": out, "lse": lse} | found


def assert_no_effect(q, k, v, options, spoil):
    d_out = randn(*q.shape[:-1], v.shape[-1], seed=1, device=q.device, dtype=q.dtype)
    expected = both_passes(q, k, v, d_out, options)
    spoil(d_out)
    for name, actual in both_passes(q, k, v, d_out, options).items():
        torch.testing.assert_close(
            actual, expected[name], atol=2e-3, rtol=2e-2, msg=lambda text, name=name: f"{name}: {text}"
        )


def hiding(kind, mask):
    return {"mask": mask} if kind == "mask" else {"bias": torch.where(mask, 0, -torch.inf).bfloat16()}


@JUNK
@pytest.mark.small
@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("rows", [1, 150], ids=["broadcast", "dense"])
@pytest.mark.parametrize("dim", [128, pytest.param(256, marks=pytest.mark.gpu)])
def test_padded_keys(dim, rows, kind, junk, device):
    q, k, v, _ = Problem(150, 700, dim=dim).make(device)
    keys = torch.arange(700, device=device)
    real = torch.stack([keys < 333, (keys >= 471) & (keys != 600)])

    def spoil(_):
        k[~real], v[~real] = junk, junk

    assert_no_effect(q, k, v, hiding(kind, real[:, None, None].repeat(1, 1, rows, 1)), spoil)


def test_keys_that_only_the_mask_and_causality_hide_together(device):
    q, k, v, options = Problem(300, causal=True).make(device)
    mask = torch.ones(300, 300, dtype=torch.bool, device=device)
    mask[200:, 200] = False

    def spoil(_):
        k[:, 200, :, 7], v[:, 200, :, 127] = torch.nan, torch.nan

    assert_no_effect(q, k, v, options | {"mask": mask}, spoil)


def test_a_key_that_one_row_of_one_head_sees_is_not_cleaned(device):
    q, k, v, _ = Problem(300, batch=1).make(device)
    mask = torch.ones(4, 300, 300, dtype=torch.bool, device=device)
    mask[..., 200] = False
    mask[1, 77, 200] = True
    v[:, 200] = torch.nan
    out = onchip.attention(q, k, v, mask=mask)
    assert out[0, 77, 1].isnan().all()
    assert out[:, :, 2:].isfinite().all()


@JUNK
@pytest.mark.small
@pytest.mark.parametrize("bounds", [{"window": (90, 0)}, {"chunk": 335, "causal": True}], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_keys_before_every_window(packed, bounds, junk, device):
    q, k, v, options = (Problem((75, 75), (500, 500), **bounds) if packed else Problem(75, 500, **bounds)).make(device)

    def spoil(_):
        for tensor in (k, v):
            tensor.unflatten(0, (2, -1) if packed else (2,))[:, :335] = junk

    assert_no_effect(q, k, v, options, spoil)


@JUNK
@pytest.mark.small
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("cause", ["mask", "causal"])
def test_rows_without_keys(cause, sinks, junk, device):
    q, k, v, options = Problem(300, 200, causal=cause == "causal", sinks=sinks).make(device)
    if cause == "mask":
        options["mask"] = (torch.arange(300, device=device) >= 100)[:, None].repeat(1, 200)

    def spoil(d_out):
        q[:, :100], d_out[:, :100] = junk, junk

    assert_no_effect(q, k, v, options, spoil)


@pytest.mark.small
@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("page_size", [16, 256, 1, None])
@pytest.mark.parametrize("left", [70, 3])
def test_stale_slots_before_the_window(left, page_size, q_len, device):
    problem = Paged((400, 130, 333, 57), q_len, page_size=page_size, window=(left, 0))
    call = problem.make(device)
    expected = call.check()
    sequences, pages, places = call.slots()
    tokens = torch.cat([torch.arange(length, device=device) for length in problem.kv_lens])
    stale = tokens < call.kv_lens[sequences] - q_len - left
    for cache in (call.k_cache, call.v_cache):
        cache[pages[stale], places[stale]] = torch.nan
    for name, *pair in zip(("out", "lse"), call.run(), expected, strict=True):
        assert_same_bits(*pair, name)
