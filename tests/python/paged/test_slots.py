"""An append that is told each token's slot."""

import pytest
import torch

import onchip
from checks import assert_same_bits
from paged import E4M3, as_integers
from problems import randn

TABLE, LENGTHS = torch.tensor([[3, 1, 0], [2, 4, 5]]), torch.tensor([11, 6])
POSITIONS = LENGTHS[:, None] - 6 + torch.arange(6)
SLOTS = TABLE.gather(1, POSITIONS // 4) * 4 + POSITIONS % 4


def normal(*shape, seed, device="cpu", dtype=torch.float32):
    return randn(*shape, seed=seed, device=device, dtype=dtype)


def new_tokens(device="cpu"):
    return {
        name: normal(2, 6, heads, 32, seed=seed, device=device, dtype=torch.bfloat16)
        for seed, (name, heads) in enumerate(zip("qkv", (4, 2, 2), strict=True))
    }


def empty_caches(device="cpu", fp8=False):
    caches = {f"{name}_cache": torch.zeros(6, 4, 2, 32).to(E4M3 if fp8 else torch.bfloat16) for name in "kv"}
    return on(device, caches | {f"{name}_scale": torch.zeros(6, 4, 2) for name in "kv" if fp8})


def on(device, tensors):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


ROTARY = {"rotary_cos": normal(11, 8, seed=3), "rotary_sin": normal(11, 8, seed=4)}


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("packed", "dtype"), [(False, torch.int32), (True, torch.int64)])
def test_slots_write_what_a_table_does(fp8, packed, dtype, device):
    tokens, expected, found = new_tokens(device), empty_caches(device, fp8), empty_caches(device, fp8)
    pages, rotary = on(device, {"page_table": TABLE, "kv_lens": LENGTHS}), on(device, ROTARY)
    expected["q"] = onchip.append_kv(**pages, **tokens, **expected, **rotary)
    tokens |= on(device, {"slots": SLOTS.to(dtype), "positions": POSITIONS})
    given = {name: tensor.flatten(0, 1) if packed else tensor for name, tensor in tokens.items()}
    found["q"] = onchip.append_kv(**given, **found, **rotary).view_as(expected["q"])
    for name, tensor in found.items():
        assert torch.equal(as_integers(tensor), as_integers(expected[name])), name


def assert_skips(slot, device):
    tokens, caches, skipped = new_tokens(device), empty_caches(device), POSITIONS % 2 == 1
    places = {"slots": SLOTS.masked_fill(skipped, slot), "positions": POSITIONS.masked_fill(skipped, 99)}
    q = onchip.append_kv(**tokens, **caches, **on(device, places | ROTARY))
    assert_same_bits(q[skipped], tokens["q"][skipped], "q")
    expected = q.new_zeros(24, 2, 32)
    expected[SLOTS[~skipped]] = tokens["v"][~skipped]
    assert_same_bits(caches["v_cache"].flatten(0, 1), expected, "v_cache")


def test_a_slot_of_minus_one_is_skipped_whatever_its_position(device):
    assert_skips(-1, device)


@pytest.mark.gpu
@pytest.mark.parametrize("slot", [24, -2, 2**32 + 1])
def test_a_gpu_skips_a_slot_out_of_range_unless_it_is_checked(slot, monkeypatch):
    assert_skips(slot, "cuda")
    monkeypatch.setenv("ONCHIP_CHECK", "1")
    with pytest.raises(ValueError, match=f"slots holds {slot}"):
        assert_skips(slot, "cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slots": SLOTS.where(POSITIONS != 10, 24)}, "slots holds 24"),
        ({"slots": SLOTS.where(POSITIONS != 10, -2)}, "slots holds -2"),
        ({"slots": SLOTS + 2**32}, "slots holds 4294967301"),
        ({"slots": SLOTS.flatten()}, "one slot a new token"),
        ({"slots": SLOTS.float()}, "int32 or int64"),
        ({"kv_lens": LENGTHS}, "takes the place of"),
        (ROTARY, "without positions"),
        (ROTARY | {"positions": POSITIONS + 1}, "positions holds 11"),
        (ROTARY | {"positions": POSITIONS, "rotary_offset": 17}, "rotary_offset is 17; it must be from 0 to 16"),
        ({"rotary_offset": 2}, "rotary_offset is given without"),
        ({"v": None}, "v_cache"),
    ],
)
def test_refusals_write_nothing(options, message):
    caches = empty_caches()
    with pytest.raises(ValueError, match=message):
        onchip.append_kv(**new_tokens() | {"slots": SLOTS} | options, **caches)
    assert not any(cache.any() for cache in caches.values())


def test_an_append_needs_lengths_or_slots():
    with pytest.raises(TypeError, match="kv_lens and slots"):
        onchip.append_kv(**new_tokens(), **empty_caches())
