"""Sequences that begin with the same pages. A GPU finds such groups by itself, from about 512 shared tokens up."""

import pytest
import torch

from checks import assert_same_bits
from paged import Paged

PREFIX = 40  # pages of 16
ONE_GROUP = {"kv_lens": (700, 641, 640, 900), "follows": (None, (0, PREFIX), (0, PREFIX), (0, PREFIX))}
# Two groups and two loners, interleaved.
SEVERAL = {
    "kv_lens": (700, 90, 1_100, 660, 0, 1_030, 750, 1_200),
    "follows": (None, None, None, (0, PREFIX), None, (2, 64), (0, PREFIX), (2, 64)),
}

CASES = {
    "one group": Paged(**ONE_GROUP, small=True),
    "several groups": Paged(**SEVERAL, kv_heads=1),
}
GPU_CASES = {
    "nothing shared": Paged((700, 641, 3)),
    "too short to share": Paged((100, 90, 80), follows=(None, (0, 5), (0, 5))),
    "prefixes of unlike lengths": Paged((1_300, 700, 1_210, 40), follows=(None, (0, 37), (0, 75), (0, 2)), kv_heads=1),
    "lengths that end inside shared pages": Paged((704, 700, 650, 599), follows=(None, (0, 44), (0, 41), (0, 38))),
    "speculative tokens inside shared pages": Paged(**ONE_GROUP, q_len=3),
    "a prefill in the group": Paged(**ONE_GROUP, q_len=(1, 0, 2, 300), kv_heads=1),
    "pages of 1": Paged((700, 613, 650), page_size=1, follows=(None, (0, 611), (0, 611)), kv_heads=1),
    "pages of 24": Paged((700, 613, 650), page_size=24, follows=(None, (0, 25), (0, 25)), group=3, kv_heads=1),
    "sinks": Paged(**SEVERAL, sinks=True, kv_heads=1),
    "a window that begins in the prefix": Paged(**ONE_GROUP, window=(620, 0), sinks=True),
    "a window past the prefix": Paged(**ONE_GROUP, window=(30, 0), kv_heads=1),
    "softcap": Paged(**ONE_GROUP, softcap=3.0, kv_heads=1),
    "alibi": Paged(**ONE_GROUP, alibi=True, kv_heads=1),
    "static scales": Paged(**ONE_GROUP, fp8="head"),
    "static scales that differ in a group": Paged(**ONE_GROUP, fp8="sequence", kv_heads=1),
    "dynamic scales": Paged(**ONE_GROUP, fp8="token", kv_heads=1),
    "64 sequences": Paged(tuple(range(4_100, 4_612, 8)), follows=(None, *[(0, 256)] * 63)),
    "more rows than a tile": Paged((1_100,) * 150, 2, follows=(None, *[(0, 64)] * 149), kv_heads=1),
    "a hundred pairs": Paged((600,) * 200, follows=(*[None] * 100, *[(first, 36) for first in range(100)])),
    "dim 256": Paged(**SEVERAL, dim=256),
    "dim 64": Paged(**SEVERAL, dim=64),
}


def _param(name, problem):
    return pytest.param(problem, id=name, marks=[pytest.mark.small] if problem.small else [])


@pytest.mark.parametrize("problem", [_param(*case) for case in CASES.items()])
def test_matches_the_reference(problem, device):
    problem.make(device).check(share_prefixes=True)


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [_param(*case) for case in GPU_CASES.items()])
def test_what_the_search_for_groups_meets(problem):
    problem.make("cuda").check(share_prefixes=True)


def test_a_common_first_page_is_not_a_common_prefix(device):
    call = Paged(**ONE_GROUP, kv_heads=1).make(device)
    call.page_table[1, 20] = call.page_table[3, 50]
    call.page_table[2, 1] = call.page_table[3, 51]
    call.check(share_prefixes=True)


def test_deterministic_bits_do_not_depend_on_the_group(device):
    call = Paged(**ONE_GROUP, kv_heads=1).make(device)
    alone = call._replace(q=call.q[3:], page_table=call.page_table[3:], kv_lens=call.kv_lens[3:])
    options = {"share_prefixes": True, "deterministic": True}
    assert_same_bits(call.run(**options)[0][3:], alone.run(**options)[0])


@pytest.mark.gpu
def test_a_graph_finds_new_groups_at_each_replay():
    call = Paged(**SEVERAL).make("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run(share_prefixes=True)
    for order in ([7, 6, 5, 4, 3, 2, 1, 0], [0, 0, 0, 1, 1, 3, 3, 6], [2, 2, 2, 2, 2, 2, 2, 2]):
        for tensor in (call.page_table, call.kv_lens):
            tensor.copy_(tensor[order])
        graph.replay()
        call.assert_results(*results)
