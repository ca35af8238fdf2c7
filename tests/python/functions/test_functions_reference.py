"""Score and mask functions against float64, alone and beside the other options."""

from functools import partial

import pytest
import torch

import onchip
from checks import assert_same_bits
from functions import (
    assert_alike,
    assert_all_close,
    assert_results,
    check,
    each_on,
    on_a_gpu,
    operands,
    packed_reference,
    reference,
    table,
    variants,
    with_gradients,
)
from paged import Paged
from problems import offsets

MASKS, SCORES = list(variants("cpu").masks), list(variants("cpu").scores)
# Head dim, KV heads of 4, tokens as queries and keys, score function and mask.
LONG = {
    "d64": (64, 4, 1500, 1500, "clamped", "documents"),
    "d64 grouped": (64, 1, 2100, 3000, None, "neighbourhood"),
    "d128": (128, 4, 2500, 2500, "relative", None),
    "d128 grouped": (128, 2, 3000, 2177, "t5", "prefix"),
    "d256": (256, 4, 1700, 1900, "softcap", "documents"),
    "d256 grouped": (256, 1, 1601, 1601, "row_and_key_apart", "window_by_head"),
    "d512": (512, 4, 1500, 1555, "alibi", "prefix"),
    "d512 grouped": (512, 2, 1537, 1500, "clamped", "window_by_head"),
}


@each_on("name", cpu=MASKS, gpu=["causal", "disc", "table", "rows_alone", "nothing"], small=["table"])
def test_masks(name, device):
    check(operands(device), mask_mod=variants(device).masks[name])


@each_on("name", cpu=SCORES, gpu=["learned_slopes", "row_and_key", "computed_tensors"], small=["row_and_key"])
def test_scores_under_a_mask(name, device):
    function, captured = variants(device).scores[name]
    check(operands(device), function, variants(device).masks["prefix"], captured)


@each_on("name", cpu=SCORES, gpu=["negative_indices", "no_score", "minus_infinity"])
def test_scores_without_groups(name, device):
    function, captured = variants(device).scores[name]
    check(operands(device, kv_heads=4), function, None, captured)


