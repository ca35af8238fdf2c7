"""Which keys each row sees, in the terms of onchip.attention."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

import onchip
from onchip._torch import internals


@dataclass
class Pattern:
    """All of these apply. The layers of a forward pass share one, and so the work that it keeps."""

    causal: bool = False
    window: tuple[int, int] | None = None
    chunk: int | None = None
    kv_len: int | None = None  # the part of a static cache that is filled
    mask: Tensor | None = None
    real_keys: Tensor | None = None  # [batch, keys]; False at padding
    cu_seqlens: Tensor | None = None  # of the flattened batch
    # With a cache, and in some models, transformers does not look for packing. Then the first layer does.
    packing_is_unknown: bool = False
    prepared: Any = None
    separated: tuple[Tensor, Any] | None = None  # offsets, and the prepared mask that includes them

    def prepare(self) -> "Pattern":
        self.prepared = None if self.mask is None else onchip.prepare_mask(self.mask)
        return self

    def within(self, selected: Tensor) -> "Pattern":
        """A pattern for one layer, which also hides the keys that are not selected."""
        mask = selected if self.mask is None else selected & self.mask.to(selected.device)
        return replace(self, mask=mask, prepared=None, separated=None)

    def hides_nothing(self) -> bool:
        return not self.causal and self.window is None and self.mask is None and self.cu_seqlens is None

    def mask_for(self, q: Tensor) -> Any:
        """A model may be spread over devices, and a prepared mask serves only its own."""
        if self.mask is None or (self.prepared is not None and self.mask.device == q.device):
            return self.prepared
        return self.mask.to(q.device)

    def separated_mask_for(self, q: Tensor, cu_seqlens: Tensor) -> Any:
        """The mask with packed sequences kept apart, for calls that cannot take offsets."""
        shared = not torch.compiler.is_compiling() and cu_seqlens.device == q.device
        if shared and self.separated is not None and self.separated[0] is cu_seqlens:
            return self.separated[1]
        real = None if self.real_keys is None else self.real_keys.to(q.device)
        sequences = _sequence_of_each_token(cu_seqlens.to(q.device), q.shape[0], q.shape[1], real)
        mask = sequences[:, None, :, None] == sequences[:, None, None, :]
        prepared = onchip.prepare_mask(mask if self.mask is None else mask & self.mask.to(q.device))
        if shared:
            self.separated = (cu_seqlens, prepared)
        return prepared

    def find_packing(self, position_ids: Tensor) -> None:
        starts = restarts(position_ids)
        if is_tracing(position_ids):
            # Reading them would break the graph in every layer.
            require(
                ~starts.any(), "onchip cannot read position_ids that restart in this graph; pass cu_seq_lens_q and _k"
            )
            return
        self.cu_seqlens = offsets(starts) if starts.any() else None
        self.packing_is_unknown = False


def restarts(position_ids: Tensor) -> Tensor:
    """Whether each token but the first of its row starts a sequence. Some models, as RoBERTa, do not count from 0."""
    return position_ids[:, 1:] == position_ids.amin(1, keepdim=True)


def offsets(starts: Tensor) -> Tensor:
    """cu_seqlens of a flattened batch, from whether each token but the first of its row starts a sequence."""
    flags = pad(pad(starts, (1, 0), value=True).flatten(), (0, 1), value=True)
    return flags.nonzero().flatten().int()


def require(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        internals.assert_in_graph(condition, message)
    elif not condition:
        raise ValueError(message)


def require_end(cu_seqlens: Tensor, tokens: int, message: str) -> None:
    if is_tracing(cu_seqlens):
        require(cu_seqlens[-1] == tokens, message)
    else:
        _require_end_once(cu_seqlens, tokens, message)


@functools.lru_cache(maxsize=1)
def _require_end_once(cu_seqlens: Tensor, tokens: int, message: str) -> None:
    """Only the first layer waits for the GPU."""
    require(cu_seqlens[-1] == tokens, message)


def _sequence_of_each_token(cu_seqlens: Tensor, batch: int, length: int, real: Tensor | None) -> Tensor:
    """Offsets may count the padding, or leave it out as FlashAttention's do. The last one tells which."""
    places = torch.arange(batch * length, device=cu_seqlens.device)
    if real is not None:
        real, end = real.expand(batch, length).flatten(), cu_seqlens[-1]
        counts_real_tokens = end == real.sum()
        require(
            counts_real_tokens | ~(real & (places >= end)).any(),
            "cu_seq_lens_q ends before the last token that attention_mask keeps; "
            "for onchip, make it end at the number of all tokens or of the kept ones",
        )
        places = torch.where(counts_real_tokens, real.cumsum(0) - 1, places)
    return torch.searchsorted(cu_seqlens.long(), places, right=True).view(batch, length)
