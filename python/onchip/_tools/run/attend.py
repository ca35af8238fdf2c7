"""Brings a file's q, k and v into onchip's layout, and runs attention on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import onchip
from onchip._tools.run.tensor_files import Arrays
from onchip._tools.text import DTYPE_NAMES


def refuse_if_heads_first(q: NDArray[Any], k: NDArray[Any]) -> None:
    """For a file that names no layout. Shapes that suit [batch, heads, seq, dim] at least as well are ambiguous."""
    if q.ndim != 4 or k.ndim != 4 or 0 in k.shape:
        return
    fits_bhsd, fits_bshd = (q.shape[side] % k.shape[side] == 0 for side in (1, 2))
    if fits_bhsd and (not fits_bshd or k.shape[2] >= max(k.shape[1], 2)):
        raise ValueError(
            f"q {list(q.shape)} and k {list(k.shape)} look like [batch, heads, seq, dim]. If so, pass --layout bhsd; "
            f"if they are {q.shape[1]} queries of {q.shape[2]} heads, pass --layout bshd"
        )


def prepare(name: str, array: NDArray[Any], dtype: str | None, heads_first: bool) -> NDArray[Any]:
    if dtype is None and array.dtype.name not in DTYPE_NAMES:
        raise ValueError(f"{name} is {array.dtype.name}; convert it with --dtype bf16, fp16 or fp32")
    if heads_first and array.ndim != 4:
        raise ValueError(f"{name} has shape {list(array.shape)}; layout bhsd expects [batch, heads, seq, dim]")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype or array.dtype, copy=False)
    if converted is not array and (np.isinf(converted) & np.isfinite(array)).any():
        raise ValueError(f"{name} holds values too large for {dtype}; choose another --dtype")
    return converted.swapaxes(1, 2) if heads_first else converted


def attend(arrays: Arrays, options: dict[str, Any], device: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The output and the LSE."""
    attention: Callable[..., tuple[Any, Any]] = partial(onchip.attention, **options, return_lse=True)
    if device == "cpu":
        return attention(**arrays)
    import torch

    # PyTorch and NumPy cannot exchange bfloat16, so everything crosses as bytes.
    def to_gpu(array: NDArray[Any]) -> torch.Tensor:
        raw = torch.tensor(array.reshape(-1).view(np.uint8), device=device)
        return raw.view(getattr(torch, array.dtype.name)).view(array.shape)

    def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
        raw = tensor.reshape(-1).view(torch.uint8).cpu().numpy()
        return raw.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)

    # The library cannot look at offsets on a GPU without waiting for it; here they are still on the host.
    for name, tokens in (("cu_seqlens_q", arrays["q"]), ("cu_seqlens_k", arrays["k"])):
        if name in arrays and tokens.ndim and (np.diff([0, *arrays[name].flat, len(tokens)]) < 0).any():
            raise ValueError(f"{name} must never fall, and must stay between 0 and {len(tokens)}")
    out, lse = attention(**{name: to_gpu(array) for name, array in arrays.items()})
    return to_numpy(out), to_numpy(lse)
