"""`qv`: the scores are q . k + qv . v, which is absorbed MLA with V's channels first."""

import torch
from torch import Tensor

from onchip._layout import LARGEST_HEAD_DIM
from onchip.compat._e4m3 import E4M3


def check(q: Tensor, qv: Tensor, v: Tensor) -> None:
    if E4M3 in (q.dtype, v.dtype):
        raise NotImplementedError("qv is given with E4M3 tensors; expected bfloat16 or float16")
    if qv.dtype != q.dtype or qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(
            f"qv is {qv.dtype} of shape {list(qv.shape)}; expected {q.dtype} of shape {[*q.shape[:-1], v.shape[-1]]}"
        )
    if q.shape[-1] + qv.shape[-1] > LARGEST_HEAD_DIM:  # the library would refuse only after new tokens are written
        raise ValueError(
            f"q has head dim {q.shape[-1]} and qv {qv.shape[-1]}; expected at most {LARGEST_HEAD_DIM} together"
        )


def absorbed(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V of the same call without `qv`. Their head dim gives FlashAttention's default scale, too."""
    check(q, qv, v)
    if k.dtype != v.dtype or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"k is {k.dtype} of shape {list(k.shape)} and v is {v.dtype} of shape {list(v.shape)}; "
            "expected only their head dims to differ"
        )
    latents = torch.cat([v, k], -1)
    return torch.cat([qv, q], -1), latents, latents[..., : v.shape[-1]]
