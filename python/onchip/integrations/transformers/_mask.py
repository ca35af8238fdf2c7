"""What a model builds once for all its layers where it would build a mask."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from onchip.integrations.transformers._lazy_mask import LazyMask
from onchip.integrations.transformers._pattern import Pattern, offsets
from onchip.integrations.transformers._rules import MaskFunction, Rules, recognise


def describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    local_size: int | None = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> LazyMask | None:
    """The callback of AttentionMaskInterface. `use_vmap` says that a model has added a function of its own."""
    if isinstance(attention_mask, LazyMask):  # generate builds it ahead of the model for a static cache
        return attention_mask
    if allow_is_bidirectional_skip and attention_mask is None and local_size is None:
        return None  # as under eager attention; the lengths need not be the layers' then
    # A static cache advances its offset in place.
    q_offset = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset

    def dense() -> Tensor:
        lengths = (batch_size, q_length, kv_length, q_offset, kv_offset)
        mask: Tensor = masking_utils.sdpa_mask(
            *lengths, mask_function, attention_mask, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )
        return mask

    rules = None if use_vmap else recognise(mask_function, local_size)
    pattern = None if rules is None else _without_dense(rules, attention_mask, q_length, kv_length, q_offset, kv_offset)
    if pattern is None:
        pattern = Pattern(mask=dense(), real_keys=_real_keys(attention_mask, kv_offset, kv_length))
    elif rules is not None and rules.packed:
        pattern.cu_seqlens = _runs(mask_function, batch_size, q_length, device)
    pattern.packing_is_unknown = attention_mask is None and (rules is None or not rules.packed)
    return LazyMask(pattern.prepare(), dense, (batch_size, 1, q_length, kv_length), dtype, torch.device(device))


def _without_dense(
    rules: Rules, attention_mask: Tensor | None, q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int
) -> Pattern | None:
    """The rules as options of onchip.attention, which puts the last row at the last key; None if they do not fit."""
    filled = kv_length
    if rules.causal or rules.window is not None or rules.packed:
        # Reading a static cache's offset waits for the GPU, which costs more than the mask of a single row.
        if isinstance(q_offset, Tensor) and (q_length == 1 or is_tracing(q_offset)):
            return None
        filled = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) + q_length - kv_offset
        if filled > kv_length or (filled < kv_length and not rules.causal):
            return None
    real = _real_keys(attention_mask, kv_offset, filled)
    if real is not None and not is_tracing(real) and real.all():
        real = None
    if rules.chunk is not None and (real is not None or kv_offset != 0):  # chunks start after the left padding
        return None
    if rules.packed and (real is not None or filled != q_length or _is_capturing()):
        return None
    mask = None if real is None else real[:, None, None]
    return Pattern(rules.causal, rules.window, rules.chunk, filled if rules.causal else None, mask, real)


def _real_keys(attention_mask: Tensor | None, kv_offset: int, kv_len: int) -> Tensor | None:
    if attention_mask is None:
        return None
    kept: Tensor = masking_utils.prepare_padding_mask(attention_mask, kv_len, kv_offset)
    return kept[:, kv_offset : kv_offset + kv_len].bool()


def _is_capturing() -> bool:
    return not torch.compiler.is_compiling() and is_tracing()


def _runs(mask_function: MaskFunction, batch_size: int, length: int, device: torch.device | str) -> Tensor:
    """A sequence or a chunk starts at each token that does not see the one before it."""
    batch, token = torch.arange(batch_size, device=device)[:, None], torch.arange(1, length, device=device)[None]
    return offsets(~mask_function(batch, 0, token, token - 1).expand(batch_size, -1))
