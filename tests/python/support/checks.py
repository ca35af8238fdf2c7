"""Judges results against float64, allowing about the error that unfused attention makes in the same type."""

import torch

import onchip
import reference
from problems import randn

# The relative error that is always allowed. Float32's covers a long sum and an approximate exp, not one rounding.
RESOLUTION = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2.0**-18}
HINTS = ("max_seqlen_q", "max_seqlen_k", "deterministic", "dropout_seed", "max_multiprocessors")


def check_forward(q, k, v, **options):
    """Checks out and LSE, and returns them. The CPU also gets the same values in float32, which shows finer faults."""
    described = reference_options(q, k, options)
    exact = reference.attention(q, k, v, **described)
    for dtype in reversed(_types_to_check(q)):
        inputs = [tensor.to(dtype) for tensor in (q, k, v)]
        out, lse = onchip.attention(*inputs, return_lse=True, **options)
        assert (out.dtype, out.device) == (dtype, q.device)
        assert_lse(lse, exact[1], dtype, options.get("softcap"))
        assert_out(out, exact[0], reference.attention(*inputs, precision=dtype, **described)[0], dtype)
    return out, lse


def assert_attention(out, q, k, v, **options):
    """Checks an output that the caller has computed."""
    described = reference_options(q, k, options)
    exact, unfused = (reference.attention(q, k, v, precision=p, **described)[0] for p in (torch.float64, q.dtype))
    assert_out(out, exact, unfused, q.dtype)


def check_eight_bits(q, k, v, precision, **options):
    """Allows about the error of exact attention on inputs that are rounded to E4M3, and as much again for weights.

    INT8's LSE may be off by only half as much.
    """
    described = reference_options(q, k, options)
    exact = reference.attention(q, k, v, **described)
    rounded = reference.attention(*(reference.round_to_e4m3(tensor) for tensor in (q, k, v)), **described)
    packing = {name: options.pop(name, None) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    operands = onchip.quantize(q, k, v, precision=precision, **packing)
    out, lse = onchip.attention(*operands, return_lse=True, **options)
    assert (out.dtype, out.device, lse.dtype) == (q.dtype, q.device, torch.float32)

    # The LSE comes first: if it is right, the fault is in V or in the second product.
    error, rounding, _ = _errors("lse", lse.mT[..., None], exact[1].mT[..., None], rounded[1].mT[..., None])
    rounding = rounding / 2 if precision == "int8" else rounding
    _assert_within("lse", error, 3 * rounding.max() + 0.02, _sides(out))
    _assert_within("lse (root mean square)", _rms(error), 2 * _rms(rounding) + 0.01)

    error, rounding, size = _errors("out", out, exact[0], rounded[0])
    allowed = 2 * _rms(rounding, -1).maximum(_rms(rounding)) + (_rms(size, -1) + _rms(size)) / 16
    _assert_within("out (root mean square of a row)", _rms(error, -1), allowed, _sides(out)[:-1])
    rows = tuple(range(out.dim() - 1))
    allowed = 3 * _rms(rounding, rows).maximum(_rms(rounding)) + _rms(size) / 16
    _assert_within("out (root mean square of a channel)", _rms(error, rows), allowed, ("channel",))
    _assert_within("out (root mean square)", _rms(error), 1.3 * _rms(rounding) + _rms(size) / 40)
    # In one call a GPU rounds Q within its kernel, and without an LSE most blocks take other code.
    if q.is_cuda and q.dtype == torch.bfloat16:
        assert_same_bits(onchip.attention(q, k, v, precision=precision, **packing, **options), out)
    return out, lse


def assert_close(name, actual, expected, allowed):
    """Element by element; `allowed` is absolute, and a number or a tensor."""
    error, _, _ = _errors(name, actual, expected, expected)
    _assert_within(name, error, torch.as_tensor(allowed, device=error.device), _sides(actual))


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def check_backward(q, k, v, *, d_out=None, through=("out",), wanted=("q", "k", "v", "sinks", "bias"), **options):
    """Checks the gradients of a random linear loss on the results named in `through`, and returns them by name."""
    if d_out is None:
        d_out = randn(*q.shape[:-1], v.shape[-1], seed=1, device=q.device, dtype=q.dtype)
    seeds = {"out": d_out, "lse": randn(*q.shape[:-1], seed=2, device=q.device, dtype=torch.float32).mT}
    seeds = {name: seeds[name] for name in through}
    described = reference_options(q, k, options)
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), seeds, wanted, **described)
    for dtype in reversed(_types_to_check(q)):
        inputs = [tensor.to(dtype) for tensor in (q, k, v)]
        actual = gradients(onchip.attention, *inputs, seeds, wanted, return_lse=True, **options)
        unfused = gradients(reference.attention, *inputs, seeds, wanted, precision=dtype, **described)
        for name in actual:
            # A narrow bias has a narrow gradient, whatever the type of the rest.
            resolution = max(dtype, actual[name].dtype, key=lambda dtype: RESOLUTION.get(dtype, 0))
            assert_gradient(f"d_{name}", actual[name], exact[name], unfused[name], resolution)
    return actual


