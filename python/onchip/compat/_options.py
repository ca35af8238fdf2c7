"""FlashAttention's options as the keywords of onchip's functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onchip import _scalars
from onchip._scalars import require_integer, require_number

# Never joined with |, which torch.compile cannot trace in the oldest PyTorch versions.
Keywords = dict[str, Any]


def flag(value: object, name: str) -> bool:
    """FlashAttention takes None for False."""
    return value is True or (value is not False and value is not None and _scalars.flag(value, name))


def keywords(
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    deterministic: bool = False,
    chunk: int = 0,
    **more: Any,
) -> Keywords:
    """Checks the options that `attention` and `paged_attention` share, before anything is written to a cache."""
    left, right = window_size
    if not (type(left) is type(right) is type(chunk) is int and type(softcap) is float):
        require_integer(left, "window_size[0]")
        require_integer(right, "window_size[1]")
        if softcap is not None:
            require_number(softcap, "softcap")
        if chunk is not None:
            require_integer(chunk, "attention_chunk")
    if scale is not None:
        require_number(scale, "softmax_scale")
    # `more` is a new dict, and filling it is cheaper than merging it into another.
    more["scale"], more["chunk"] = scale, chunk or None
    more["softcap"] = None if softcap is None or softcap <= 0 else softcap
    more["window"] = None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right)
    more["causal"], more["deterministic"] = flag(causal, "causal"), flag(deterministic, "deterministic")
    return more


def are_plain(scale: float | None, causal: bool, window_size: Sequence[int], softcap: float) -> bool:
    """Whether `scale` and `causal` need no check, and are the only options. Then a call can do without `keywords`."""
    return (
        (scale is None or type(scale) is float)
        and type(causal) is bool
        and type(window_size) is tuple
        and window_size == (-1, -1)
        and type(window_size[0]) is type(window_size[1]) is int
        and type(softcap) is float
        and softcap == 0
    )


def sms(q: Tensor, sm_margin: int) -> Keywords:
    """The keyword that leaves `sm_margin` SMs free."""
    if sm_margin is not None:
        require_integer(sm_margin, "sm_margin")
    if not sm_margin or not q.is_cuda:
        return {}
    count = torch.cuda.get_device_properties(q.device).multi_processor_count
    if not 0 <= sm_margin < count:
        raise ValueError(f"sm_margin is {sm_margin}; expected 0 to {count - 1} on this GPU")
    return {"max_multiprocessors": count - sm_margin}


def require_shape(tensor: Tensor | None, name: str, *shape: int) -> None:
    """For tensors that only index arithmetic here uses, so that the library cannot check them."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")
