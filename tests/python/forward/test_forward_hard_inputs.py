"""Inputs that have broken other attention libraries."""

import pytest
import torch

import onchip
import reference
from catalogue import BAD_OFFSETS, each
from checks import assert_attention, assert_same_bits, check_forward
from problems import Problem, randn
from processes import run_python


@each(
    [
        Problem(5, 0, small=True),
        Problem(5, 0, sinks=True),
        Problem(0, 5, small=True),
        Problem(0, 0),
        Problem(5, 5, batch=0, small=True),
        Problem((0, 0), (0, 0)),
        Problem((0, 0), (3, 4)),
        Problem((3, 200), (0, 0), small=True),
        Problem((0, 0), margins=(4, 4)),
        Problem((), margins=(0, 7)),
    ]
)
def test_nothing_to_attend(problem, device):
    q, k, v, options = problem.make(device)
    out, _ = check_forward(q, k, v, **options | {"causal": True})
    assert not out.any()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("poisoned", "clean"), [(slice(50, 130), slice(0, 50)), (slice(0, 50), slice(50, 130))])
def test_poison_stays_in_its_sequence(poisoned, clean, poison, causal, device):
    q, k, v, options = Problem((50, 80), causal=causal).make(device)
    expected = onchip.attention(q, k, v, **options)
    for tensor in (v, k, q):
        tensor[poisoned] = poison
        out = onchip.attention(q, k, v, **options)
        assert_same_bits(out[clean], expected[clean])
        assert not out[poisoned].isfinite().any()


def test_poison_stays_in_its_batch_entry_and_head(device):
    q, k, v, _ = Problem(50, batch=3).make(device)
    v[1, :, 0] = torch.nan
    out, _ = check_forward(q, k, v)
    assert out.isnan().sum() == out[1, :, :2].numel()


@pytest.mark.small
def test_tokens_after_the_last_sequence_are_zero(device):
    q, k, v, options = Problem((50, 80), margins=(0, 30), causal=True).make(device)
    out, lse = check_forward(q, k, v, **options)
    assert not out[130:].any()
    assert lse[:, 130:].isneginf().all()


