"""What a serving engine leaves in its caches and tables, and what it expects of a graph."""

import pytest
import torch

import onchip
from catalogue import each
from checks import assert_same_bits
from paged import BAD_CONTENTS, Call, Paged, as_integers, check_graph_replays
from problems import offsets, randn


@each(
    [
        Paged(page_size=256, small=True),
        Paged(q_len=40, page_size=256),
        Paged(q_len=(1, 40, 2, 1), fp8="token"),
    ]
)
def test_nan_in_unused_slots_changes_no_bit(problem, device):
    call = problem.make(device)
    dirty = call.check()
    for tensor in (call.k_cache, call.v_cache, call.options.get("k_scale"), call.options.get("v_scale")):
        if tensor is not None:
            as_integers(tensor).masked_fill_(tensor.float().isnan(), 0)
    for name, *pair in zip(("out", "lse"), dirty, call.run(), strict=True):
        assert_same_bits(*pair, name)


@pytest.mark.small
@pytest.mark.parametrize("filler", [-1, 2**31 - 1])
@pytest.mark.parametrize("q_len", [1, 17])
def test_unused_entries_are_never_followed(q_len, filler, device):
    call = Paged((17, 32), q_len).make(device)
    call.page_table[:, 2:] = filler
    call.check()


@each([Paged((400, 130, 333), q_len, window=(70, 0)) for q_len in (1, 40)] + [Paged((400, 130, 333), chunk=48)])
def test_pages_before_the_window_may_be_freed(problem, device):
    call = problem.make(device)
    for sequence, length in enumerate(problem.kv_lens):
        first_key = length - problem.q_len - 70 if problem.window else (length - 1) // 48 * 48
        freed = call.page_table[sequence, : first_key // 16]
        call.k_cache[freed], call.v_cache[freed] = torch.nan, torch.nan
        freed.fill_(-1)
    call.check()


def test_nan_stays_in_its_sequence(device):
    call = Paged((70, 50, 90, 130), (1, 1, 40, 1)).make(device)
    expected, _ = call.run()
    call.v_cache[call.page_table[1, 0]] = torch.nan
    out, _ = call.run()
    assert out[1].isnan().all()
    out[1] = expected[1]
    assert_same_bits(out, expected)


def test_a_huge_score(device):
    call = Paged((1,)).make(device)
    call.q.fill_(49_152)
    call.k_cache[call.page_table[0, 0], 0] = 49_152
    assert_same_bits(call.run()[0][0, 0, ::4], call.v_cache[call.page_table[0, 0], 0])


@pytest.mark.parametrize(
    ("sequences", "q_len", "pages", "width"), [(0, 1, 3, 2), (2, 0, 3, 2), (2, 1, 0, 2), (2, 1, 3, 0)]
)
def test_nothing_to_attend(sequences, q_len, pages, width, device):
    q, cache = randn(sequences, q_len, 8, 128, seed=0, device=device), randn(pages, 16, 2, 128, seed=1, device=device)
    table = torch.full((sequences, width), -1, device=device)
    out, lse = onchip.paged_attention(q, cache, cache, table, table.new_zeros(sequences), return_lse=True)
    assert out.shape == q.shape
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


def test_tokens_outside_every_sequence_are_zero(device):
    call = Paged((70, 50, 90), (9, 1, 60)).make(device)
    call.options["cu_seqlens_q"] = offsets((1, 1, 40), device, first=3)
    call.q[:3], call.q[45:] = torch.nan, torch.nan
    call.check()


@pytest.mark.parametrize("q_len", [1, 40])
def test_a_page_past_four_gigabytes(q_len, device):
    """Only the pages that are touched take memory on the CPU."""
    pool = torch.empty(131_081, 16, 8, 128, dtype=torch.bfloat16, device=device)
    table = torch.tensor([[131_079, 7, 65_543]], dtype=torch.int32, device=device)
    k_cache, v_cache = pool[:-1], pool[1:]
    lengths = table.new_tensor([45])
    k, v = randn(2, 1, 45, 8, 128, seed=0, device=device)
    for cache, tokens in ((k_cache, k), (v_cache, v)):
        cache[table[0].repeat_interleave(16)[:45], torch.arange(45, device=device) % 16] = tokens[0]
    Call(randn(1, q_len, 32, 128, seed=1, device=device), k_cache, v_cache, table, lengths, {}).check()


@pytest.mark.parametrize("fault", BAD_CONTENTS)
def test_bad_contents_are_an_error_where_they_are_checked(fault, device, monkeypatch):
    spoil, words = BAD_CONTENTS[fault]
    call = Paged().make(device)
    spoil(call)
    if device == "cuda":
        monkeypatch.setenv("ONCHIP_CHECK", "1")
    with pytest.raises(ValueError, match=words):
        call.run()


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("fp8", [None, "token"])
@pytest.mark.parametrize("q_len", [1, 4, 40, (40, 1, 1, 2), (1, 60, 1, 2)], ids=str)
@pytest.mark.parametrize("fault", BAD_CONTENTS)
def test_bad_contents_give_nan_and_spare_the_other_sequences(fault, q_len, fp8):
    call = Paged(q_len=q_len, fp8=fp8).make("cuda")
    expected, _ = call.run(deterministic=True)
    BAD_CONTENTS[fault][0](call)
    out, _ = call.run(deterministic=True)
    own = slice(q_len[0], q_len[0] + q_len[1]) if isinstance(q_len, tuple) else 1
    assert out[own].isnan().all()
    out[own] = expected[own]
    assert_same_bits(out, expected)


@pytest.mark.gpu
def test_a_bad_page_in_a_shared_prefix_gives_nan():
    call = Paged((1_300, 1_400, 1_500, 90), follows=(None, (0, 80), (0, 80), None)).make("cuda")
    call.page_table[:3, 50] = -7
    out, _ = call.run(share_prefixes=True)
    assert out[:3].isnan().all()
    assert out[3].isfinite().all()


@pytest.mark.parametrize("q_len", [1, 40])
def test_deterministic_bits_do_not_depend_on_the_batch(q_len, device):
    """The batch also has a wider table, other hints and both kinds of sequence."""
    step = 131 if device == "cuda" else 1
    kv_lens = [1 + step * index for index in range(64)]
    q_lens = [40 if index == 50 else 1 for index in range(64)]
    kv_lens[21], q_lens[21] = 4_097, q_len
    call = Paged(tuple(kv_lens), tuple(q_lens), kv_heads=2 if device == "cuda" else 1).make(device)
    rows = slice(21, 21 + q_len)
    alone = Call(call.q[None, rows], *call[1:3], call.page_table[21:22, :257], call.kv_lens[21:22], {})
    expected_out, expected_lse = alone.check(deterministic=True)
    out, lse = call.run(deterministic=True, max_seqlen_q=40, max_seqlen_k=max(kv_lens))
    assert_same_bits(out[rows], expected_out[0], "out")
    assert_same_bits(lse[:, rows], expected_lse[0], "lse")


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_graph_captured_at_length_1_replays_at_any(packed):
    call = Paged((8_000,) * 5, (1, 1, 1, 1, 96) if packed else 1).make("cuda")
    check_graph_replays(call, packed)


@pytest.mark.gpu
def test_calls_on_several_streams_do_not_disturb_each_other():
    call = Paged((9_000, 3, 5_000)).make("cuda")
    expected, _ = call.run()
    torch.cuda.synchronize()
    outs = []
    for stream in [torch.cuda.Stream() for _ in range(3)] * 10:
        with torch.cuda.stream(stream):
            outs.append(call.run()[0])
    torch.cuda.synchronize()
    for out in outs:
        assert_same_bits(out, expected)
