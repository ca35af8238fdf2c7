"""Float64 attention with score and mask functions, the comparison with it, and functions that several tests use."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch

import onchip
from checks import RESOLUTION, assert_close, assert_gradient, assert_lse, assert_out

on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def each_on(name, *, cpu, gpu, small=()):
    """Gives a test `name` and `device`. A GPU may get fewer values, as each function compiles for seconds."""
    marks = [[pytest.mark.gpu, *[pytest.mark.small] * (value in small)] for value in gpu]
    cases = [pytest.param(value, "cpu") for value in cpu]
    cases += [pytest.param(value, "cuda", marks=its) for value, its in zip(gpu, marks, strict=True)]
    return pytest.mark.parametrize((name, "device"), cases, ids=lambda value: str(value).removeprefix("torch."))


def operands(device, batch=2, q_len=150, kv_len=210, heads=4, kv_heads=2, dim=None, dtype=None, seed=0):
    """By default, narrow float32 heads on the CPU, and heads of 128 in bfloat16 on a GPU."""
    usual_dim, usual_dtype = (16, torch.float32) if device == "cpu" else (128, torch.bfloat16)
    generator, dim, dtype = torch.Generator().manual_seed(seed), dim or usual_dim, dtype or usual_dtype
    shapes = [(batch, q_len, heads, dim), *[(batch, kv_len, kv_heads, dim)] * 2]
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def table(device, *shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device).requires_grad_()


def t5_bucket(distance):
    """Of 32, as in T5's encoder. The small term keeps float32's log from deciding a tie at a power of 2."""
    size = distance.abs()
    far = 8 + (torch.log(size.float() / 8) / math.log(128 / 8) * 8 + 1e-3).long()
    return (distance > 0).long() * 16 + torch.where(size < 8, size, far.clamp(max=15))


@functools.cache
def variants(device, batch=2, q_len=150, kv_len=210):
    """Mask functions, and score functions with the tensors that they learn, for up to these sizes and 4 heads."""
    tokens, centre = max(q_len, kv_len), kv_len - 1
    places, sequences = torch.arange(tokens, device=device), torch.arange(batch, device=device)[:, None]
    # Numbers rise in even sequences and fall in odd ones.
    document = ((places + 70 * sequences) // (tokens * 3 // 7) + (places >= 30)) * (1 - sequences % 2 * 2)
    prefix = ((1 + 2 * sequences[:, 0]) * tokens // 5).int()
    chosen = table(device, 150, 210).detach() > 0
    masks = {
        "causal": lambda b, h, i, j: i >= j,
        "window_by_head": lambda b, h, i, j: (i - j).abs() <= 7 + tokens // 7 * h,
        "documents": lambda b, h, i, j: document[b, i] == document[b, j],
        "prefix": lambda b, h, i, j: (j < prefix[b]) | (j <= i),
        "neighbourhood": lambda b, h, i, j: ((i // 14 - j // 14).abs() <= 2) & ((i % 14 - j % 14).abs() <= 3),
        "disc": lambda b, h, i, j: torch.sqrt((i - 70.0) ** 2 + (j - 90.0) ** 2) < 60.3,
        "table": lambda b, h, i, j: chosen[i, j],
        "keys_alone": lambda b, h, i, j: j % 3 != 0,
        "rows_alone": lambda b, h, i, j: i % 3 != 0,
        "nothing": lambda b, h, i, j: False,
    }
    slopes, relative, near, buckets = (table(device, 4, *side) for side in ((), (q_len + centre,), (129,), (32,)))
    gates, temperature, pairs = table(device, batch, tokens), table(device), table(device, 37, 41)
    of_rows, of_keys = table(device, q_len, seed=2), table(device, kv_len, seed=3)
    scores = {
        "alibi": (lambda s, b, h, i, j: s - torch.exp2(-2.0 * (h + 1)) * (i - j).abs(), ()),
        "learned_slopes": (lambda s, b, h, i, j: s + slopes[h] * (i - j) / 64, [slopes]),
        "softcap": (lambda s, b, h, i, j: 2 * torch.tanh(s / 2), ()),
        "relative": (lambda s, b, h, i, j: s + relative[h, i - j + centre], [relative]),
        "clamped": (lambda s, b, h, i, j: s + near[h, (i - j).clamp(-64, 64) + 64], [near]),
        "t5": (lambda s, b, h, i, j: s + buckets[h, t5_bucket(j - i)], [buckets]),
        "negative_indices": (lambda s, b, h, i, j: s + relative[-1, i - j], [relative]),
        "row_and_key_apart": (lambda s, b, h, i, j: s * of_rows[i].sigmoid() + of_keys[j], [of_rows, of_keys]),
        "row_and_key": (lambda s, b, h, i, j: s + pairs[(i + 2 * j) % 37, j % 41], [pairs]),
        "loaded_twice": (lambda s, b, h, i, j: s * gates[b, i].sigmoid() - gates[b, j], [gates]),
        "computed_tensors": (lambda s, b, h, i, j: s * temperature.exp() + gates.cumsum(1)[b, j], [temperature, gates]),
        "no_score": (lambda s, b, h, i, j: gates[b, j], [gates]),
        "minus_infinity": (lambda s, b, h, i, j: torch.where(i > j + 9, s, -torch.inf), ()),
    }
    return SimpleNamespace(masks=masks, scores=scores, chosen=chosen, document=document)


def index_grids(device, *sizes):
    """The four indices, as tensors that broadcast to [batch, heads, q_len, kv_len]."""
    return [torch.arange(size, device=device).view([-1] + [1] * (3 - side)) for side, size in enumerate(sizes)]


def dense_mask(device, mask_mod, *sizes):
    return torch.as_tensor(mask_mod(*index_grids(device, *sizes)), device=device).expand(sizes)


def reference(q, k, v, score_mod=None, mask_mod=None, first_batch=0, first_row=0):
    """Calls the functions once, on all scores, and returns the output and the LSE.

    For 16-bit operands it rounds as unfused attention in their type would.
    """
    precision = q.dtype if q.element_size() == 2 else torch.float64

    def rounded(tensor):
        return tensor.to(precision).double()

    q, k, v = (x.double().transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = rounded(q @ k.mT * q.shape[-1] ** -0.5)
    batch, head, row, key = index_grids(q.device, *scores.shape)
    indices = batch + first_batch, head, row + first_row, key
    if score_mod is not None:
        scores = score_mod(scores, *indices) + scores * 0
    if mask_mod is not None:
        scores = scores.masked_fill(~torch.as_tensor(mask_mod(*indices), device=q.device), -torch.inf)
    is_keyless = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_keyless, 0)
    out = rounded(rounded(scores.softmax(-1).masked_fill(is_keyless, 0)) @ v)
    return out.transpose(1, 2), scores.logsumexp(-1).masked_fill(is_keyless[..., 0], -torch.inf)


def packed_reference(q, k, v, q_lens, kv_lens, *, counts_cached=False, **functions):
    """With `counts_cached`, rows are numbered as in `paged_attention`."""
    sequences = zip(q.split(q_lens), k.split(kv_lens), v.split(kv_lens), strict=True)
    first_rows = [(keys - rows) * counts_cached for rows, keys in zip(q_lens, kv_lens, strict=True)]
    results = [
        reference(*(x[None] for x in one), **functions, first_batch=at, first_row=first_rows[at])
        for at, one in enumerate(sequences)
    ]
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], 1)


def with_gradients(results, leaves, lse_weight=0.25):
    """The output, the LSE, and the gradients of a loss that depends on both."""
    out, lse = results
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(out.device).double()
    loss = (out * weights).sum() + lse.nan_to_num(neginf=0).sum() * lse_weight
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True) if leaves else ()
    return out.detach(), lse.detach(), *gradients


def assert_all_close(actual, expected, tolerance=2e-5):
    """The tolerance is a share of each tensor's largest finite element."""
    for place, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        largest = wanted.nan_to_num(neginf=0).abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(
            got.double(),
            wanted.double(),
            rtol=0,
            atol=tolerance * max(largest, 1),
            msg=lambda x, at=place: f"{at}: {x}",
        )


