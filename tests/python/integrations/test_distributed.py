"""onchip.distributed in real processes. Functions that take `group` first run on each rank."""

import os
import re
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import reference
from checks import assert_attention, assert_gradients, assert_lse, gradients
from onchip import distributed
from onchip.distributed import shard, unshard
from onchip.distributed._ranks import Ranks
from problems import Problem, randn
from processes import run_python
from ranks import World

STRATEGIES = ["ring", "ulysses"]
TIMEOUT_SECONDS = 3


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    # Members whose ranks differ from those in the world show a mix-up of the two.
    with World(8, tmp_path_factory.mktemp("world"), subgroups=([5], [1, 6], [0, 3, 7], [2, 4, 5, 7])) as world:
        yield world


def both_passes(group, q, k, v, seeds, sinks=None, **options):
    """The whole output and LSE, and the gradients by name."""
    leaves = {name: shard(x, group).requires_grad_() for name, x in {"q": q, "k": k, "v": v}.items()}
    sinks = None if sinks is None else sinks.clone().requires_grad_()
    out, lse = distributed.attention(**leaves, group=group, sinks=sinks, return_lse=True, **options)
    results = {"out": unshard(out, group), "lse": unshard(lse.mT, group).mT}
    sum((results[name] * seed).sum() for name, seed in seeds.items()).backward()
    found = {name: unshard(leaf.grad, group) for name, leaf in leaves.items()}
    if sinks is not None:
        dist.all_reduce(sinks.grad, group=group)
        found["sinks"] = sinks.grad
    return results["out"].detach(), results["lse"].detach(), found


def make(problem, device):
    q, k, v, options = problem.make(device)
    return q, k, v, {name: value for name, value in options.items() if value is not None and value is not False}


def check_passes(run, problem, strategy, device="cpu"):
    q, k, v, options = make(problem, device)
    seeds = {
        "out": randn(*q.shape[:-1], v.shape[-1], seed=1, device=device, dtype=q.dtype),
        "lse": randn(*q.shape[:-1], seed=2, device=device, dtype=torch.float32).mT,
    }
    (out, lse, found), *others = run(both_passes, q, k, v, seeds, strategy=strategy, **options)
    assert_attention(out, q, k, v, **options)
    assert_lse(lse, reference.attention(q, k, v, **options)[1], q.dtype, problem.softcap)
    assert_gradients(found, q, k, v, seeds, **options)
    assert all(torch.equal(theirs, out) for theirs, _, _ in others)


def small(tokens=48, **changes):
    return Problem(tokens, **{"heads": 12, "kv_heads": 2, "dim": 32, "dtype": torch.float32} | changes)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("size", "problem"),
    [
        *((size, small(causal=True, softcap=2.0, sinks=True)) for size in (1, 2, 3, 4)),
        (2, small(kv_len=120, v_dim=16, scale=0.3, sinks=True)),
        (4, small(kv_heads=12, dtype=torch.bfloat16)),
        (4, small(8, kv_heads=1, batch=1, causal=True, dtype=torch.float16)),
        (8, small(heads=8, causal=True, sinks=True)),
    ],
    ids=str,
)
def test_results_match_one_process(size, problem, strategy, world):
    check_passes(partial(world.results, size), problem, strategy)


def test_ulysses_takes_a_window(world):
    check_passes(partial(world.results, 4), small(window=(9, 0)), "ulysses")


def test_the_error_of_a_ring_does_not_grow_with_its_ranks(world):
    q, k, v, _ = small(256, heads=2, dtype=torch.bfloat16).make("cpu")
    seeds = {"out": randn(*q.shape, seed=1)}
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), seeds)
    exact["out"], _ = reference.attention(q, k, v)

    def errors(size):
        out, _, found = world.results(size, both_passes, q, k, v, seeds)[0]
        return {name: (tensor - exact[name]).norm() for name, tensor in (found | {"out": out}).items()}

    alone, of_eight = errors(1), errors(8)
    assert all(of_eight[name] <= 1.05 * alone[name] for name in exact)


def own_positions(group):
    positions = shard(torch.arange(16)[None], group)
    return positions[0].tolist(), unshard(positions, group)[0].tolist()


def test_a_rank_holds_an_early_and_a_late_piece(world):
    shards, wholes = zip(*world.results(4, own_positions), strict=True)
    assert shards == ([0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9])
    assert wholes == (list(range(16)),) * 4


