"""What quantize and prepare_mask return, and how attention unwraps it. Bytes are a PyTorch tensor or a NumPy array."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from onchip._arguments import Form
from onchip._picture import draw_tiles

Bytes = TypeVar("Bytes")


class Quantized(NamedTuple):
    """What the three operands of one call of quantize share."""

    parts: Sequence[Any]  # the bytes of q, k and v
    dtype: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    precision: str | None


class QuantizedOperand(Generic[Bytes]):
    """One of q, k and v in 8 bits, with the `shape` and `dtype` of what it was made from."""

    def __init__(self, whole: Quantized, name: str, shape: tuple[int, ...]) -> None:
        self._whole = whole
        self._name = name
        self.shape = shape
        self.dtype = whole.dtype

    def __repr__(self) -> str:
        return f"<quantised {self._name} of shape {self.shape}, from {self.dtype} to {self._whole.precision}>"


class PreparedMask(Generic[Bytes]):
    """A bool mask in the form that the kernels read. Its `shape` has length 1 in the dimensions that were expanded."""

    def __init__(self, data: Bytes, shape: tuple[int, ...]) -> None:
        self._data = data
        self.shape = shape

    def __repr__(self) -> str:
        return f"<prepared mask of shape {self.shape}>"


class TiledMask(PreparedMask[Bytes]):
    """A mask function, and which of its square tiles, of side `tile`, are empty, partial and full."""

    def __init__(
        self, form: Form, shape: tuple[int, ...], tile: int, any_kept: Any, all_kept: Any, broadcasts: tuple[bool, bool]
    ) -> None:
        self._form, self._any_kept, self._all_kept = form, any_kept, all_kept
        self._broadcasts = broadcasts  # whether it serves any batch size, and any number of heads
        self.shape = shape
        self.tile = tile

    def picture(self, batch: int = 0, head: int = 0, width: int = 32) -> str:
        """Draws the tiles as text, with at most `width` cells a side, and counts them."""
        plane = (0 if self._broadcasts[0] else batch, 0 if self._broadcasts[1] else head)
        return draw_tiles(self._any_kept[plane].cpu().numpy(), self._all_kept[plane].cpu().numpy(), self.tile, width)


def opened(q: QuantizedOperand[Any], k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any) -> Quantized:
    """What three operands share, once it is clear that they and the offsets come from one call of quantize."""
    whole = q._whole
    for name, operand in (("q", q), ("k", k), ("v", v)):
        if not isinstance(operand, QuantizedOperand):
            raise TypeError(f"{name} is a {type(operand).__name__}; expected a result of onchip.quantize, as q is")
        if operand._name != name:
            raise ValueError(f"{name} is a quantised {operand._name}; expected the results of onchip.quantize in order")
        if operand._whole.parts[0] is not whole.parts[0]:
            raise ValueError(f"{name} and q come from different calls of onchip.quantize; expected those of one call")
    for side, given, remembered in (("q", cu_seqlens_q, whole.cu_seqlens_q), ("k", cu_seqlens_k, whole.cu_seqlens_k)):
        # Comparing their contents would wait for the GPU.
        if given is not None and given is not remembered:
            raise ValueError(
                f"cu_seqlens_{side} is not the one that onchip.quantize was given; pass it there, and omit it here"
            )
    return whole
