from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from onchip._arguments import Gradients, Inputs, Options
from onchip._layout import Layout

_View: TypeAlias = Tensor | Layout
# Gives a workspace of so many bytes on the device of that tensor.
_Allocate: TypeAlias = Callable[[Tensor, int], Tensor]

MAX_MERGE_PARTS: int
VERSION: str

class UnreadableLayoutError(ValueError): ...

def attention(
    inputs: Inputs, options: Options, out: _View, lse: _View | None, allocate: _Allocate | None, stream: int
) -> None: ...
def backward(
    inputs: Inputs,
    options: Options,
    out: _View,
    lse: _View,
    gradients: Gradients,
    accumulate: bool,
    allocate: _Allocate,
    stream: int,
) -> None: ...
def merge(outs: list[Any], lses: list[Any], out: _View, lse: _View, stream: int) -> None: ...
def precompile(inputs: Inputs, options: Options, out: Layout, lse: Layout, gradients: Gradients | None) -> None: ...
def is_readable(tensor: _View) -> bool: ...
def info() -> dict[str, Any]: ...
def add_nvrtc_directory(directory: bytes) -> None: ...