def zeros(tokens=8, heads=4, **keywords):
    return torch.zeros(1, tokens, heads, 16, **keywords)


def attend(group, everywhere, on_rank_1):
    changes = everywhere | (on_rank_1 if dist.get_rank(group) == 1 else {})
    return distributed.attention(**dict.fromkeys("qkv", zeros()) | changes, group=group)


@pytest.mark.parametrize(
    ("everywhere", "on_rank_1", "message"),
    [
        ({}, {"k": zeros(10)}, r"disagree on k: rank 0 has .*\[1, 8, 4, 16\].* rank 1 has .*\[1, 10, 4, 16\]"),
        ({}, {"v": zeros(dtype=torch.bfloat16)}, "disagree on v: .*float32.*bfloat16"),
        ({}, {"q": zeros(requires_grad=True)}, "disagree on q: .*requires grad"),
        ({}, {"q": zeros().numpy()}, "disagree on q: .*a ndarray"),
        ({}, {"causal": True}, "disagree on causal: rank 0 has False; rank 1 has True"),
        ({}, {"strategy": "ulysses"}, "disagree on strategy"),
        ({}, {"sinks": torch.zeros(4)}, "disagree on sinks: rank 0 has None"),
        ({"strategy": "tree"}, {}, "strategy is 'tree'"),
        ({"q": zeros(7)}, {}, "q has 7 tokens; expected a multiple of 2"),
        ({"q": zeros()[0]}, {}, r"q has shape \[8, 4, 16\]"),
        ({"q": zeros(4), "causal": True}, {}, "q has 4 tokens and k has 8"),
        ({"window": (4, 0)}, {}, "no window"),
        ({"softcap": -1.0}, {}, "softcap"),
        ({"q": zeros(heads=6), "strategy": "ulysses"}, {}, "q has 6 heads.*multiple of the 4 ranks"),
        ({"k": zeros(heads=3), "strategy": "ulysses"}, {}, "k has 3 heads"),
        ({"sinks": torch.zeros(8), "strategy": "ulysses"}, {}, r"sinks has shape \[8\]"),
    ],
)
def test_every_rank_gets_the_error_and_the_group_lives(everywhere, on_rank_1, message, world):
    for outcome in world.outcomes(4, attend, everywhere, on_rank_1):
        assert isinstance(outcome, (ValueError, NotImplementedError))
        assert re.search(message, str(outcome))
    assert all(torch.equal(out, zeros()) for out in world.results(4, attend, {"check_ranks": False}, {}))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rows_without_keys_give_zeros(strategy, world):
    arguments = {"q": zeros() + 1, "k": zeros(0), "v": zeros(0), "strategy": strategy}
    assert all(torch.equal(out, zeros()) for out in world.results(4, attend, arguments, {}))


def shard_twelve_tokens(group):
    return shard(zeros(12), group)


def unshard_or_attend(group):
    return unshard(zeros(), group) if dist.get_rank(group) else attend(group, {}, {})


@pytest.mark.parametrize(
    ("function", "message"),
    [(shard_twelve_tokens, "12 tokens; expected a multiple of 8"), (unshard_or_attend, "disagree on the function")],
)
def test_shards_that_do_not_fit_are_refused(function, message, world):
    assert all(message in str(outcome) for outcome in world.outcomes(4, function))


def test_a_group_is_required():
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard(zeros())


def decode(group, q, k, v, cuts, bad_rank=None, **options):
    """Rank r holds tokens cuts[s][r] to cuts[s][r + 1] of sequence s, in pages of 4 in reverse order."""
    rank = dist.get_rank(group)
    spans = [slice(*sequence[rank : rank + 2]) for sequence in cuts]
    caches = [torch.full_like(x, torch.nan) for x in (k, v)]
    for sequence, span in enumerate(spans):
        for cache, x in zip(caches, (k, v), strict=True):
            cache[sequence, : span.stop - span.start] = x[sequence, span]
    k_cache, v_cache = (cache.flatten(0, 1).unflatten(0, (-1, 4)).flip(0) for cache in caches)
    page_table = torch.arange(len(k_cache), dtype=torch.int32, device=q.device).flip(0).view(len(q), -1)
    kv_lens = torch.tensor([span.stop - span.start for span in spans], dtype=torch.int32, device=q.device)
    page_table += 1000 * (rank == bad_rank)
    return distributed.paged_attention(
        q, k_cache, v_cache, page_table, kv_lens, group=group, return_lse=True, **options
    )


