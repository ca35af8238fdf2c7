"""The entrants of a case with contiguous K and V, and the parts that other kinds of case reuse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import onchip
from onchip._scalars import Precision
from onchip._tools.bench import flash_attention
from onchip._tools.bench.cases import Case
from onchip._tools.bench.results import (
    DEFAULT_SDPA,
    DETERMINISTIC,
    INT8,
    INT8_QUANTIZING,
    OURS,
    PLAIN_E4M3,
    QUANTIZER,
    QUANTIZING,
    UNQUANTIZED,
)
from onchip.compat import fa3

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "fused": SDPBackend.FLASH_ATTENTION,  # PyTorch's name for its fused CPU kernel too
}

Forward = Callable[[], torch.Tensor]
# Does only the timed work. Returns the output or the gradients in onchip's layout, or () if there is none to compare.
Call = Callable[[], Sequence[torch.Tensor]]
# For each entrant, a function that prepares its call. If that fails, only that entrant is skipped.
Lineup = dict[str, Callable[[], Call]]


@dataclass(frozen=True)
class Inputs:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    d_out: torch.Tensor | None = None


def random_inputs(case: Case, device: str) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    backward = case.measure == "backward"

    def normal(length: int, heads: int, dim: int) -> torch.Tensor:
        tokens = (sum(case.packed),) if case.packed else (case.batch, length)
        return torch.randn(*tokens, heads, dim, generator=generator, device=device, dtype=getattr(torch, case.dtype))

    return Inputs(
        q=normal(case.q_len, case.heads, case.head_dim).requires_grad_(backward),
        k=normal(case.kv_len, case.kv_heads, case.head_dim).requires_grad_(backward),
        v=normal(case.kv_len, case.kv_heads, case.v_head_dim).requires_grad_(backward),
        d_out=normal(case.q_len, case.heads, case.v_head_dim) if backward else None,
    )


def lineup(case: Case, device: str) -> Lineup:
    inputs = random_inputs(case, device)

    def entrant(make: Callable[..., Forward], **keywords: Any) -> Callable[[], Call]:
        return lambda: timed_pass(make(case, inputs, **keywords), inputs)

    if case.measure == "host":
        return {OURS: entrant(ours), DEFAULT_SDPA: entrant(sdpa, backend=None)}
    if precision := case.precision:
        found: Lineup = {
            OURS: entrant(_ours_on_quantized, precision=precision),
            QUANTIZING: entrant(ours, precision=precision),
            QUANTIZER: lambda: partial(_quantize, inputs, precision),
            UNQUANTIZED: entrant(ours),
        }
        if case.fp8:
            found[INT8] = entrant(_ours_on_quantized, precision="int8")
            found[INT8_QUANTIZING] = entrant(ours, precision="int8")
            found[PLAIN_E4M3] = entrant(_ours_on_e4m3)
            found |= {"cudnn": entrant(sdpa, backend="cudnn"), "fa3": entrant(_flash_attention, peer="fa3")}
        return found
    found = {OURS: entrant(ours)}
    if case.measure == "backward" and device != "cpu":
        found[DETERMINISTIC] = entrant(ours, deterministic=True)
    found |= {name: entrant(sdpa, backend=name) for name in BACKENDS}
    if case.is_sparse:
        found["flash"] = entrant(_flash_varlen)
    return found | {peer: entrant(_flash_attention, peer=peer) for peer in flash_attention.MODULES}


def timed_pass(forward: Forward, inputs: Inputs, *more_leaves: torch.Tensor) -> Call:
    """The backward pass if the inputs hold an output gradient, else the forward one."""
    if inputs.d_out is None:
        return lambda: (forward(),)
    out = forward()
    leaves = (inputs.q, inputs.k, inputs.v, *more_leaves)
    return partial(torch.autograd.grad, out, leaves, inputs.d_out.view(out.shape), retain_graph=True)


def offsets(lengths: Sequence[int], device: torch.device | str) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def ours(case: Case, inputs: Inputs, **keywords: Any) -> Forward:
    if case.window is not None:
        keywords["window"] = (case.window, 0)
    return partial(onchip.attention, inputs.q, inputs.k, inputs.v, **_options(case, inputs), **keywords)


def sdpa(case: Case, inputs: Inputs, backend: str | None, attn_mask: torch.Tensor | None = None) -> Forward:
    """Without a backend, gives the bare call, for host timing: `sdpa_kernel` and a transpose would add to it."""
    causal = case.causal and case.q_len > 1
    if case.window is not None:
        raise NotImplementedError("PyTorch has no sliding window for this backend")
    if case.softcap:
        raise NotImplementedError("PyTorch has no softcap for this backend")
    if len(set(case.packed)) > 1:
        raise NotImplementedError("PyTorch has no packed batch of unequal lengths for this backend")
    if causal and case.q_len != case.kv_len:
        raise NotImplementedError("PyTorch aligns a causal mask with the first key, not the last")
    q, k, v = (x.view(case.batch, -1, *x.shape[-2:]).transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    grouped = case.kv_heads != case.heads
    attend = partial(scaled_dot_product_attention, q, k, v, attn_mask, is_causal=causal, enable_gqa=grouped)
    if backend is None:
        return attend

    def forward() -> torch.Tensor:
        with sdpa_kernel(BACKENDS[backend]):
            return attend().transpose(1, 2)

    return forward


def _options(case: Case, inputs: Inputs) -> dict[str, Any]:
    """The keywords that onchip and FlashAttention share."""
    keywords: dict[str, Any] = {"causal": case.causal}
    if case.softcap:
        keywords["softcap"] = case.softcap
    if case.packed:
        keywords |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets(case.packed, inputs.q.device))
        keywords |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(case.packed))
    return keywords


def _flash_attention(case: Case, inputs: Inputs, peer: str) -> Forward:
    return _through_interface(flash_attention.interface(peer), case, inputs)


def _ours_on_e4m3(case: Case, inputs: Inputs) -> Forward:
    ones = inputs.q.new_ones((case.batch, case.kv_heads), dtype=torch.float32)
    return _through_interface(fa3, case, inputs, q_descale=ones, k_descale=ones, v_descale=ones)


def _through_interface(module: ModuleType, case: Case, inputs: Inputs, **keywords: Any) -> Forward:
    keywords |= _options(case, inputs)
    if case.window is not None:
        keywords["window_size"] = (case.window, 0)
    # Unit normal inputs fit E4M3 without scales.
    operands = [x.to(torch.float8_e4m3fn) if case.fp8 else x for x in (inputs.q, inputs.k, inputs.v)]
    attend = module.flash_attn_varlen_func if case.packed else module.flash_attn_func

    def forward() -> torch.Tensor:
        out = attend(*operands, **keywords)
        return cast(torch.Tensor, out[0] if isinstance(out, tuple) else out)  # FA4 returns the LSE too

    return forward


def _ours_on_quantized(case: Case, inputs: Inputs, precision: Precision) -> Forward:
    window = None if case.window is None else (case.window, 0)
    operands = onchip.quantize(inputs.q, inputs.k, inputs.v, precision=precision)
    return partial(onchip.attention, *operands, causal=case.causal, window=window)


def _quantize(inputs: Inputs, precision: Precision) -> Sequence[torch.Tensor]:
    onchip.quantize(inputs.q, inputs.k, inputs.v, precision=precision)
    return ()


def _flash_varlen(case: Case, inputs: Inputs) -> Forward:
    from torch.nn.attention.varlen import varlen_attn  # here, because older PyTorch lacks it

    if case.softcap:
        raise NotImplementedError("PyTorch has no softcap for this backend")
    q, k, v = (x.flatten(0, -3) for x in (inputs.q, inputs.k, inputs.v))
    q_offsets, k_offsets = (offsets(lengths, q.device) for lengths in zip(*case.lengths, strict=True))
    window = (-1 if case.window is None else case.window, 0 if case.causal else -1)
    forward = partial(varlen_attn, q, k, v, q_offsets, k_offsets, case.q_len, case.kv_len, window_size=window)
    return cast(Forward, forward)
