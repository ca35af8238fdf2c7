from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from onchip._arguments import AppendOptions, Gradients, Inputs, NewTokens, Options, PagedOptions, Pages
from onchip._layout import Layout
from onchip._tools.explain.gpus import Gpu

_View: TypeAlias = Tensor | Layout
# Returns a workspace of so many bytes on the device of that tensor.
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
def quantized_bytes(inputs: Inputs) -> tuple[int, int, int]: ...
def quantize(inputs: Inputs, q_out: _View, k_out: _View, v_out: _View, stream: int) -> None: ...
def prepared_mask_bytes(mask: _View) -> int: ...
def prepare_mask(mask: _View, prepared: _View, stream: int) -> None: ...
def paged_attention(
    inputs: Inputs,
    options: PagedOptions,
    pages: Pages,
    out: _View,
    lse: _View | None,
    allocate: _Allocate | None,
    stream: int,
) -> None: ...
def append_kv(
    tokens: NewTokens,
    k_cache: _View,
    v_cache: _View | None,
    pages: Pages,
    options: AppendOptions,
    q_out: _View | None,
    stream: int,
) -> None: ...
def merge(outs: list[Any], lses: list[Any], out: _View, lse: _View, stream: int) -> None: ...
def precompile(inputs: Inputs, options: Options, out: Layout, lse: Layout, gradients: Gradients | None) -> None: ...
def precompile_paged(inputs: Inputs, options: PagedOptions, pages: Pages, out: Layout, lse: Layout) -> None: ...
def explain(
    inputs: Inputs, options: Options, out: Layout, lse: Layout | None, gradients: Gradients | None, gpu: Gpu
) -> dict[str, Any]: ...
def explain_paged(inputs: Inputs, options: Options, pages: Pages, out: Layout, gpu: Gpu) -> dict[str, Any]: ...
def probe(kind: int, data: Tensor, rounds: int, stride: int, results: Tensor, stream: int) -> None: ...
def is_readable(tensor: _View) -> bool: ...
def info() -> dict[str, Any]: ...
def gpu_memory(device: int) -> tuple[int, int, float]: ...
def add_nvrtc_directory(directory: bytes) -> None: ...
