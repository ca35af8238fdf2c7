"""Makes the call that a case describes, and judges its results."""

import torch

import onchip
from checks import assert_same_bits
from generated import inputs
from generated.caches import Pages
from generated.inputs import Source, Tokens, storage
from generated.model import Model, Rounding, roundoff, underflow
from generated.verdict import Verdict
from paged import E4M3, as_integers, key_rotation
from reference import rotated


def check(case, device):
    """Gives each result's largest error as a share of its bound, or raises an AssertionError."""
    verdict = Verdict()
    call = {"paged": _paged, "append": _append, "merge": _merge}.get(case.kind.call, _attention)
    call(case, Tokens(case, case.q_lens, device), verdict)
    return verdict.settle()


def _attention(case, queries, verdict):
    device, precision = queries.device, case.kind.precision
    keys = Tokens(case, case.kv_lens, device)
    q, k, v = (tensor.to(case.kind.dtype) for tensor in inputs.qkv(case, device))
    options, keeps = inputs.score_options(case, device), None
    if case.mask:
        options["mask"] = inputs.mask(case, device)
    if case.bias:
        options["bias"] = inputs.bias(case, device)
    if "indices" in case.kind:
        listed, options["mask"] = inputs.indices(case, queries, keys)
    seed = case.seed * 0x9E37_79B9_7F4A_7C15 % 2**63
    if case.dropout:
        keeps = inputs.dropout_keeps(seed, (len(q), case.heads, queries.longest, keys.longest), case.dropout, device)
    rounding = _fp8_rounding(v) if precision else Rounding.of(q.dtype)
    model = Model(q, k, v, queries, keys, rounding, dropout=case.dropout, keeps=keeps, **options)

    if case.poison:
        unseen = model.unseen_keys(case.poison)
        k, v = k.masked_fill(unseen, torch.nan), v.masked_fill(unseen, torch.inf if case.seed % 2 else torch.nan)
    given = zip("qkv", (queries, keys, keys), (q, k, v), case.layouts, strict=False)
    options |= {name: tokens.given(tensor, layout) for name, tokens, tensor, layout in given}
    options |= inputs.running_options(case)
    if "indices" in case.kind:
        options |= {"indices": listed, "mask": None}
    if "v_in_k" in case.kind:
        options["v"] = options["k"][..., : case.kind.v_dim]
    packing = {"cu_seqlens_q": queries.offsets(), "cu_seqlens_k": keys.offsets()} if case.packed else {}
    if case.two_steps:
        operands = onchip.quantize(*(options[name] for name in "qkv"), precision=precision, **packing)
        options |= zip("qkv", operands, strict=True)
    else:
        options |= packing | {"precision": precision}
    if case.dropout:
        options |= {"dropout": case.dropout, "dropout_seed": inputs.upload([seed], device) if case.int64 else seed}
    if case.mask and case.mask.prepared:
        options["mask"] = onchip.prepare_mask(options["mask"])
    wanted = () if precision or case.out else case.wanted
    leaves = {name: options[name].detach().requires_grad_() for name in wanted if name in options}

    results = _forward(onchip.attention, options | leaves, case, queries, model, verdict)
    if precision and q.is_cuda and not case.out:  # without an LSE, most blocks take other code
        assert_same_bits(onchip.attention(**options), results[0])
    if precision:  # its bounds are so wide that errors of their size everywhere would be a fault too
        verdict.add_mean("out", 0.15 + max(min(queries.longest, keys.longest), 1) ** -0.5)
    if leaves:
        _backward(results, leaves, case, queries, keys, model, verdict)


def _fp8_rounding(v):
    """Tensor cores drop what lies 13 bits below a sum of E4M3 products, which the largest values lead."""
    largest = v.abs().amax().double().clamp(min=3) if v.numel() else 3
    return Rounding(roundoff(E4M3), 2.0**-13 * largest / 3, operands=roundoff(E4M3), quantized=True)


def _forward(function, options, case, queries, model, verdict):
    given_out = inputs.new_out(case, queries) if case.out else None
    out, lse = function(**options, out=given_out, return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.float32 if case.float32_out else case.kind.dtype, torch.float32)
    exact, allowed = model.lse()
    keyless = options["sinks"].detach() if case.sinks else -torch.inf
    verdict.add("lse", lse.mT, queries.gathered(exact, keyless), queries.gathered(allowed, 1e-5))
    verdict.add("out", out, *(queries.gathered(part, 0) for part in model.out(out.dtype)))
    if case.out:
        assert out is given_out
        verdict.add_count("elements written around out", (~storage(out).isnan()).sum() - (~out.isnan()).sum())
    return out, lse


