"""What a model builds once for all its layers where it would build a mask."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

import onchip

MaskFunction = Callable[..., Tensor]


@dataclass
class Pattern:
    """Which keys each row sees, in the terms of onchip.attention."""

    causal: bool = False
    window: tuple[int, int] | None = None
    kv_len: int | None = None  # the part of a static cache that is filled
    mask: Tensor | None = None
    cu_seqlens: Tensor | None = None  # of the flattened batch
    # With a cache, and in some models, transformers does not look for packing. Then the first layer does.
    packing_is_unknown: bool = False
    prepared: Any = field(init=False)

    # Models leave a mask of this rank as it is.
    ndim: ClassVar[int] = 4

    def __post_init__(self) -> None:
        self.prepared = None if self.mask is None else onchip.prepare_mask(self.mask)

    def mask_for(self, q: Tensor) -> Any:
        """A model may be spread over devices, and a prepared mask serves only its own."""
        return self.prepared if self.mask is None or self.mask.device == q.device else self.mask.to(q.device)


def describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Pattern | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: Any = None,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> Pattern | Tensor | None:
    """The callback of AttentionMaskInterface.

    A skip is allowed where `mask_function` is no more than causal or bidirectional, within `local_size`. Only
    bidirectional masks come with `allow_is_bidirectional_skip`.
    """
    if isinstance(attention_mask, Pattern):  # generate builds it ahead of the model for a static cache
        return attention_mask

    def dense() -> Tensor:
        lengths = (batch_size, q_length, kv_length, q_offset, kv_offset)
        mask: Tensor = masking_utils.sdpa_mask(
            *lengths, mask_function, attention_mask, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )
        return mask

    if allow_is_bidirectional_skip and local_size is None:
        padding = _padding(attention_mask, kv_offset, kv_length)
        return None if padding is None else Pattern(mask=padding)
    plain = allow_is_causal_skip or allow_is_bidirectional_skip
    # transformers forbids the skip to decode from a static cache, and for models that edit the mask.
    if not plain and (q_length == 1 or _is_bare(mask_function)):
        return dense()
    if use_vmap or (isinstance(q_offset, Tensor) and is_tracing(q_offset)):
        return Pattern(mask=dense())

    filled = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) + q_length - kv_offset
    if filled > kv_length or (filled < kv_length and not allow_is_causal_skip):
        return Pattern(mask=dense())
    padding = _padding(attention_mask, kv_offset, filled)
    if allow_is_bidirectional_skip:
        return Pattern(window=None if local_size is None else (local_size, local_size), mask=padding)

    window = None if local_size is None else (local_size - 1, 0)
    whole = filled == q_length and kv_offset == 0 and padding is None
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if allow_is_causal_skip and not chunked:
        return Pattern(True, window, filled, padding, packing_is_unknown=whole and attention_mask is None)
    if whole and allow_is_bidirectional_skip is None and _is_intersection(mask_function) and not _is_capturing():
        return Pattern(True, window, filled, cu_seqlens=_runs(mask_function, batch_size, q_length, device))
    return Pattern(mask=dense())


def offsets(starts: Tensor) -> Tensor:
    """cu_seqlens of a flattened batch, from whether each token but the first of its row starts a sequence."""
    flags = pad(pad(starts, (1, 0), value=True).flatten(), (0, 1), value=True)
    return flags.nonzero().flatten().int()


def _padding(attention_mask: Tensor | None, kv_offset: int, kv_len: int) -> Tensor | None:
    if attention_mask is None:
        return None
    kept: Tensor = masking_utils.prepare_padding_mask(attention_mask, kv_len, kv_offset)
    kept = kept[:, kv_offset : kv_offset + kv_len].bool()
    return None if not is_tracing(kept) and kept.all() else kept[:, None, None]


def _is_bare(mask_function: MaskFunction) -> bool:
    return (
        mask_function is masking_utils.causal_mask_function
        or mask_function is masking_utils.bidirectional_mask_function
    )


def _is_intersection(mask_function: MaskFunction) -> bool:
    """Without `use_vmap`, transformers intersects a causal mask only with a window, chunks and packing."""
    return mask_function.__name__ == "and_mask"


def _is_capturing() -> bool:
    return not torch.compiler.is_compiling() and is_tracing()


def _runs(mask_function: MaskFunction, batch_size: int, length: int, device: torch.device | str) -> Tensor:
    """A sequence or a chunk starts at each token that does not see the one before it."""
    batch, token = torch.arange(batch_size, device=device)[:, None], torch.arange(1, length, device=device)[None]
    return offsets(~mask_function(batch, 0, token, token - 1).expand(batch_size, -1))