@pytest.mark.parametrize("name", LONG)
def test_long_sequences_and_wide_heads(name, device):
    dim, kv_heads, q_len, kv_len, score, mask = LONG[name]
    batch = 2
    if device == "cpu":  # its tiles are smaller, and the reference is slow
        batch, q_len, kv_len = (1, q_len, kv_len) if name == "d64" else (2, q_len // 12, kv_len // 12)
    found = variants(device, batch, q_len, kv_len)
    function, captured = found.scores.get(score, (None, ()))
    check(operands(device, batch, q_len, kv_len, 4, kv_heads, dim), function, found.masks.get(mask), captured)


def test_few_queries_over_many_keys(device):
    """The keys are split among the SMs, and the mask leaves some of the parts with none."""
    kv_len = 2_000 if device == "cpu" else 20_000
    function, captured = variants(device, 2, 3, kv_len).scores["relative"]
    qkv = operands(device, q_len=3, kv_len=kv_len)
    check(qkv, function, lambda b, h, i, j: (j < 5 + i) | (j > kv_len // 5 * (h + b + 1)), captured)


def test_small_sides(device):
    found = variants(device)
    function, captured = found.scores["loaded_twice"]
    for sizes in ({"q_len": 1}, {"kv_len": 1}, {"q_len": 0}, {"batch": 0}):
        check(operands(device, **sizes), function, found.masks["documents"], captured)


@each_on("dtype", cpu=[torch.bfloat16, torch.float16, torch.float64], gpu=[torch.bfloat16, torch.float16])
def test_types(dtype, device):
    found = variants(device)
    bias, other = table(device, 4, 359).detach().to(dtype).requires_grad_(), table(device, 4, 359).detach().to(dtype)
    buckets = found.document.abs().to(torch.uint8)

    def function(s, b, h, i, j):
        return s.tanh() + other[h, i + buckets[b, j]] + bias[h, j]

    def expect(*qkv):
        wide = bias.double()  # so that its gradient is not summed in 16 bits
        return reference(*qkv, lambda s, b, h, i, j: s.tanh() + other[h, i + buckets[b, j]] + wide[h, j], causal)

    qkv, causal = operands(device, dtype=None if dtype == torch.float64 else dtype), found.masks["causal"]
    assert_results(onchip.attention(*qkv, score_mod=function, mask_mod=causal, return_lse=True), qkv, expect, [bias])


def test_a_learned_bias_and_the_other_options_apply_too(device):
    qkv, bias, found = operands(device), table(device, 2, 1, 150, 210), variants(device)
    (function, captured), slopes = found.scores["loaded_twice"], torch.tensor([0.1, 0.0, 0.02, 0.3], device=device)
    options = {"softcap": 3.0, "bias": bias, "alibi_slopes": slopes, "mask": found.chosen, "window": (100, 20)}
    results = onchip.attention(*qkv, score_mod=function, mask_mod=found.masks["keys_alone"], return_lse=True, **options)

    def score_mod(s, b, h, i, j):
        return function(3 * torch.tanh(s / 3), b, h, i, j) + bias - slopes[h] * (i + 60 - j).abs()

    def mask_mod(b, h, i, j):
        return found.chosen & (j % 3 != 0) & (j >= i - 40) & (j <= i + 80)

    assert_results(results, qkv, partial(reference, score_mod=score_mod, mask_mod=mask_mod), [bias, *captured])


def test_a_dense_mask_and_a_function_each_empty_tiles(device):
    qkv, places = operands(device, q_len=400, kv_len=520), torch.arange(520, device=device)
    dense = torch.stack([places[:400, None] // 256 == places // 256, (places[:400, None] + places) % 5 != 0])[:, None]
    causal = variants(device).masks["causal"]
    for mask in (dense, onchip.prepare_mask(dense)):
        results = onchip.attention(*qkv, mask=mask, mask_mod=causal, return_lse=True)
        assert_results(results, qkv, partial(reference, mask_mod=lambda b, h, i, j: dense & (i >= j)))


def test_dropout_and_sinks_match_a_bias(device):
    qkv, sinks, gates = operands(device), table(device, 4), table(device, 2, 210)
    options, leaves = {"sinks": sinks, "dropout": 0.3, "dropout_seed": 7, "return_lse": True}, [*qkv, sinks, gates]
    actual = onchip.attention(*qkv, score_mod=lambda s, b, h, i, j: s + gates[b, j], **options)
    expected = onchip.attention(*qkv, bias=gates[:, None, None], **options)
    assert_alike(with_gradients(actual, leaves), with_gradients(expected, leaves))


def with_nan(tensor, where):
    """NaN in those tokens. Gradients still reach `tensor`, there too."""
    return tensor + torch.where(where, torch.nan, 0).to(tensor.dtype)[:, None, None]


@pytest.mark.small
def test_a_packed_batch_counts_within_each_sequence(device):
    q_lens, kv_lens = [0, 60, 0, 290, 7, 1, 0], [0, 130, 40, 301, 0, 200, 0]
    q, k, v = qkv = [x[0].detach().requires_grad_() for x in operands(device, 1, sum(q_lens), sum(kv_lens))]
    function, captured = variants(device, 7, 301, 301).scores["loaded_twice"]
    functions = {"score_mod": function, "mask_mod": lambda b, h, i, j: ((j < 20 * b) | (j <= i)) & (j % 7 != 3)}
    hidden = torch.cat([torch.arange(length, device=device) % 7 == 3 for length in kv_lens])
    options = {"cu_seqlens_q": offsets(q_lens, device), "cu_seqlens_k": offsets(kv_lens, device), "return_lse": True}
    expect = partial(packed_reference, q_lens=q_lens, kv_lens=kv_lens, **functions)
    for hint in (None, 301, 1, 100_000):
        hints = {"max_seqlen_q": hint, "max_seqlen_k": hint}
        results = onchip.attention(q, with_nan(k, hidden), with_nan(v, hidden), **functions, **options, **hints)
        assert_results(results, qkv, expect, captured)


PAGED = {
    "decode": Paged((2000, 77, 1, 1100), group=2),
    "drafts": Paged((2000, 77), q_len=5, group=2),
    "prefill": Paged((700, 200), q_len=200, group=2, page_size=64),
    "packed": Paged((1500, 0, 300, 77, 9), q_len=(1, 0, 150, 3, 0), group=2),
    "fp8 decode": Paged((2000, 77), group=2, fp8="token"),
    "fp8 prefill": Paged((700, 200), q_len=200, group=2, fp8="head"),
    "not causal": Paged((300, 77), q_len=20, group=1, kv_heads=4, dim=64, causal=False),
}


@pytest.mark.parametrize("name", PAGED)
@torch.no_grad()
def test_paged_rows_are_positions_and_hidden_tokens_have_no_effect(name, device):
    problem, bias = PAGED[name], table(device, 4, 2048)
    call, kv_lens, is_packed = problem.make(device), list(problem.kv_lens), isinstance(problem.q_len, tuple)
    q_lens = list(problem.q_len) if is_packed else [problem.q_len] * len(kv_lens)
    q, k, v = call.q.flatten(0, -3), call.contents("k"), call.contents("v")

    def score_mod(s, b, h, i, j):
        return s + bias[h, (i - j).abs()]

    def mask_mod(b, h, i, j):
        return ((j < 4 + b) | (i - j < 500 + 100 * h)) & (j % 7 != 3)

    hidden = torch.cat([torch.arange(length, device=device) % 7 == 3 for length in kv_lens])
    _, pages, places = (index[hidden] for index in call.slots())
    for cache in (call.k_cache, call.v_cache):
        cache.view(torch.uint8)[pages, places] = 0xFF  # NaN in every type
    out, lse = call.run(score_mod=score_mod, mask_mod=mask_mod)

    def expect(q, *_):
        def keeps(b, h, i, j):
            return mask_mod(b, h, i, j) & ((j <= i) | (not problem.causal))

        return packed_reference(q, k, v, q_lens, kv_lens, counts_cached=True, score_mod=score_mod, mask_mod=keeps)

    results = (out, lse) if is_packed else (out.flatten(0, 1), lse.transpose(0, 1).flatten(1))
    # A scaled key may be rounded to the type of q, which moves a score by up to that share of itself.
    assert_results(results, [q], expect, slack=0.04 if problem.fp8 else 0)


@torch.no_grad()
def test_out(device):
    qkv, causal = operands(device), variants(device).masks["causal"]
    out = qkv[0].new_empty(2, 4, 150, qkv[0].shape[-1]).transpose(1, 2)
    results = onchip.attention(*qkv, mask_mod=causal, out=out, return_lse=True)
    assert results[0] is out
    assert_results(results, qkv, partial(reference, mask_mod=causal))


@pytest.mark.small
def test_an_index_outside_a_tensor_reads_zero_and_gets_no_gradient(device):
    qkv, memory = operands(device), torch.full((6, 60), torch.nan, device=device)
    inner = memory[1:5, 20:40].copy_(table(device, 4, 20).detach()).requires_grad_()

    def guarded(s, b, h, i, j):
        return s + torch.where((i - j >= -20) & (i - j < 20), inner[h, (i - j).clamp(-20, 19)], 0)

    def unguarded(s, b, h, i, j):
        return s + inner[h, i - j] + inner[h + 4, j] + inner[h, (j + 1) * 2**55] + inner[h, -(2**63)] + inner[:0][h, j]

    results = onchip.attention(*qkv, score_mod=unguarded, return_lse=True)
    assert_results(results, qkv, partial(reference, score_mod=guarded), [inner])


def test_integers_beyond_32_bits(device):
    """Each result would differ if an operand were cut to its low word."""
    stamps, bias = 2**40 + torch.arange(210, device=device) * 2**30, table(device, 11)
    check(
        operands(device),
        lambda s, b, h, i, j: s + bias[(i * 40_000_003 * j + h * 2**33) % 11],
        lambda b, h, i, j: (stamps[i] - stamps[j] < 50 * 2**30) & ((j << 32) // (2**32 + 1) % 5 != 0),
        [bias],
    )


def test_hidden_keys_have_no_effect_whatever_they_hold(device):
    q, k, v = qkv = operands(device)
    (function, captured), keeps = variants(device).scores["loaded_twice"], variants(device).masks["keys_alone"]
    spoiled = [with_nan(x, torch.arange(210, device=device) % 3 == 0) for x in (k, v)]
    attend = partial(onchip.attention, q, score_mod=function, mask_mod=keeps, return_lse=True)
    assert_results(attend(*spoiled), qkv, partial(reference, score_mod=function, mask_mod=keeps), captured)
    if device == "cpu":
        assert_all_close(*(with_gradients(attend(*kv), [q, *captured]) for kv in (spoiled, (k, v))), tolerance=0)


@pytest.mark.parametrize("hide", ["causal", "mask_mod"])
def test_a_function_may_be_nan_or_infinite_at_hidden_pairs(hide, device):
    qkv, gain, causal = operands(device, kv_len=150), table(device, 4), variants(device).masks["causal"]

    def function(s, b, h, i, j, distance=lambda x: x):
        return (s / 4 + gain[h]) * torch.log(distance(i - j) + 1)

    options = {"causal": True} if hide == "causal" else {"mask_mod": causal}
    results = onchip.attention(*qkv, score_mod=function, return_lse=True, **options)
    expect = partial(reference, score_mod=partial(function, distance=torch.abs), mask_mod=causal)
    assert_results(results, qkv, expect, [gain])


def test_a_function_may_be_nan_outside_the_sequence(device):
    """A tile's padding lies before the first row, or after the last row or key."""
    gain = table(device, 4)

    def function(s, b, h, i, j):
        return torch.sqrt(i) * s / 8 + gain[h] * torch.log((150 - i) * (210 - j)) + 1 / torch.sqrt(210 - j)

    check(operands(device), function, None, [gain])


def test_rows_wholly_at_the_lowest_float(device):
    """Their scores are equal, though float32's LSE cannot tell how many they are."""
    qkv, lowest = operands(device), torch.finfo(torch.float32).min

    def function(s, b, h, i, j, level=lowest):
        return torch.where((i < 70) | (i % 5 == 0), level, torch.where(j % 3 == 0, lowest, s))

    out, lse = onchip.attention(*qkv, score_mod=function, return_lse=True)
    rows = torch.arange(150, device=device)
    is_low = (rows < 70) | (rows % 5 == 0)
    assert (lse[..., is_low] < 0.99 * lowest).all()

    def expect(*qkv):
        out, lse = reference(*qkv, partial(function, level=0.0))
        return out, lse.masked_fill(is_low, 0)

    assert_results((out, lse.masked_fill(is_low, 0)), qkv, expect)


def test_gradients_have_the_same_bits_with_any_number_of_threads():
    qkv, threads, runs, found = operands("cpu"), torch.get_num_threads(), [], variants("cpu")
    function, captured = found.scores["relative"]
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results = onchip.attention(*qkv, score_mod=function, mask_mod=found.masks["prefix"], return_lse=True)
            runs.append(with_gradients(results, [*qkv, *captured]))
    finally:
        torch.set_num_threads(threads)
    assert_all_close(*runs, tolerance=0)


def test_deterministic_gradients_repeat_however_a_tensor_is_indexed(device):
    length = 150 if device == "cpu" else 1500
    qkv, found = operands(device, 2, length, length), variants(device, 2, length, length)
    parts = [found.scores[name] for name in ("row_and_key_apart", "relative", "clamped", "row_and_key")]
    gain, keeps = table(device, 4), found.masks["prefix"]
    captured = [gain, *(tensor for _, tensors in parts for tensor in tensors)]

    def function(s, b, h, i, j):
        for part, _ in parts:
            s = part(s, b, h, i, j)
        return s * gain[h] / 2

    attend = partial(onchip.attention, *qkv, score_mod=function, mask_mod=keeps, deterministic=True, return_lse=True)
    first, *others = (with_gradients(attend(), [*qkv, *captured]) for _ in range(4))
    for run in others:
        for place, pair in enumerate(zip(run, first, strict=True)):
            assert_same_bits(*pair, f"result {place}")
    assert_results(attend(), qkv, partial(reference, score_mod=function, mask_mod=keeps), captured)


@on_a_gpu
def test_a_captured_tensor_on_another_device_is_refused(device):
    with pytest.raises(ValueError, match="is on the CPU; it must be on GPU"):
        onchip.attention(*operands(device), score_mod=variants("cpu").scores["relative"][0])
    with pytest.raises(ValueError, match="prepared on cpu, but q is on cuda"):
        onchip.attention(*operands(device), mask=onchip.prepare_mask(variants("cpu").masks["causal"], 150, 210))
