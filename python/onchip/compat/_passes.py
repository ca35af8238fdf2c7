"""The forward and backward passes behind both interfaces, for keys that are not in a cache."""

from __future__ import annotations

from typing import Any, cast

from torch import Tensor

import onchip
from onchip._arguments import Gradients, Inputs, Options
from onchip._torch import launch
from onchip._torch.conversions import prepared
from onchip.compat._batch import Batch, shaped_as, tokens
from onchip.compat._options import Keywords


def forward(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, options: Keywords, out: Tensor | None = None, return_lse: bool = True
) -> tuple[Tensor, Any]:
    """Gives the output and the LSE, or None without `return_lse`. The LSE costs time in 8 bits."""
    options = {**options, **batch.keywords(q, k, options.get("alibi_slopes"))}

    def attend(*qkv: Tensor, out: Tensor | None = None) -> tuple[Tensor, Any]:
        results: Any = onchip.attention(*qkv, return_lse=return_lse, out=out, **options)
        return results if return_lse else (results, None)

    if not batch.has_gaps():
        return attend(q, k, v, out=out)
    result, lse = shaped_as(q, *attend(tokens(q), tokens(k), tokens(v)))
    return written(result, out), lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, options: Keywords, out: Tensor, lse: Tensor, gradients: Gradients
) -> None:
    """Fills d_q, d_k and d_v. `out` and `lse` may cover more keys than `k` holds."""
    options = {**options, **batch.keywords(q, k, options.get("alibi_slopes"))}
    options["window_left"], options["window_right"] = options.pop("window") or (None, None)
    given = gradients
    if batch.has_gaps():
        lse = lse.transpose(0, 1).flatten(1) if q.dim() == 4 else lse
        q, k, v, out = (tokens(tensor) for tensor in (q, k, v, out))
        gradients = Gradients(*(None if tensor is None else tokens(tensor) for tensor in given))
    options["dropout_seed_tensor"] = options.pop("dropout_seed", None)
    tensors = {name: options.pop(name) for name in Inputs._fields if name in options}
    launch.backward(prepared(Inputs(q, k, v, **tensors)), cast(Options, options), out, lse, gradients, shard=True)
    for target, filled in zip(given[1:], gradients[1:], strict=True):
        # `tokens` has made a copy if the strides allow no view.
        if filled is not target and filled.data_ptr() != target.data_ptr():
            target.copy_(filled.view_as(target))


def written(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out has shape {list(out.shape)}; expected {list(result.shape)}")
    return out.copy_(result)
