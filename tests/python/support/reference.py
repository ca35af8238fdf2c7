"""Unfused, differentiable attention: exact in float64, or rounded as a model in a narrower type would round it."""

import itertools

import torch


def attention(q, k, v, *, precision=torch.float64, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    """Gives (out, lse). `keep` is dropout's mask, shaped as q with keys in place of the dim."""
    working = torch.float64 if precision == torch.float64 else torch.float32
    q, k, v = (tensor.to(working) for tensor in (q, k, v))
    if cu_seqlens_q is None:
        return _dense(q, k, v, precision, **options)
    return _packed(q, k, v, precision, cu_seqlens_q.tolist(), cu_seqlens_k.tolist(), **options)


def merge(outs, lses):
    lses = torch.stack(list(lses)).double()
    weights = lses.softmax(0).mT[..., None]
    return (weights * torch.stack([out.double() for out in outs])).sum(0), lses.logsumexp(0)


def round_to_e4m3(tensor):
    """With a scale for each row."""
    scale = tensor.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (tensor.float() / scale).to(torch.float8_e4m3fn).float() * scale


def _packed(q, k, v, precision, q_offsets, k_offsets, *, alibi_slopes=None, keep=None, **options):
    before, *queries, after = _split(q, q_offsets)
    keys, values = _split(k, k_offsets)[1:-1], _split(v, k_offsets)[1:-1]
    heads = q.shape[1]
    keyless_lse = q.new_full((heads,), -torch.inf) if options.get("sinks") is None else options["sinks"].to(q.dtype)
    outs = [q.new_zeros(len(before), heads, v.shape[-1])]
    lses = [keyless_lse[:, None].expand(-1, len(before))]
    for index, sequence in enumerate(zip(queries, keys, values, strict=True)):
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes[index] if alibi_slopes.dim() == 2 else alibi_slopes
        if keep is not None:
            options["keep"] = keep[None, q_offsets[index] : q_offsets[index + 1], :, : len(keys[index])]
        out, lse = _dense(*(tensor[None] for tensor in sequence), precision, **options)
        outs.append(out[0])
        lses.append(lse[0])
    outs.append(q.new_zeros(len(after), heads, v.shape[-1]))
    lses.append(keyless_lse[:, None].expand(-1, len(after)))
    return torch.cat(outs), torch.cat(lses, dim=1)


def _split(tokens, offsets):
    return tokens.split([end - begin for begin, end in itertools.pairwise([0, *offsets, len(tokens)])])


def _dense(
    q,
    k,
    v,
    precision,
    *,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    mask=None,
    bias=None,
    dropout=0.0,
    keep=None,
    **bounds,
):
    def rounded(tensor):
        return tensor.to(precision).to(q.dtype)

    batch, q_len, heads, dim = q.shape
    kv_len, group = k.shape[1], heads // k.shape[2]
    q = q.transpose(1, 2)
    k, v = (tensor.transpose(1, 2).repeat_interleave(group, dim=1) for tensor in (k, v))
    positions = torch.arange(q_len, device=q.device)[:, None] + kv_len - q_len
    keys = torch.arange(kv_len, device=q.device)[None, :]

    scores = rounded(q @ k.mT * (dim**-0.5 if scale is None else scale))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(q.dtype)[..., None, None] * (positions - keys).abs()
    logits = _filled(scores, ~_visible(positions, keys, **bounds), -torch.inf)
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf)
    if sinks is not None or kv_len == 0:
        sink = q.new_full((heads,), -torch.inf) if sinks is None else sinks.to(q.dtype)
        logits = torch.cat([logits, sink[:, None, None].expand(batch, heads, q_len, 1)], dim=-1)

    keyless = logits.detach().amax(-1, keepdim=True) == -torch.inf
    logits = _filled(logits, keyless, 0)
    lse = logits.logsumexp(-1).masked_fill(keyless[..., 0], -torch.inf)
    probabilities = _filled(logits.softmax(-1), keyless, 0)[..., :kv_len]
    if keep is not None:
        probabilities = probabilities * keep.transpose(1, 2) / (1 - dropout)
    return rounded(rounded(probabilities) @ v).transpose(1, 2), lse


def _filled(tensor, where, value):
    """Passes over the scores take much of the tests' time, and most would fill nothing."""
    return tensor.masked_fill(where, value) if where.any() else tensor


def _visible(positions, keys, *, causal=False, window=None, chunk=None):
    left, right = window or (None, None)
    visible = torch.ones(positions.shape[0], keys.shape[1], dtype=torch.bool, device=keys.device)
    if causal:
        visible &= keys <= positions
    if left is not None:
        visible &= keys >= positions - left
    if right is not None:
        visible &= keys <= positions + right
    if chunk:
        visible &= keys // chunk == positions // chunk
    return visible


def rotated(tensor, positions, rotary_cos, rotary_sin, rotary_interleaved=False):
    cos, sin = (table.double()[positions].unsqueeze(-2) for table in (rotary_cos, rotary_sin))
    pairs, tensor = cos.shape[-1], tensor.double()
    first = slice(0, 2 * pairs, 2) if rotary_interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if rotary_interleaved else slice(pairs, 2 * pairs)
    x, y = tensor[..., first], tensor[..., second]
    tensor[..., first], tensor[..., second] = x * cos - y * sin, y * cos + x * sin
    return tensor
