"""Score and mask functions against float64, alone and beside the other options."""

import pytest
import torch

import onchip
from functions import assert_all_close, check, operands, reference, table, with_gradients

DOCUMENT = torch.tensor([[0] * 30 + [1] * 100 + [2] * 80, [5] * 97 + [3] * 113])
PREFIX = torch.tensor([40, 120], dtype=torch.int32)
CHOSEN = table(150, 210).detach() > 0
MASKS = {
    "causal": lambda b, h, i, j: i >= j,
    "window_by_head": lambda b, h, i, j: (i - j).abs() <= 7 + 30 * h,
    "documents": lambda b, h, i, j: DOCUMENT[b, i] == DOCUMENT[b, j],
    "prefix": lambda b, h, i, j: (j < PREFIX[b]) | (j <= i),
    "neighbourhood": lambda b, h, i, j: ((i // 14 - j // 14).abs() <= 2) & ((i % 14 - j % 14).abs() <= 3),
    "disc": lambda b, h, i, j: torch.sqrt((i - 70.0) ** 2 + (j - 90.0) ** 2) < 60.3,
    "table": lambda b, h, i, j: CHOSEN[i, j],
    "keys_alone": lambda b, h, i, j: j % 3 != 0,
    "rows_alone": lambda b, h, i, j: i % 3 != 0,
    "nothing": lambda b, h, i, j: False,
}
SLOPES, RELATIVE, GATES, TEMPERATURE = table(4), table(4, 359), table(2, 210), table()
SCORES = {
    "alibi": (lambda s, b, h, i, j: s - torch.exp2(-2.0 * (h + 1)) * (i - j).abs(), ()),
    "learned_slopes": (lambda s, b, h, i, j: s + SLOPES[h] * (i - j) / 64, [SLOPES]),
    "softcap": (lambda s, b, h, i, j: 2 * torch.tanh(s / 2), ()),
    "relative": (lambda s, b, h, i, j: s + RELATIVE[h, i - j + 209], [RELATIVE]),
    "negative_indices": (lambda s, b, h, i, j: s + RELATIVE[-1, i - j], [RELATIVE]),
    "loaded_twice": (lambda s, b, h, i, j: s * GATES[b, i].sigmoid() - GATES[b, j], [GATES]),
    "computed_tensors": (lambda s, b, h, i, j: s * TEMPERATURE.exp() + GATES.cumsum(1)[b, j], [TEMPERATURE, GATES]),
    "no_score": (lambda s, b, h, i, j: GATES[b, j], [GATES]),
    "minus_infinity": (lambda s, b, h, i, j: torch.where(i > j + 9, s, -torch.inf), ()),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    check(operands(), mask_mod=MASKS[name])


@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("name", SCORES)
def test_scores(name, kv_heads):
    function, captured = SCORES[name]
    check(operands(kv_heads=kv_heads), function, MASKS["prefix"] if kv_heads == 2 else None, captured)


@pytest.mark.parametrize("sizes", [{"q_len": 1}, {"kv_len": 1}, {"q_len": 0}, {"batch": 0}])
def test_small_sides(sizes):
    check(operands(**sizes), SCORES["loaded_twice"][0], MASKS["documents"], [GATES])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_types(dtype):
    bias, buckets = RELATIVE.detach().to(dtype).requires_grad_(), DOCUMENT.to(torch.uint8)
    qkv = operands(dtype=torch.float32 if dtype == torch.float64 else dtype)
    check(qkv, lambda s, b, h, i, j: s.tanh() + bias[h, i + buckets[b, j]], MASKS["causal"], tolerance=1e-2)
    check(qkv, lambda s, b, h, i, j: s + bias[h, j], None, [bias], tolerance=1e-2)


def test_the_other_options_apply_too():
    qkv, bias, slopes = operands(), table(2, 1, 150, 210), torch.tensor([0.1, 0.0, 0.02, 0.3])
    function, leaves = SCORES["loaded_twice"][0], [*qkv, bias, GATES]
    options = {"softcap": 3.0, "bias": bias, "alibi_slopes": slopes, "mask": CHOSEN, "window": (100, 20)}
    actual = onchip.attention(*qkv, score_mod=function, mask_mod=MASKS["keys_alone"], return_lse=True, **options)
    expected = reference(
        *qkv,
        lambda s, b, h, i, j: function(3 * torch.tanh(s / 3), b, h, i, j) + bias - slopes[h] * (i + 60 - j).abs(),
        lambda b, h, i, j: CHOSEN & (j % 3 != 0) & (j >= i - 40) & (j <= i + 80),
    )
    assert_all_close(with_gradients(actual, leaves), with_gradients(expected, leaves))


def test_dropout_and_sinks_match_a_bias():
    qkv, sinks = operands(), table(4)
    options, leaves = {"sinks": sinks, "dropout": 0.3, "dropout_seed": 7, "return_lse": True}, [*qkv, sinks, GATES]
    actual = onchip.attention(*qkv, score_mod=lambda s, b, h, i, j: s + GATES[b, j], **options)
    expected = onchip.attention(*qkv, bias=GATES[:, None, None], **options)
    assert_all_close(with_gradients(actual, leaves), with_gradients(expected, leaves))


def test_a_packed_batch_counts_within_each_sequence():
    qkv, of_q, of_k = operands(batch=1), [0, 60, 150], [0, 130, 210]
    functions, leaves = (SCORES["loaded_twice"][0], MASKS["prefix"]), [*qkv, GATES]
    offsets = {"cu_seqlens_q": torch.tensor(of_q), "cu_seqlens_k": torch.tensor(of_k)}
    packed = [x[0] for x in qkv]
    actual = onchip.attention(*packed, score_mod=functions[0], mask_mod=functions[1], return_lse=True, **offsets)
    outs, lses = [], []
    for at in range(2):
        parts = [x[:, ends[at] : ends[at + 1]] for x, ends in zip(qkv, (of_q, of_k, of_k), strict=True)]
        out, lse = reference(*parts, *functions, first_batch=at)
        outs.append(out[0])
        lses.append(lse[0])
    assert_all_close(with_gradients(actual, leaves), with_gradients((torch.cat(outs), torch.cat(lses, 1)), leaves))


@pytest.mark.parametrize("q_len", [1, 5])
@torch.no_grad()
def test_paged_rows_are_positions(q_len):
    (q, k, v), lengths, bias = operands(q_len=q_len, kv_len=2048), torch.tensor([2000, 77]), table(4, 2048)
    pages = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    caches = [x.view(256, 16, 2, 16)[pages.argsort()] for x in (k, v)]
    functions = {
        "score_mod": lambda s, b, h, i, j: s + bias[h, (i - j).abs()],
        "mask_mod": lambda b, h, i, j: (j < 4 + b) | ((i - j < 900) & (j <= i)),
    }
    out, lse = onchip.paged_attention(q, *caches, pages.view(2, 128), lengths, return_lse=True, **functions)
    for at, length in enumerate(lengths.tolist()):
        one = q[at, None], k[at, None, :length], v[at, None, :length]
        expected = reference(*one, **functions, first_batch=at, first_row=length - q_len)
        assert_all_close((out[at, None], lse[at, None]), expected)


@torch.no_grad()
def test_out():
    qkv, out = operands(), torch.empty(2, 4, 150, 16).transpose(1, 2)
    assert onchip.attention(*qkv, mask_mod=MASKS["causal"], out=out) is out
    assert_all_close([out], reference(*qkv, mask_mod=MASKS["causal"])[:1])


def test_an_index_outside_a_tensor_reads_zero_and_gets_no_gradient():
    qkv, memory = operands(), torch.full((6, 60), torch.nan)
    inner = memory[1:5, 20:40].copy_(table(4, 20).detach()).requires_grad_()

    def guarded(s, b, h, i, j):
        return s + torch.where((i - j >= -20) & (i - j < 20), inner[h, (i - j).clamp(-20, 19)], 0)

    def unguarded(s, b, h, i, j):
        return s + inner[h, i - j] + inner[h + 4, j] + inner[h, (j + 1) * 2**55] + inner[h, -(2**63)] + inner[:0][h, j]

    actual = onchip.attention(*qkv, score_mod=unguarded, return_lse=True)
    assert_all_close(with_gradients(actual, [*qkv, inner]), with_gradients(reference(*qkv, guarded), [*qkv, inner]))


def test_hidden_keys_have_no_effect_whatever_they_hold():
    (q, k, v), function = operands(), SCORES["loaded_twice"][0]
    spoiled = [x.detach().clone().index_fill_(1, torch.arange(0, 210, 3), torch.nan) for x in (k, v)]
    results = [
        onchip.attention(q, *kv, score_mod=function, mask_mod=MASKS["keys_alone"], return_lse=True)
        for kv in (spoiled, (k, v))
    ]
    assert_all_close(*(with_gradients(result, [q, GATES]) for result in results), tolerance=0)


def test_gradients_have_the_same_bits_with_any_number_of_threads():
    qkv, threads, runs = operands(), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results = onchip.attention(*qkv, score_mod=SCORES["relative"][0], mask_mod=MASKS["prefix"], return_lse=True)
            runs.append(with_gradients(results, [*qkv, RELATIVE]))
    finally:
        torch.set_num_threads(threads)
    assert_all_close(*runs, tolerance=0)


@pytest.mark.gpu
def test_a_gpu_refuses_functions():
    q = torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(NotImplementedError, match="no GPU kernel for score_mod"):
        onchip.attention(q, q, q, score_mod=SCORES["softcap"][0])
    with pytest.raises(NotImplementedError, match="no GPU kernel for mask_mod"):
        onchip.prepare_mask(MASKS["causal"], 8, 8, device="cuda")
