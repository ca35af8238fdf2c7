"""Float64 attention with score and mask functions, and the comparison with it."""

import torch

import onchip


def operands(batch=2, q_len=150, kv_len=210, heads=4, kv_heads=2, dim=16, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(batch, q_len, heads, dim), *[(batch, kv_len, kv_heads, dim)] * 2]
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def table(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def index_grids(*sizes):
    """The four indices, as tensors that broadcast to [batch, heads, q_len, kv_len]."""
    return [torch.arange(size).view([-1] + [1] * (3 - side)) for side, size in enumerate(sizes)]


def dense_mask(mask_mod, *sizes):
    return torch.as_tensor(mask_mod(*index_grids(*sizes))).expand(sizes)


def reference(q, k, v, score_mod=None, mask_mod=None, first_batch=0, first_row=0):
    """Calls the functions once, on all scores. Returns the output and the LSE."""
    q, k, v = (x.double().transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    batch, head, row, key = index_grids(*scores.shape)
    indices = batch + first_batch, head, row + first_row, key
    if score_mod is not None:
        scores = score_mod(scores, *indices) + scores * 0
    if mask_mod is not None:
        scores = scores.masked_fill(~torch.as_tensor(mask_mod(*indices)), -torch.inf)
    is_keyless = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_keyless, 0)
    out = scores.softmax(-1).masked_fill(is_keyless, 0) @ v
    return out.transpose(1, 2), scores.logsumexp(-1).masked_fill(is_keyless[..., 0], -torch.inf)


def with_gradients(results, leaves):
    """The output, the LSE, and the gradients of a loss that depends on both."""
    out, lse = results
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16().double()
    loss = (out * weights).sum() + lse.nan_to_num(neginf=0).sum() * 0.25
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


def check(qkv, score_mod=None, mask_mod=None, captured=(), tolerance=2e-5):
    leaves = [*qkv, *captured]
    actual = onchip.attention(*qkv, score_mod=score_mod, mask_mod=mask_mod, return_lse=True)
    expected = reference(*qkv, score_mod, mask_mod)
    assert_all_close(with_gradients(actual, leaves), with_gradients(expected, leaves), tolerance)
