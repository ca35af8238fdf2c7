"""Translates the arguments of PyTorch's flex_attention into those of onchip.attention."""

from typing import Any

from torch import Tensor

from onchip._arguments import Inputs, Options
from onchip._opaque import TiledMask
from onchip._scalars import flag
from onchip._torch import calls, function_calls, tiles
from onchip._torch.conversions import require_tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: Any,
) -> Any:
    enable_gqa, return_lse = flag(enable_gqa, "enable_gqa"), flag(return_lse, "return_lse")
    _check_request(return_lse, return_aux)
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        require_tensor(tensor, name)
        if tensor.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor; pass its values and offsets to onchip.attention")
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [batch, heads, length, dim]")
    if q.shape[1] != k.shape[1] and not enable_gqa:
        raise ValueError(f"key has {k.shape[1]} heads and query has {q.shape[1]}; expected as many, or enable_gqa=True")
    if k.shape[0] == 1 and v.shape[0] == 1 and q.shape[0] != 1:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)

    # The result has q's memory layout, because callers rely on that when they view it.
    options: Options = {"scale": scale, "heads_first": "contiguous" if q.is_contiguous() else "transposed"}
    if score_mod is None and block_mask is None:
        out, lse = calls.plain_attention(q, k, v, options, True)
    elif block_mask is None or isinstance(block_mask, TiledMask):
        out, lse = function_calls.attention(Inputs(q, k, v, mask=block_mask), options, score_mod, None, None, False)
    else:
        mask_mod = tiles.of_block_mask(block_mask, (q.shape[0], q.shape[1], q.shape[2], k.shape[2]))
        out, lse = function_calls.attention(Inputs(q, k, v), options, score_mod, mask_mod, None, False)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # older versions lack it, and AuxRequest too

    return out, AuxOutput(lse if return_aux.lse else None, None)


def _check_request(return_lse: bool, return_aux: Any) -> None:
    if return_aux is None:
        return
    if not hasattr(return_aux, "max_scores"):
        raise TypeError(f"return_aux is a {type(return_aux).__name__}; expected PyTorch's AuxRequest")
    if return_lse:
        raise ValueError("return_lse and return_aux are both given; expected one of them")
    if return_aux.max_scores:
        raise NotImplementedError("return_aux asks for max_scores, which onchip does not keep")
