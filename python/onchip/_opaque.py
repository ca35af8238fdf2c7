"""What quantize and prepare_mask return, and how attention unwraps it. Bytes are a PyTorch tensor or a NumPy array."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from onchip._arguments import Inputs, Options, replaced

Bytes = TypeVar("Bytes")


class Quantized(NamedTuple):
    """What the three operands of one call of quantize share."""

    parts: Sequence[Any]  # the bytes of q, k and v
    dtype: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any


class QuantizedOperand(Generic[Bytes]):
    """One of q, k and v in block-scaled FP8, with the `shape` and `dtype` of what it was made from."""

    def __init__(self, whole: Quantized, name: str, shape: tuple[int, ...]) -> None:
        self._whole = whole
        self._name = name
        self.shape = shape
        self.dtype = whole.dtype

    def __repr__(self) -> str:
        return f"<quantised {self._name} of shape {self.shape}, from {self.dtype}>"


class PreparedMask(Generic[Bytes]):
    """A bool mask in the form that the kernels read. Its `shape` has length 1 in the dimensions that were expanded."""

    def __init__(self, data: Bytes, shape: tuple[int, ...]) -> None:
        self._data = data
        self.shape = shape

    def __repr__(self) -> str:
        return f"<prepared mask of shape {self.shape}>"


def open_mask(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    return replaced(inputs, mask=inputs.mask._data), {**options, "prepared_mask_shape": inputs.mask.shape}


def open_operands(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    """Replaces quantised operands by their bytes, and adds the offsets that they were made with."""
    whole = inputs.q._whole
    for name, operand in (("q", inputs.q), ("k", inputs.k), ("v", inputs.v)):
        if not isinstance(operand, QuantizedOperand):
            raise TypeError(f"{name} is a {type(operand).__name__}; expected a result of onchip.quantize, as q is")
        if operand._name != name:
            raise ValueError(f"{name} is a quantised {operand._name}; expected the results of onchip.quantize in order")
        if operand._whole.parts[0] is not whole.parts[0]:
            raise ValueError(f"{name} and q come from different calls of onchip.quantize; expected those of one call")
    _require_same(inputs.cu_seqlens_q, whole.cu_seqlens_q, "cu_seqlens_q")
    _require_same(inputs.cu_seqlens_k, whole.cu_seqlens_k, "cu_seqlens_k")
    q, k, v = whole.parts
    opened = replaced(inputs, q=q, k=k, v=v, cu_seqlens_q=whole.cu_seqlens_q, cu_seqlens_k=whole.cu_seqlens_k)
    return opened, {**options, "quantized_shapes": (*inputs.q.shape, *inputs.k.shape, *inputs.v.shape)}


def _require_same(given: Any, remembered: Any, name: str) -> None:
    # Comparing their contents would wait for the GPU.
    if given is not None and given is not remembered:
        raise ValueError(f"{name} is not the one that onchip.quantize was given; pass it there, and omit it here")
