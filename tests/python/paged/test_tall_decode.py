"""Decode of 17 to 64 rows a KV head, which Hopper runs on its MLA kernel.

That takes a sequence or KV head for every second SM, so small batches are given few SMs.
"""

import pytest
import torch

from catalogue import each
from checks import assert_same_bits
from layouts import READABLE_ON_GPU
from paged import BAD_CONTENTS, Paged, check_graph_replays
from problems import amid_nan, offsets

pytestmark = pytest.mark.gpu

UNEVEN = (1, 2_500, 0, 64, 700, 65, 9_000)
# Decode, speculative tokens, prefill and idle sequences.
MIXED = {"q_len": (1, 3, 40, 0, 2, 4, 1), "kv_lens": (130, 977, 40, 50, 2, 2_330, 0), "group": 20}


def on_few_sms(problem):
    call = problem.make("cuda")
    call.options["max_multiprocessors"] = 2 * len(problem.kv_lens) * problem.kv_heads
    return call


@each(
    [
        Paged(group=32, kv_heads=1, small=True),
        Paged(UNEVEN, group=64, kv_heads=1),
        Paged(UNEVEN, 3, group=7, kv_heads=3, sinks=True),
        Paged((300,) * 100, group=17, kv_heads=1),
        Paged((30_000, *(1,) * 70), 4, group=8, kv_heads=1),
        Paged((3,) * 700, 5),
        *(Paged(UNEVEN, 16, page_size=size) for size in (8, 24, 256, None)),
        Paged(UNEVEN, 9, causal=False),
        Paged(**MIXED, small=True),
        Paged(**MIXED, window=(70, 0), sinks=True),
        Paged(**MIXED, chunk=48),
        Paged(**MIXED, softcap=3.0, alibi=True, dtype=torch.float16),
        Paged(UNEVEN, (4, 4, 0, 8, 1, 3, 4), group=8),
    ]
)
def test_matches_the_reference(problem):
    on_few_sms(problem).check()


@pytest.mark.parametrize("multiprocessors", [1, 3])
def test_few_multiprocessors(multiprocessors):
    Paged(**MIXED).make("cuda").check(max_multiprocessors=multiprocessors)


@pytest.mark.parametrize("keys", [100, 20_000], ids=["whole", "split"])
def test_beside_a_prefill_on_the_whole_gpu(keys):
    Paged((keys, *UNEVEN[:-1] * 12), (5, *(1,) * 72), group=20, kv_heads=1).make("cuda").check(max_seqlen_q=5)


@pytest.mark.parametrize("layout", READABLE_ON_GPU)
def test_layouts(layout):
    call = on_few_sms(Paged(**MIXED))
    call = call._replace(k_cache=READABLE_ON_GPU[layout](call.k_cache), v_cache=READABLE_ON_GPU[layout](call.v_cache))
    call.check(out=amid_nan(torch.full(call.q.shape, torch.nan, device="cuda"), heads=1, channels=3))


def test_tokens_outside_every_sequence_are_zero():
    call = on_few_sms(Paged((70, 50, 90), (9, 1, 60), group=20))
    call.options["cu_seqlens_q"] = offsets((1, 3, 38), "cuda", first=3)
    call.q[:3], call.q[45:] = torch.nan, torch.nan
    call.check()


def test_pages_before_the_window_may_be_freed():
    call = on_few_sms(Paged((400,), 8, window=(70, 0)))
    freed = call.page_table[0, : (400 - 8 - 70) // 16]
    call.k_cache[freed], call.v_cache[freed] = torch.nan, torch.nan
    freed.fill_(-1)
    call.check()


@pytest.mark.parametrize("q_len", [3, (40, 3, 1, 2), (1, 60, 3, 2)], ids=str)
@pytest.mark.parametrize("fault", BAD_CONTENTS)
def test_bad_contents_give_nan_and_spare_the_other_sequences(fault, q_len):
    call = on_few_sms(Paged(q_len=q_len, group=20))
    expected, _ = call.run()
    BAD_CONTENTS[fault][0](call)
    out, _ = call.run()
    own = slice(q_len[0], q_len[0] + q_len[1]) if isinstance(q_len, tuple) else 1
    assert out[own].isnan().all()
    out[own] = expected[own]
    torch.testing.assert_close(out, expected, rtol=0.02, atol=0.02)  # another length moves the cuts of stream-K


def test_a_tree_that_is_a_chain_changes_no_bit():
    call = on_few_sms(Paged(UNEVEN[3:], 16))
    chain = torch.ones(16, 16, dtype=torch.bool, device="cuda").tril()
    assert_same_bits(call.run(mask=chain)[0], call.check()[0])


@pytest.mark.parametrize("group", [4, 8], ids=["tall", "prefill"])
def test_drafts_without_parents_see_only_older_keys_and_themselves(group):
    call = on_few_sms(Paged(UNEVEN[3:], 16, group=group))
    out, _ = call.run(mask=torch.eye(16, dtype=torch.bool, device="cuda"))
    sequences, pages, places = call.slots()
    for sequence in range(len(call.q)):
        own = torch.nonzero(sequences == sequence).flatten()
        for cache in (call.k_cache, call.v_cache):
            cache[pages[own[-16]], places[own[-16]]] = cache[pages[own[-1]], places[own[-1]]]
    last = call._replace(q=call.q[:, -1:], kv_lens=call.kv_lens - 15)
    last.assert_results(out[:, -1:], last.run()[1])


@pytest.mark.parametrize("packed", [False, True])
def test_a_graph_captured_at_length_1_replays_at_any(packed):
    check_graph_replays(on_few_sms(Paged((8_000,) * 5, (1, 1, 1, 1, 96) if packed else 3, group=20)), packed)