def assert_gradients(found, q, k, v, seeds, **options):
    """Checks gradients, by name, that the caller has computed."""
    exact = gradients(reference.attention, q.double(), k.double(), v.double(), seeds, found, **options)
    unfused = gradients(reference.attention, q, k, v, seeds, found, precision=q.dtype, **options)
    for name, gradient in found.items():
        assert_gradient(f"d_{name}", gradient, exact[name], unfused[name], q.dtype)


def gradients(function, q, k, v, seeds, wanted=("q", "k", "v"), **options):
    """The gradients of `function`, which gives (out, lse), when those of its results are `seeds`."""
    arguments = {"q": q, "k": k, "v": v, **options}
    leaves = {name: arguments[name].detach().requires_grad_() for name in wanted if arguments.get(name) is not None}
    results = dict(zip(("out", "lse"), function(**arguments | leaves), strict=True))
    outputs, given = [results[name] for name in seeds], [seeds[name].to(results[name].dtype) for name in seeds]
    found = torch.autograd.grad(outputs, list(leaves.values()), given, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def reference_options(q, k, options):
    described = {name: value for name, value in options.items() if name not in HINTS}
    if options.get("dropout"):
        described["keep"] = dropout_mask(q.shape, k.shape, **options).to(q.device)
    return described


def dropout_mask(q_shape, k_shape, *, device="cpu", dropout, dropout_seed, **options):
    """What dropout keeps, as [..., row, head, key]: equal scores and one-hot values copy it to the output."""
    width, dtype = 128, torch.float32 if device == "cpu" else torch.bfloat16
    q, k = (torch.zeros(*shape[:-1], width, dtype=dtype, device=device) for shape in (q_shape, k_shape))
    packing = {name: options[name].to(device) for name in ("cu_seqlens_q", "cu_seqlens_k") if name in options}
    keys = torch.arange(k_shape[-3], device=device)
    for start in options["cu_seqlens_k"].tolist() if packing else []:
        keys[start:] = torch.arange(len(keys) - start, device=device)
    blocks = []
    for first in range(0, int(keys.max()) + 1, width):
        one_hot = keys[:, None, None] == torch.arange(first, first + width, device=device)
        v = one_hot.to(dtype).expand(k.shape).contiguous()
        blocks.append(onchip.attention(q, k, v, dropout=dropout, dropout_seed=dropout_seed, **packing) != 0)
    return torch.cat(blocks, dim=-1)[..., : k_shape[-3]]


def assert_out(out, exact, unfused, dtype):
    """Row by row, so that a fault in a row of small values cannot hide behind the rounding of large ones."""
    error, unfused_error, size = _errors("out", out, exact, unfused)
    error, unfused_error, size = _rms(error, -1), _rms(unfused_error, -1), _rms(size, -1)
    if out.shape[-1] < 32:  # too few values for a row's own errors to say much
        unfused_error = unfused_error + 3 * _rms(unfused_error)
    allowed = 2 * unfused_error + RESOLUTION[dtype] * (size + size.mean())
    _assert_within("out (root mean square of a row)", error, allowed, _sides(out)[:-1])
    _assert_within("out (root mean square)", _rms(error), 2 * _rms(unfused_error) + RESOLUTION[dtype] * _rms(size) / 2)


def assert_lse(lse, exact, dtype, softcap=None, slack=0.0):
    assert (lse.dtype, lse.shape) == (torch.float32, exact.shape)
    # The GPU's tanh is good to 11 bits.
    absolute = 2e-5 if dtype == torch.float32 else 1e-3 * (1 + min(softcap or 0, 8))
    same = (lse == exact) | (lse.isnan() & exact.isnan())
    error = (lse - exact).abs().masked_fill(same, 0)
    allowed = absolute + slack + 4e-6 * exact.nan_to_num(0, 0, 0).abs()
    _assert_within("lse", error, allowed, ("batch", "head", "row")[-lse.dim() :])


def assert_gradient(name, actual, exact, unfused, dtype):
    """Not row by row: where a row's terms cancel, the rounding of the output decides its error."""
    error, unfused_error, size = _errors(name, actual, exact, unfused)
    if error.numel() == 0:
        return
    cancellation = 3e-5  # what float32 leaves of terms near 1 that sum to nothing
    if name == "d_sinks":  # a few long sums, any of which unfused attention may get right by luck
        _assert_within(name, error, 4 * unfused_error.max() + 2 * RESOLUTION[dtype] * (size.max() + 1), ("head",))
        return
    allowed = 3 * unfused_error.max() + RESOLUTION[dtype] * size.max() + 10 * cancellation
    sides = ("batch", "head", "row", "key")[4 - actual.dim() :] if name == "d_bias" else _sides(actual)
    _assert_within(name, error, allowed, sides)
    allowed = 2 * _rms(unfused_error) + RESOLUTION[dtype] * _rms(size) / 2 + cancellation
    _assert_within(f"{name} (root mean square)", _rms(error), allowed)


def with_peak_bytes(function):
    """The result of `function`, and the most GPU memory that it held, before the allocator's rounding."""
    if not torch.cuda.is_initialized():
        return function(), 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return function(), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def assert_same_bits(actual, expected, name="result"):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[actual.element_size()]
    different = actual.detach().view(integer) != expected.detach().view(integer)
    assert not different.any(), f"{name} differs in {_where(different, _sides(actual))}"


def _types_to_check(q):
    return [q.dtype, torch.float32] if q.is_cpu and q.dtype != torch.float32 else [q.dtype]


def _errors(name, actual, exact, unfused):
    """Both errors and the exact size, after checking that NaN and infinity are where they belong and nowhere else."""
    assert actual.shape == exact.shape
    actual, exact = actual.detach().double(), exact.detach().double()
    finite = exact.isfinite()
    for what, wrong in (("not finite", finite & ~actual.isfinite()), ("finite", ~finite & actual.isfinite())):
        assert not wrong.any(), f"{name} is wrongly {what} in {_where(wrong, _sides(actual))}"
    unfused_error = (unfused.detach() - exact).nan_to_num(0, 0, 0)
    return [values.abs().masked_fill(~finite, 0) for values in (actual - exact, unfused_error, exact)]


def _assert_within(name, error, allowed, sides=()):
    wrong = ~(error <= allowed)
    if wrong.any():
        worst = (error / allowed).nan_to_num(torch.inf, torch.inf).masked_fill(~wrong, 0).argmax()
        place = [int(index) for index in torch.unravel_index(worst.cpu(), error.shape)] if sides else []
        raise AssertionError(
            f"{name} is off by {error.flatten()[worst]:.3g} where {allowed.expand_as(error).flatten()[worst]:.3g} is "
            f"allowed, at {dict(zip(sides, place, strict=True))}; wrong in {_where(wrong, sides)}"
        )


def _rms(values, dim=None):
    return values.square().mean(dim).sqrt().nan_to_num(0, torch.inf)


def _sides(tensor):
    return ("batch", "token", "head", "channel")[-tensor.dim() :] if tensor.dim() > 1 else ("head",)


def _where(wrong, sides):
    wrong = wrong.cpu()
    text = f"{int(wrong.sum())} of {wrong.numel()} places"
    for side, name in enumerate(sides[: wrong.dim()]):
        indices = wrong.movedim(side, 0).reshape(wrong.shape[side], -1).any(1).nonzero().flatten().tolist()
        text += f"; {name} {_runs(indices)} of {wrong.shape[side]}"
    return text


def _runs(indices):
    present = set(indices)
    firsts, lasts = ([index for index in indices if index + step not in present] for step in (-1, 1))
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return ",".join(runs[:12]) + (",..." if len(runs) > 12 else "")
