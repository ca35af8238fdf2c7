"""Absorbed MLA. generated/ draws its shapes, options and distributions; these are its long cases and other rules."""

from functools import partial

import pytest
import torch

import onchip
from catalogue import each_on_devices
from checks import assert_attention, assert_same_bits
from paged import BAD_CONTENTS, Call, Paged, check_graph_replays
from problems import randn

Latent = partial(Paged, page_size=64, group=16, kv_heads=1, dim=576, v_dim=512, absorbed=True)
UNEVEN = (5_000, 0, 1, 64, 777, 2_049)


@each_on_devices(
    [Latent(small=True), Latent(q_len=(2, 1, 9, 3), page_size=7, group=5, sinks=True)],
    gpu_only=[
        *(Latent(UNEVEN, group=heads, sinks=True) for heads in (1, 16, 64, 96, 128)),
        *(Latent(UNEVEN, 2, page_size=size, group=128) for size in (1, 8, 16, 256, None)),
        *(Latent(UNEVEN, 3, dim=dim, v_dim=v_dim, group=40) for dim, v_dim in ((512, 512), (320, 256))),
        Latent((20_000,), window=(9_000, 0)),
        Latent((900, 1_500, 40, 700), (1, 300, 2, 700), group=16),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_against_the_reference(problem, deterministic, device):
    problem.make(device).check(deterministic=deterministic)


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [66, 200, 1_100])
@pytest.mark.parametrize("kv_lens", [(300,) * 4, (3, 700, 0, 65)])
def test_many_sequences(kv_lens, copies):
    """More than there are SMs, than a CTA has threads, and than it copies the lengths of."""
    call = Latent(kv_lens, group=4).make("cuda")
    expected = call.check(deterministic=True)
    many = call._replace(**{name: torch.cat([getattr(call, name)] * copies) for name in ("q", "page_table", "kv_lens")})
    for found, alone in zip(many.run(deterministic=True), expected, strict=True):
        assert_same_bits(found, torch.cat([alone] * copies))
    out, lse = many.run()
    torch.testing.assert_close(lse, torch.cat([expected[1]] * copies))
    for first in (0, 4 * (copies // 2), 4 * (copies - 1)):
        call.assert_results(out[first : first + 4], lse[first : first + 4])


@pytest.mark.parametrize("heads", [16, 128])
def test_a_latent_in_two_pools_gives_the_same_bits(heads, device):
    call = Latent(group=heads).make(device)
    latents, rotary_keys = (part.contiguous() for part in call.k_cache.split(512, -1))
    apart = call._replace(k_cache=latents, v_cache=latents)
    assert_same_bits(apart.run(k_rope_cache=rotary_keys)[0], call.run()[0])


def test_keys_that_must_be_copied_stay_absorbed(device):
    q, k = randn(2, 3, 8, 576, seed=0, device=device), randn(2, 70, 1, 577, seed=1, device=device)[..., 1:]
    assert_attention(onchip.attention(q, k, k[..., :512], causal=True), q, k, k[..., :512], causal=True)


@pytest.mark.parametrize("page_size", [1, 16])
def test_pages_before_the_window_may_be_freed(page_size, device):
    call = Latent((400, 130, 333), 2, page_size=page_size, window=(70, 0)).make(device)
    for sequence, length in enumerate(call.kv_lens.tolist()):
        first_key = length - 2 - 70
        pages = call.page_table[sequence]
        call.k_cache[pages[: first_key // page_size]] = torch.nan
        pages[: first_key // page_size] = -1
    call.check()


@pytest.mark.parametrize(
    ("sequences", "q_len", "pages", "width"), [(0, 1, 3, 2), (2, 0, 3, 2), (2, 1, 0, 2), (2, 1, 3, 0)]
)
def test_nothing_to_attend(sequences, q_len, pages, width, device):
    q, cache = randn(sequences, q_len, 8, 576, seed=0, device=device), randn(pages, 16, 1, 576, seed=1, device=device)
    table = torch.full((sequences, width), -1, device=device)
    out, lse = onchip.paged_attention(q, cache, cache[..., :512], table, table.new_zeros(sequences), return_lse=True)
    assert out.shape == (sequences, q_len, 8, 512)
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.gpu
def test_a_page_past_four_gigabytes():
    cache = torch.empty(60_000, 64, 1, 576, dtype=torch.bfloat16, device="cuda")
    table = torch.tensor([[59_999, 7, 30_000]], dtype=torch.int32, device="cuda")
    cache[table[0]] = randn(3, 64, 1, 576, seed=0, device="cuda")
    q = randn(1, 1, 16, 576, seed=1, device="cuda")
    Call(q, cache, cache[..., :512], table, table.new_tensor([150]), {}).check()
    singles = cache.view(-1, 1, 1, 576)
    slots = (64 * table[..., None] + torch.arange(64, device="cuda")).flatten(1)
    Call(q, singles, singles[..., :512], slots, table.new_tensor([150]), {}).check()


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("heads", "page_size"), [(16, 16), (128, 16), (16, 3)])
@pytest.mark.parametrize("fault", BAD_CONTENTS)
def test_bad_contents_give_nan_and_spare_the_other_sequences(fault, heads, page_size, deterministic):
    call = Latent((70, 2_100, 129), 2, page_size=page_size, group=heads).make("cuda")
    expected = call.run(deterministic=deterministic)
    BAD_CONTENTS[fault][0](call)
    for found, sound in zip(call.run(deterministic=deterministic), expected, strict=True):
        assert found[1].isnan().all()
        torch.testing.assert_close(found[::2], sound[::2], rtol=0, atol=0 if deterministic else 2**-5)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 96])
@pytest.mark.parametrize("q_len", [1, 3, 40])
def test_deterministic_bits_do_not_depend_on_the_batch(q_len, heads):
    kv_lens, q_lens = [300 + 131 * index for index in range(30)], [200 if index == 9 else 1 for index in range(30)]
    kv_lens[5], q_lens[5], kv_lens[20] = 4_097, q_len, 17_000
    call = Latent(tuple(kv_lens), tuple(q_lens), group=heads).make("cuda")
    rows = slice(5, 5 + q_len)
    alone = Call(call.q[None, rows], *call[1:3], call.page_table[5:6, :65], call.kv_lens[5:6], {})
    expected_out, expected_lse = alone.check(deterministic=True)
    for sms in (None, 3):
        out, lse = call.run(deterministic=True, max_multiprocessors=sms)
        assert_same_bits(out[rows], expected_out[0], "out")
        assert_same_bits(lse[:, rows], expected_lse[0], "lse")


@pytest.mark.gpu
@pytest.mark.parametrize(("packed", "heads"), [(False, 128), (True, 16)])
def test_a_graph_captured_at_length_1_replays_at_any(packed, heads):
    call = Latent((8_000,) * 5, (1, 1, 1, 1, 96) if packed else 1, group=heads).make("cuda")
    check_graph_replays(call, packed)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "page_size"), [(16, 64), (128, 64), (64, 1)])
def test_calls_in_a_row_give_the_same_bits(heads, page_size):
    """A race between the kernel's warps, or with the previous call, would show now and then."""
    call = Latent(tuple(range(1, 3_000, 40)), 2, page_size=page_size, group=heads).make("cuda")
    expected, *others = (call.run()[0] for _ in range(20))
    for out in others:
        assert_same_bits(out, expected)


@pytest.mark.gpu
def test_lengths_that_the_previous_kernel_writes(monkeypatch):
    """Under PDL the kernel starts while they are stale. A slow call holds up the append that changes them."""
    monkeypatch.undo()  # filling new memory with NaN would put other kernels in between
    call = Latent((20_000,) * 4).make("cuda")
    new_lengths = call.kv_lens.new_tensor([100, 19_000, 0, 7_000])
    new, stored = (lengths.view(torch.bfloat16).view(1, 1, 1, 8) for lengths in (new_lengths, call.kv_lens))
    for _ in range(2):  # the first round loads the kernels
        call.kv_lens.fill_(20_000)
        slots = call.kv_lens.new_zeros(1, 1)
        call.run(max_multiprocessors=1)
        onchip.append_kv(new, None, stored, None, slots=slots)
        results = call.run()
    assert torch.equal(call.kv_lens, new_lengths)
    call.assert_results(*results)


def sparse_operands(device):
    q, k = randn(2, 3, 20, 576, seed=0, device=device), randn(2, 150, 1, 576, seed=1, device=device)
    return q, k, k[..., :512], randn(2, 3, 1, 150, seed=2, device=device).argsort()[..., :100].int()


def test_a_key_that_is_listed_twice_counts_twice(device):
    q, k, v, indices = sparse_operands(device)
    indices %= 40
    counts = (indices[..., None] == torch.arange(150, device=device)).sum(-2).transpose(1, 2)
    assert_attention(onchip.attention(q, k, v, indices=indices), q, k, v, bias=counts.log())


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("index", [150, -2, 2**31 - 1])
def test_an_index_out_of_range_spoils_its_query_alone(index, monkeypatch):
    q, k, v, indices = sparse_operands("cuda")
    expected = onchip.attention(q, k, v, indices=indices)
    indices[1, 2, 0, 77] = index
    out = onchip.attention(q, k, v, indices=indices)
    assert out[1, 2].isnan().all()
    out[1, 2] = expected[1, 2]
    assert_same_bits(out, expected)
    monkeypatch.setenv("ONCHIP_CHECK", "1")
    with pytest.raises(ValueError, match=f"indices holds {index} for query 2 of sequence 1"):
        onchip.attention(q, k, v, indices=indices)