def check_decode(run, problem, cuts, device="cpu", **keywords):
    q, k, v, options = make(problem, device)
    for out, lse in run(decode, q, k, v, cuts, **options, **keywords):
        assert out.dtype == q.dtype
        assert_attention(out, q, k, v, causal=True, **options)
        assert_lse(lse, reference.attention(q, k, v, causal=True, **options)[1], q.dtype, problem.softcap)


@pytest.mark.parametrize(
    ("q_len", "cuts", "keywords"),
    [
        (1, [(0, 13, 40), (0, 0, 40)], {}),
        (1, [(0, 0, 7, 40, 40), (0, 11, 12, 30, 40)], {}),
        (3, [(0, 20, 20, 35, 40), (0, 1, 9, 37, 40)], {"newest_rank": 3}),
    ],
)
def test_decode_over_a_sharded_cache(q_len, cuts, keywords, world):
    problem, size = small(q_len, kv_len=40, sinks=True, softcap=3.0, dtype=torch.bfloat16), len(cuts[0]) - 1
    check_decode(partial(world.results, size), problem, cuts, **keywords)


@pytest.mark.parametrize(("q_len", "bad_rank", "message"), [(1, 1, "page_table"), (2, None, "newest_rank is None")])
def test_every_rank_hears_why_decode_failed(q_len, bad_rank, message, world):
    q, k, v, _ = small(q_len, kv_len=8).make("cpu")
    outcomes = world.outcomes(2, decode, q, k, v, [(0, 4, 8)] * 2, bad_rank)
    assert all(isinstance(outcome, ValueError) and message in str(outcome) for outcome in outcomes)


next_step = []  # of the rank that has imported this module


def take_a_step(group, strategy, backward_next):
    dist.barrier()  # of the world, whose timeout leaves time to start
    q = zeros(requires_grad=True)
    forward = partial(distributed.attention, q, q, q, group=group, strategy=strategy)
    loss = forward().sum()
    next_step.append(loss.backward if backward_next else forward)


def go_on_without_rank_1(group):
    if dist.get_rank(group) == 1:
        os._exit(1)
    next_step.pop()()


@pytest.mark.parametrize(
    ("size", "strategy", "in_backward"), [(2, "ring", False), (2, "ulysses", True), (4, "ring", True)]
)
def test_a_rank_that_dies_gives_the_others_an_error(size, strategy, in_backward, tmp_path):
    with World(size, tmp_path, subgroups=[range(size)], timeout_seconds=TIMEOUT_SECONDS) as world:
        world.results(size, take_a_step, strategy, in_backward)
        start = time.monotonic()
        first, dead, *others = world.outcomes(size, go_on_without_rank_1)
        seconds = time.monotonic() - start
    assert dead is None
    assert all(isinstance(error, RuntimeError) for error in (first, *others))
    assert seconds < 1.9 * TIMEOUT_SECONDS  # one timeout, and room for a busy machine


def test_the_example_runs_under_torchrun():
    example = Path(__file__).parents[3] / "examples" / "context_parallel.py"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    printed = run_python(*launcher, example, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    differences = dict(re.findall(r"^(\w+): 256 tokens on 2 ranks .* by (\S+)$", printed, re.MULTILINE))
    assert list(differences) == STRATEGIES
    assert all(float(difference) < 1e-5 for difference in differences.values())


@pytest.mark.gpu
def test_nccl_with_a_group_of_one(tmp_path, monkeypatch):
    def run(function, *args, **kwargs):
        return [function(None, *args, **kwargs)]

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        for strategy in STRATEGIES:
            check_passes(run, Problem(600, causal=True, sinks=True), strategy, "cuda")
        # A ring of one sends nothing, so try the transfer by itself.
        sent = [randn(2, 300, 2, 128, seed=seed, device="cuda") for seed in (0, 1)]
        assert all(map(torch.equal, Ranks(None).pass_on(sent, 1)(), sent))
        check_decode(run, Problem(1, kv_len=300, sinks=True), [(0, 300)] * 2, "cuda")
    finally:
        dist.destroy_process_group()
