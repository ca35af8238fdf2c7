"""The implementations that race, each bound to the inputs of a case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import onchip
from onchip.cli.bench.cases import Case
from onchip.cli.bench.results import DETERMINISTIC, OURS

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "fused": SDPBackend.FLASH_ATTENTION,  # PyTorch's name for its fused CPU kernel too
}

Forward = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Inputs:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    d_out: torch.Tensor | None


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


def bind(name: str, case: Case, inputs: Inputs) -> Callable[[], Sequence[torch.Tensor]]:
    """A call that does only the timed work, and returns the output or the gradients in onchip's order of elements."""
    if name in (OURS, DETERMINISTIC):
        forward = _ours(case, inputs, deterministic=name == DETERMINISTIC)
    elif name == "flash" and case.is_sparse:
        forward = _flash_varlen(case, inputs)
    else:
        forward = _sdpa(name, case, inputs)
    if inputs.d_out is None:
        return lambda: (forward(),)
    out = forward()
    leaves = (inputs.q, inputs.k, inputs.v)
    return partial(torch.autograd.grad, out, leaves, inputs.d_out.view(out.shape), retain_graph=True)


def _offsets(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _ours(case: Case, inputs: Inputs, *, deterministic: bool) -> Forward:
    q, k, v, causal = inputs.q, inputs.k, inputs.v, case.causal
    window = None if case.window is None else (case.window, 0)
    offsets = _offsets(case.packed, q.device) if case.packed else None
    longest = max(case.packed, default=None)
    return lambda: onchip.attention(
        q,
        k,
        v,
        causal=causal,
        window=window,
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        deterministic=deterministic,
    )


def _sdpa(name: str, case: Case, inputs: Inputs) -> Forward:
    if case.window is not None:
        raise NotImplementedError("PyTorch has no sliding window for this backend")
    if len(set(case.packed)) > 1:
        raise NotImplementedError("PyTorch has no packed batch of unequal lengths for this backend")
    if case.causal and case.q_len != case.kv_len:
        raise NotImplementedError("PyTorch aligns a causal mask with the first key, not the last")
    q, k, v = (x.view(case.batch, -1, *x.shape[-2:]).transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    attend = partial(scaled_dot_product_attention, q, k, v, is_causal=case.causal, enable_gqa=k.shape[1] != case.heads)
    if case.measure == "host":
        return attend  # choosing a backend or a view would add host time of its own

    def forward() -> torch.Tensor:
        with sdpa_kernel(BACKENDS[name]):
            return attend().transpose(1, 2)

    return forward


def _flash_varlen(case: Case, inputs: Inputs) -> Forward:
    from torch.nn.attention.varlen import varlen_attn  # older PyTorch lacks it, which must only cost this entrant

    q, k, v = (x.flatten(0, -3) for x in (inputs.q, inputs.k, inputs.v))
    q_offsets, k_offsets = (_offsets(lengths, q.device) for lengths in zip(*case.lengths, strict=True))
    window = (-1 if case.window is None else case.window, 0 if case.causal else -1)

    def forward() -> torch.Tensor:
        out = varlen_attn(q, k, v, q_offsets, k_offsets, case.q_len, case.kv_len, window_size=window)
        assert isinstance(out, torch.Tensor)
        return out

    return forward