def _backward(results, leaves, case, queries, keys, model, verdict):
    source, dtype = Source(case, "gradients", queries.device), case.kind.dtype
    shape = (len(case.q_lens), queries.longest, case.heads)
    d_out = source.normal(*shape, case.kind.v_dim)
    if "d_out_mean" in case.hazards:
        d_out = d_out + 4 * source.normal(case.kind.v_dim)
    d_lse = source.normal(*shape) * queries.exist[..., None] * case.d_lse
    # A wrong output is reported as such, and must not spoil the bounds of the gradients.
    saved_out = queries.padded(results[0].detach()).nan_to_num(0, 0, 0)

    gain = 2.0**case.loss_scale
    if dtype == torch.float16:  # as a loss scaler would, back off until nothing overflows
        trial = [bounded.exact for bounded in model.gradients(d_out, d_lse, saved_out).values()]
        largest = torch.cat([tensor.flatten() for tensor in (*trial, d_out.double(), d_out.new_ones(1))]).abs().amax()
        gain = inputs.power_of_two_below(2**14 / largest).clamp(max=gain)
    d_out, d_lse = (d_out * gain).to(dtype), d_lse * gain

    seeds = [queries.given(d_out, case.layouts[3]), queries.gathered(d_lse, 0).mT][: 1 + case.d_lse]
    found = torch.autograd.grad(results[: len(seeds)], list(leaves.values()), seeds)
    centres_keys = d_out.is_cuda and "indices" not in case.kind
    expected = model.gradients(d_out, d_lse, saved_out, model.centres() if centres_keys else None)
    for name, gradient in zip(leaves, found, strict=True):
        tokens = {"q": queries, "k": keys, "v": keys}.get(name)
        verdict.add(f"d_{name}", gradient, *(tokens.gathered(part, 0) if tokens else part for part in expected[name]))


def _paged(case, queries, verdict):
    device, dtype = queries.device, case.kind.dtype
    keys = Tokens(case, case.kv_lens, device)
    pages = Pages(case, keys)
    q, *kv = inputs.qkv(case, device)
    rotation = key_rotation(case.kind.dim).to(device) if "int8_cache" in case.kind else None
    if rotation is not None:
        kv[0] = kv[0] @ rotation.float().T
    q, stored, options = q.to(dtype), [pages.store(values) for values in kv], inputs.score_options(case, device)
    sparsity = {}
    if "indices" in case.kind:
        listed, options["mask"] = inputs.indices(case, queries, keys)
        sparsity = {"indices": listed, "mask": None}
    if "tree" in case.kind:
        sparsity["mask"], options["mask"] = inputs.tree(case, queries, keys)
    if "v_in_k" in case.kind:
        stored[1] = stored[0][0][..., : case.kind.v_dim], stored[0][1]
    rounding = _cache_rounding(case, stored[1][1])
    k, v = (pages.read(*pair) for pair in stored)
    model = Model(q, k if rotation is None else k @ rotation, v, queries, keys, rounding, **options)

    used = pages.slots_of(~model.unseen_keys("all").all(2)[..., 0] if case.poison else keys.exist)
    for name, pair in zip("kv", stored, strict=True):
        options[f"{name}_cache"], options[f"{name}_scale"] = pages.given(*pair, used)
    if "v_in_k" in case.kind:
        options |= {"v_cache": options["k_cache"][..., : case.kind.v_dim], "v_scale": options["k_scale"]}
    options |= sparsity
    options |= inputs.running_options(case) | {
        "q": queries.given(q, case.layouts[0]),
        "page_table": pages.table(used),
        "kv_lens": pages.lengths,
        "cu_seqlens_q": queries.offsets() if case.packed else None,
        "share_prefixes": case.cache.share_prefixes,
    }
    _forward(onchip.paged_attention, options, case, queries, model, verdict)


def _cache_rounding(case, v_scales):
    """Over 8 bits, decode holds weights times V's scales in float16, and prefill widens K and V to Q's type."""
    dtype = case.kind.dtype
    if v_scales is None:
        return Rounding.of(dtype)
    lost = underflow(torch.float16) * (v_scales.amax() / v_scales.amin()).double()
    if "int8_cache" in case.kind:  # Q or K is rounded after a rotation
        return Rounding(roundoff(dtype), lost, operands=roundoff(dtype), quantized=True)
    return Rounding(roundoff(dtype), lost, operands=0.0 if case.cache.exact_scales else roundoff(dtype))


