"""Plain E4M3 tensors with a descale for each sequence and KV head.

They run in FP8 where the library can. bfloat16 holds every E4M3 value exactly, so the 16-bit kernels serve the rest.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onchip._torch.precision import has_fp8, takes_head_dims
from onchip._torch.routing import needs_gradient
from onchip.compat import _forward_only, _passes
from onchip.compat._batch import Batch, sequence_count, sequence_of_each_token
from onchip.compat._options import Keywords, require_shape

E4M3 = torch.float8_e4m3fn


class Descales(NamedTuple):
    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None

    def check(self, sequences: int, kv_heads: int) -> None:
        for name, descale in zip("qkv", self, strict=True):
            require_shape(descale, f"{name}_descale", sequences, kv_heads)

    def of_scores(self) -> Tensor | None:
        if self.q is None or self.k is None:
            return self.k if self.q is None else self.q
        return self.q.float() * self.k


def widened(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if tensor.dtype == E4M3 else tensor


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    descales: Descales,
    batch: Batch,
    options: Keywords,
    out: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Any]:
    """Gives the output and the LSE, which may be None without `return_lse`."""
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; expected one type")
    tensors = (q, k, v, *descales, options.get("sinks"))
    if any(needs_gradient(tensor) for tensor in tensors):
        call = partial(forward, q, k, v, descales, batch, options, out, return_lse)
        return _forward_only.run("on E4M3 inputs", call, *tensors)
    descales.check(sequence_count(q, batch.cu_seqlens_q), k.shape[-2])
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q has {q.shape[-2]} heads; expected a multiple of k's {k.shape[-2]}")
    if not _runs_in_fp8(q, v, options):
        return _in_16_bits(q, k, v, descales, batch, options, out)
    return _passes.forward(q, k, v, batch, {**options, **_keywords(q, descales, batch)}, out, return_lse)


def _runs_in_fp8(q: Tensor, v: Tensor, options: Keywords) -> bool:
    has_even_dims = q.shape[-1] % 2 == 0 and v.shape[-1] % 2 == 0
    return has_fp8(q) and takes_head_dims(q, v) and has_even_dims and "mask" not in options and "indices" not in options


def _keywords(q: Tensor, descales: Descales, batch: Batch) -> Keywords:
    one = q.new_ones((), dtype=torch.float32) if any(descale is None for descale in descales) else None
    named = zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)
    return {name: one if descale is None else batch.by_sequence(descale) for name, descale in named}


def _in_16_bits(
    q: Tensor, k: Tensor, v: Tensor, descales: Descales, batch: Batch, options: Keywords, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Folds the descales of q and k into q, which adds one rounding to those of the 16-bit kernel."""

    def descaled(tensor: Tensor, descale: Tensor | None) -> Tensor:
        if descale is not None:
            offsets = batch.cu_seqlens_q
            by_row = descale[:, None] if offsets is None else descale[sequence_of_each_token(q, offsets)]
            tensor = tensor.float() * by_row.repeat_interleave(q.shape[-2] // k.shape[-2], dim=-1)[..., None]
        return tensor.bfloat16()

    # Autocast to float16 would flush the products with small descales to zero.
    with torch.autocast(q.device.type, enabled=False):
        unrounded = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=torch.float32)
        _, lse = _passes.forward(descaled(q, descales.of_scores()), widened(k), widened(v), batch, options, unrounded)
    return _passes.written(descaled(unrounded, descales.v), out), lse