def test_rows_before_the_window_see_nothing(device):
    q, k, v, _ = Problem(200, 8).make(device)
    out, lse = check_forward(q, k, v, window=(None, 16))
    assert not out[:, :176].any()
    assert lse[..., :176].isneginf().all()
    assert lse[..., 176:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_one_token_with_a_huge_score(sign, dtype, device):
    q = torch.full((1, 1, 1, 128), 49152, dtype=dtype, device=device)
    v = randn(1, 1, 1, 128, seed=0, device=device, dtype=dtype)
    out, _ = check_forward(q, sign * q, v)
    assert_same_bits(out, v)


def test_scale_zero_gives_the_running_mean(device):
    q, k, v, _ = Problem(300, heads=2).make(device)
    out, _ = check_forward(q, k, v, causal=True, scale=0.0)
    counts = torch.arange(1, 301, device=device)[:, None, None]
    torch.testing.assert_close(out.double(), v.double().cumsum(1) / counts, atol=1e-4, rtol=2**-7)


@pytest.mark.parametrize("sign", [1, -1])
def test_no_finite_number_stands_in_for_the_mask(sign, device):
    q, k, v, _ = Problem(300).make(device)
    q.zero_()[..., 0] = 2.0**60
    k.zero_()[..., 0] = sign * 2.0**60
    check_forward(q, k, v, causal=True)


@pytest.mark.parametrize("hidden", [slice(0, 400), slice(130, 390), slice(1, None)])
def test_scores_of_minus_infinity_hide_their_keys(hidden, device):
    q, k, v, _ = Problem(100, 500).make(device)
    q[..., 0] = 1
    k[:, hidden, :, 0] = -torch.inf
    out, _ = check_forward(q, k, v)
    assert out.isfinite().all()


@pytest.mark.parametrize("kv_len", [300, 6_000])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_shows_exactly_where_it_is_used(name, kv_len, device):
    q, k, v, _ = Problem(140, kv_len, batch=1).make(device)
    {"q": q, "k": k, "v": v}[name][0, -70, 1, 5] = torch.nan
    # A masked NaN in V may reach other rows of its sequence, as it does in unfused attention.
    out, _ = check_forward(q, k, v, causal=name != "v")
    assert out.isnan().any()


def test_infinite_value_reaches_only_its_channel(device):
    q, k, v, _ = Problem(140, 300).make(device)
    v[0, 200, 1, 5] = torch.inf
    out, _ = check_forward(q, k, v)
    assert out[0, :, 2:, 5].isposinf().all()


def test_infinite_score_is_not_hidden(device):
    q, k, v, _ = Problem(300).make(device)
    q[..., 0] = 1
    k[:, 200, :, 0] = torch.inf
    out = onchip.attention(q, k, v, causal=True)
    assert out[:, 200:].isnan().all()
    assert_attention(out[:, :200], q[:, :200], k[:, :200], v[:, :200], causal=True)


def test_largest_float16_values_do_not_overflow(device):
    q, k, v, _ = Problem(100, 500, dtype=torch.float16).make(device)
    out = onchip.attention(q, k, v.fill_(60_000))
    torch.testing.assert_close(out, torch.full_like(out, 60_000), atol=0, rtol=2e-3)


@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(70_000, 1, 1), (1, 70_000, 70_000), (1, 70_000, 1)])
def test_counts_beyond_a_grid_side(batch, heads, kv_heads, device):
    q, k, v, options = Problem(2, batch=batch, heads=heads, kv_heads=kv_heads, dim=8, causal=True).make(device)
    check_forward(q, k, v, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_every_short_length(causal, device):
    q, k, v, _ = Problem(270, batch=1, heads=1, kv_heads=1).make(device)
    errors = []
    for length in range(1, 271):
        inputs = [tensor[:, :length] for tensor in (q, k, v)]
        exact, _ = reference.attention(*inputs, causal=causal)
        errors.append(((onchip.attention(*inputs, causal=causal) - exact).norm(dim=-1) / exact.norm(dim=-1)).max())
    assert [length for length, error in enumerate(torch.stack(errors).tolist(), 1) if not error < 0.01] == []


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("bad", BAD_OFFSETS, ids=str)
def test_bad_offsets_are_an_error_on_the_cpu(bad, name):
    q, k, v, options = Problem((100, 100, 100)).make("cpu")
    with pytest.raises(ValueError, match=name):
        onchip.attention(q, k, v, **options | {name: torch.tensor(bad, dtype=torch.int32)})


@pytest.mark.gpu
@pytest.mark.small
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("bad", BAD_OFFSETS, ids=str)
def test_bad_offsets_stay_inside_the_tensors_on_the_gpu(bad, name):
    q, k, v, options = Problem((100, 100, 100), causal=True).make("cuda")
    buffer = torch.zeros(1_500, *q.shape[1:], dtype=q.dtype, device="cuda")
    bad = torch.tensor(bad, dtype=torch.int32, device="cuda")
    onchip.attention(q, k, v, out=buffer[600:900], **options | {name: bad})
    assert not buffer[:600].any()
    assert not buffer[900:].any()
    check_forward(q, k, v, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(("bad", "first_wrong"), [([0, 100, 200, 301], 200), ([0, 100, 50, 300], 0)], ids=str)
def test_bad_offsets_give_nan_on_the_gpu(bad, first_wrong, name):
    q, k, v, options = Problem((100, 100, 100), causal=True).make("cuda")
    expected = onchip.attention(q, k, v, **options)
    out = torch.zeros_like(q)
    onchip.attention(q, k, v, out=out, **options | {name: torch.tensor(bad, dtype=torch.int32, device="cuda")})
    assert out[first_wrong:].isnan().all()
    assert_same_bits(out[:first_wrong], expected[:first_wrong])


@pytest.mark.gpu
def test_bad_offsets_are_an_error_on_the_gpu_when_checking():
    script = """
import torch, onchip
q = torch.ones(300, 1, 128, dtype=torch.bfloat16, device="cuda")
good, bad = (torch.tensor(offsets, dtype=torch.int32, device="cuda") for offsets in ([0, 99, 300], [0, 99, 301]))
try:
    onchip.attention(q, q, q, cu_seqlens_q=good, cu_seqlens_k=bad)
except ValueError as error:
    print(error)
assert onchip.attention(q, q, q, cu_seqlens_q=good, cu_seqlens_k=good).equal(q)
"""
    assert "cu_seqlens_k" in run_python("-c", script, ONCHIP_CHECK="1")
