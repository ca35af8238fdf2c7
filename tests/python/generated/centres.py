"""The centres from which the GPU's backward pass measures the keys for dQ, by the rule that docs/kernels.md gives."""

import torch
from torch.nn.functional import pad

_HIDING_BIAS = -1000


def centres_of(k, queries, keys, visible, mask, bias):
    """[sequences, kv_heads, 1, dim], for `k` with heads before tokens. `visible` is what causal and the like allow."""
    count, kv_heads, length, dim = k.shape
    if not visible.numel():
        return k.new_zeros(count, kv_heads, 1, dim)
    sampled = _sampled(visible.any(2)[:, 0])[:, None, :].expand(count, kv_heads, length)

    own_row = (torch.arange(length, device=k.device) - (keys.counts - queries.counts)[:, None]).clamp(min=0)
    own_row = own_row.clamp(max=queries.longest - 1)[:, None, None, :].expand(count, kv_heads, 1, length)
    for kept in (mask, None if bias is None else bias > _HIDING_BIAS):
        if kept is not None:
            first_heads = kept.expand(count, max(kept.shape[1], kv_heads), queries.longest, length)
            first_heads = first_heads[:, :: first_heads.shape[1] // kv_heads]
            sampled = sampled & first_heads.gather(2, own_row)[:, :, 0]

    sampled = sampled[..., None]
    samples = sampled.sum(2, keepdim=True).double()
    mean, square = (x.where(sampled, 0).sum(2, keepdim=True) / samples for x in (k, k.square()))
    stands_out = mean.square() > (1 / 8 + 16 / samples + 64 / samples**2) * (square - mean.square())
    largest_of_four = pad(k.abs(), (0, -dim % 4)).unflatten(-1, (-1, 4)).amax(-1)
    limit = 2 * largest_of_four.where(sampled, torch.inf).amin(2, keepdim=True).repeat_interleave(4, -1)[..., :dim]
    return mean.clamp(-limit, limit).where(stands_out, 0)


def _sampled(seen):
    size = seen.sum(-1, keepdim=True)
    spacing = torch.minimum(-(-size // 64), (-(-size // 512)).clamp(min=8)).clamp(min=1)
    return seen & ((seen.cumsum(-1) - 1) % spacing == spacing // 2)