def assert_alike(actual, expected, tolerance=2e-5):
    """For what two of onchip's own calls give. In 16 bits they may round apart, by a few steps of their type."""
    if expected[0].element_size() != 2:
        assert_all_close(actual, expected, tolerance)
        return
    resolution = RESOLUTION[expected[0].dtype]
    assert_all_close(actual, expected, 3 * resolution)
    for place, pair in enumerate(zip(actual, expected, strict=True)):
        got, wanted = (x.detach().float().nan_to_num(neginf=0) for x in pair)
        assert (got - wanted).norm() <= 1.5 * resolution * wanted.norm(), place


def assert_results(results, qkv, expect, captured=(), *, tolerance=2e-5, slack=2e-3, lse_weight=0.25):
    """Compares an output and LSE, and the gradients of `qkv` and `captured`, with those of `expect(*qkv)`.

    `tolerance` is for float32. In 16 bits the bounds are those of `checks`, and `slack` is what approximate operations,
    such as a GPU's tanh, may add to a score. Results that have no graph are compared without gradients.
    """
    dtype, has_graph = qkv[0].dtype, results[0].requires_grad

    def found(results, qkv):
        return with_gradients(results, [*qkv, *captured] if has_graph else [], lse_weight)

    wide = [x.detach().double().requires_grad_(has_graph) for x in qkv]
    actual, exact = found(results, qkv), found(expect(*wide), wide)
    assert actual[0].dtype == dtype
    if dtype == torch.float32:
        assert_all_close(actual, exact, tolerance)
    elif actual[0].numel() == 0:
        assert_all_close(actual, exact, 0)
    else:
        unfused = found(expect(*qkv), qkv)
        assert_lse(actual[1], exact[1], dtype, slack=slack)
        assert_out(actual[0], exact[0], unfused[0], dtype)
        for place, gradients in enumerate(zip(actual[2:], exact[2:], unfused[2:], strict=True)):
            if place < 3:
                assert_gradient(f"d_{'qkv'[place]}", *gradients, dtype)
            else:
                _assert_captured_gradient(f"the gradient of tensor {place - 3}", *gradients, exact[0], dtype)


def _assert_captured_gradient(name, actual, exact, unfused, out, dtype):
    """Each row adds the rounding of its output, which unfused attention cancels, and an element may sum many rows."""
    actual, exact, unfused = (x.double().flatten() for x in (actual, exact, unfused))
    norms = out.norm(dim=-1)
    of_outputs = norms.max() * max(norms.numel() / exact.numel(), 1) ** 0.5
    allowed = 3 * (unfused - exact).abs().max() + RESOLUTION[dtype] * (exact.abs() + exact.abs().mean() + of_outputs)
    assert_close(name, actual, exact, allowed + 1e-4)


def check(qkv, score_mod=None, mask_mod=None, captured=(), **bounds):
    results = onchip.attention(*qkv, score_mod=score_mod, mask_mod=mask_mod, return_lse=True)
    assert_results(
        results, qkv, functools.partial(reference, score_mod=score_mod, mask_mod=mask_mod), captured, **bounds
    )
