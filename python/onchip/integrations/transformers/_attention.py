"""The attention of one layer."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

import onchip
from onchip.integrations.transformers._pattern import Pattern, offsets


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Pattern | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The callback of AttentionInterface: [batch, heads, seq, dim] in, [batch, seq, heads, dim] and no weights out."""
    for name in ("indices", "block_indices", "cache"):
        if others.get(name) is not None:
            raise NotImplementedError(f'the model passes {name}, which onchip does not take; use "sdpa" for it')
    # Norms and rotary tables that are kept in float32 widen q and k alone.
    q, k, v = (tensor.to(value.dtype).transpose(1, 2) for tensor in (query, key, value))
    options: dict[str, Any] = {"scale": scaling, "dropout": dropout, "softcap": softcap, "sinks": s_aux}
    bias = position_bias

    if isinstance(attention_mask, Tensor):
        # As in eager attention, a tensor is all there is to know.
        given = attention_mask[..., : k.shape[1]]
        if given.dtype == torch.bool:
            options["mask"] = given
        else:
            bias = given if bias is None else bias + given
        return onchip.attention(q, k, v, bias=_as_bias(bias, q), **options), None

    pattern = attention_mask or _pattern_of_layer(module, is_causal, sliding_window)
    if pattern.kv_len is not None and pattern.kv_len < k.shape[1]:
        k, v = k[:, : pattern.kv_len], v[:, : pattern.kv_len]
        bias = None if bias is None else bias[..., : pattern.kv_len]
    options |= {"causal": pattern.causal, "window": pattern.window, "bias": _as_bias(bias, q)}
    if cu_seq_lens_q is None:
        if pattern.packing_is_unknown and position_ids is not None and position_ids.shape[1:] == q.shape[1:2]:
            _find_packing(pattern, position_ids.expand(q.shape[:2]))
        cu_seq_lens_q = cu_seq_lens_k = pattern.cu_seqlens
    if pattern.mask is not None or cu_seq_lens_q is None or cu_seq_lens_k is None:
        return onchip.attention(q, k, v, mask=pattern.mask_for(q), **options), None
    out = onchip.attention(
        *(tensor.flatten(0, 1) for tensor in (q, k, v)),
        cu_seqlens_q=cu_seq_lens_q.to(q.device),
        cu_seqlens_k=cu_seq_lens_k.to(q.device),
        max_seqlen_q=max_length_q,
        max_seqlen_k=max_length_k,
        **options,
    )
    return out.unflatten(0, q.shape[:2]), None


def _pattern_of_layer(module: torch.nn.Module, is_causal: bool | None, sliding_window: int | None) -> Pattern:
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return Pattern(causal, None if sliding_window is None else (sliding_window - 1, sliding_window - 1))


def _find_packing(pattern: Pattern, position_ids: Tensor) -> None:
    restarts = position_ids[:, 1:] == 0
    if is_tracing(position_ids):
        # Reading them would break the graph in every layer.
        torch._assert_async(~restarts.any(), "position_ids restart in a compiled model; pass cu_seq_lens_q and _k too")
        return
    pattern.cu_seqlens = offsets(restarts) if restarts.any() else None
    pattern.packing_is_unknown = False


def _as_bias(bias: Tensor | None, q: Tensor) -> Tensor | None:
    return bias if bias is None or bias.dtype == q.dtype else bias.float()