def _append(case, new, verdict):
    device, kind = new.device, case.kind
    keys, source = Tokens(case, case.kv_lens, device), Source(case, "append", device)
    pages = Pages(case, keys)
    q, *kv = inputs.qkv(case, device)
    places = torch.arange(new.longest, device=device) + (keys.counts - new.counts)[:, None]
    written = new.exist & (keys.counts > 0)[:, None]
    places = places.clamp(0, max(keys.longest - 1, 0))
    is_new = keys.exist & (torch.arange(keys.longest, device=device) >= (keys.counts - new.counts)[:, None])
    old_slots, new_slots = pages.slots_of(keys.exist & ~is_new), pages.slots_of(is_new)

    def at_places(padded):
        """From the padded keys to the padded new tokens."""
        padded = torch.cat([padded, padded.new_zeros(len(padded), 1, *padded.shape[2:])], 1)
        return padded[torch.arange(len(padded), device=device)[:, None], places]

    rotary, positions = {}, places
    if case.rotary:
        angles = 3 * source.normal(keys.longest + 1, case.rotary.pairs)
        tables = (
            table.to(torch.float32 if case.rotary.float32 else kind.dtype) for table in (angles.cos(), angles.sin())
        )
        rotary = dict(
            zip(("rotary_cos", "rotary_sin"), tables, strict=True), rotary_interleaved=case.rotary.interleaved
        )
    options = rotary | {"cu_seqlens": new.offsets() if case.packed else None}
    if case.rotary and case.rotary.positions:
        positions = (7 * places + 3) % (keys.longest + 1)
        options["positions"] = new.gathered(positions, 0).to(inputs.index_dtype(case))

    tokens = {"q": q.to(kind.dtype)} | {name: at_places(x).to(kind.dtype) for name, x in zip("kv", kv, strict=True)}
    options |= {name: new.given(tokens[name], layout) for name, layout in zip(tokens, case.layouts, strict=False)}
    for name, values in zip("kv", kv, strict=True):
        options[f"{name}_cache"], options[f"{name}_scale"] = pages.given(*pages.store(values), old_slots)
    targets = [f"{name}_{part}" for name in "kv" for part in ("cache", "scale")[: 1 + ("dynamic_fp8" in kind)]]
    before = {name: storage(options[name]).clone() for name in targets}
    q_out = onchip.append_kv(page_table=pages.table(), kv_lens=pages.lengths, **options)

    for name, tensor in tokens.items():
        exact, allowed = tensor.double(), 0
        if rotary and name != "v":
            allowed = 2.0**-21 * exact.abs().amax(-1, keepdim=True)
            exact = rotated(exact, positions, **rotary)
            allowed = allowed + exact.abs() * roundoff(kind.dtype) + underflow(kind.dtype)
        if name == "q":
            actual = new.padded(q_out)
        else:
            scales = options[f"{name}_scale"]
            actual = at_places(pages.read(options[f"{name}_cache"], scales))
            if kind.has_scaled_cache:
                largest = exact.abs().amax(-1, keepdim=True) if scales.dim() == 3 else 448 * pages.each_token(scales)
                exact = exact.clamp(-largest.double(), largest.double())
                # Half a step of E4M3, normal or subnormal, for a scale up to twice the tightest.
                allowed = allowed + (exact.abs() + allowed) * roundoff(E4M3) + largest / 448 * 2 * underflow(E4M3)
        verdict.add(name, actual.where(written[..., None, None], exact), exact, allowed)
    for name, bits in before.items():
        tensor = options[name]
        changed = as_integers(storage(tensor)) != as_integers(bits)
        changed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).masked_fill_(
            new_slots.view(*new_slots.shape, *[1] * (tensor.dim() - 2)), False
        )
        verdict.add_count(f"elements of {name} changed outside the new tokens", changed.sum())


def _merge(case, queries, verdict):
    """Some parts have no keys in some rows, and hold NaN there."""
    source, kind = Source(case, "merge", queries.device), case.kind
    count = source.rng.choice([1, 2, 2, 3, 8, 32, 33, 70])
    shape = (len(case.q_lens), queries.longest, case.heads)
    count = min(count, max(2_000_000 // max(torch.Size(shape).numel() * kind.v_dim, 1), 2))
    outs = source.normal(count, *shape, kind.v_dim) + 30 * ("v_mean" in case.hazards)
    lses = source.normal(count, *shape) * (30 if "peaked" in case.hazards else 2) + 1e4 * ("k_mean" in case.hazards)
    lses = lses.masked_fill(source.normal(count, *shape) > 0.8, -torch.inf)
    dtypes = [kind.dtype if index % 2 == 0 or not case.int64 else torch.float32 for index in range(count)]
    outs = [queries.gathered(out.to(dtype), 0) for out, dtype in zip(outs, dtypes, strict=True)]
    lses = torch.stack([queries.gathered(lse, -torch.inf) for lse in lses])
    parts = [
        inputs.laid_out(out.masked_fill(lse[..., None] == -torch.inf, torch.nan), case.layouts[index % 4])
        for index, (out, lse) in enumerate(zip(outs, lses, strict=True))
    ]
    out, lse = onchip.merge(parts, [lse.mT if index % 2 else lse.mT.contiguous() for index, lse in enumerate(lses)])
    assert out.dtype == (kind.dtype if len(set(dtypes)) == 1 else torch.float32)

    exact_lse = lses.double().logsumexp(0)
    terms = lses.double().softmax(0).nan_to_num(0)[..., None] * torch.stack([out.double() for out in outs])
    # Differences of LSEs are exact, or nearly so, but a running LSE is rounded at its own size.
    slack = 2.0**-21 * (exact_lse.nan_to_num(0, 0, 0).abs() + count + 16)
    verdict.add("lse", lse.mT, exact_lse, slack)
    allowed = slack[..., None] * terms.abs().sum(0) + roundoff(out.dtype) * terms.sum(0).abs() + underflow(out.dtype)
    verdict.add("out", out, terms.sum(0), allowed * (1 + roundoff(out.dtype)))
