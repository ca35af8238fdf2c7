"""vLLM's cache of latents, as the views that onchip's calls take."""

from typing import Any

import torch
from torch import Tensor

from onchip import append_kv, paged_attention

# vLLM's name for DeepSeek V3.2's token: 512 E4M3 numbers, 4 float32 scales and 64 rotary channels in bfloat16.
FP8_TOKEN = "fp8_ds_mla"
FP8_TOKEN_DIM, FP8_TOKEN_BYTES = 576, 656
_SCALES_AT, _ROPE_AT = 512, 528


class LatentCache:
    def __init__(self, pages: Tensor, value_dim: int) -> None:
        """`pages` is [pages, page_size, channels], or the bytes of FP8 tokens."""
        tokens = pages.unsqueeze(2)
        self._parts: dict[str, Any] = {}
        if tokens.dtype == torch.uint8:
            self._keys = tokens[..., :_SCALES_AT].view(torch.float8_e4m3fn)
            self._parts["k_scale"] = tokens[..., _SCALES_AT:_ROPE_AT].view(torch.float32)
            self._parts["k_rope_cache"] = tokens[..., _ROPE_AT:].view(torch.bfloat16)
        else:
            self._keys = tokens
        self._value_dim = value_dim

    def write(self, latents: Tensor, rotary_keys: Tensor, slots: Tensor) -> None:
        count = slots.shape[0]  # the tokens may be padded beyond it
        tokens = torch.cat((latents[:count], rotary_keys[:count].flatten(1)), dim=-1)
        append_kv(tokens[:, None], None, self._keys, None, slots=slots, **self._parts)

    def attend(self, q: Tensor | tuple[Tensor, Tensor], table: Tensor, lengths: Tensor, **options: Any) -> Any:
        """vLLM passes the absorbed queries whole, or as their latent and rotary channels."""
        q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        values, scales = self._keys[..., : self._value_dim], self._parts.get("k_scale")
        return paged_attention(q, self._keys, values, table, lengths, v_scale=scales, **self._parts, **options)
