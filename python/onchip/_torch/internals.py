"""The private names of PyTorch that onchip uses. Where one is missing, a slower way or an error takes its place.

The extension looks some of these up by name, in python/binding/pytorch.cpp.
"""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def _require(name: str, feature: str, way_out: str = "") -> Any:
    if (found := _find(name)) is None:
        lack = f"{feature} needs {name.replace(':', '.')}, which PyTorch {torch.__version__} lacks"
        raise NotImplementedError(f"{lack}; {way_out}" if way_out else lack)
    return found


def _maybe(*_: object) -> bool:
    """The safe answer to each question below: it only sends a call the slower way."""
    return True


is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", _maybe)
has_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _maybe)
has_func_transforms = _find("torch._C:_are_functorch_transforms_active", _maybe)
is_jit_tracing = _find("torch._C:_is_tracing", _maybe)
is_func_wrapper = _find("torch._C:_functorch.is_functorch_wrapped_tensor", _maybe)
is_functional = _find("torch:_is_functional_tensor", lambda tensor: False)
_FORWARD_LEVEL = "torch.autograd.forward_ad:_current_level"
is_forward_mode: Any = _maybe if _find(_FORWARD_LEVEL) is None else lambda: forward_ad._current_level >= 0
# The public function builds a Stream object, which takes several microseconds.
raw_stream: Callable[[int], int] = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
current_gpu: Callable[[], int] = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
# Inductor's allocators, which skip the dispatcher and take half the time. The second uses the current GPU.
empty_strided_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu")
empty_strided_cuda = _find("torch._C:_dynamo.guards._empty_strided_cuda")
_ASSERT_ASYNC = "torch:_assert_async"
assert_in_graph = _find(_ASSERT_ASYNC, lambda *_: _require(_ASSERT_ASYNC, "tracing a packed batch of transformers"))


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its provisions for torch.func, which take as long as a launch."""
    apply: Callable[..., Any] = getattr(super(torch.autograd.Function, function), "apply", function.apply)
    return apply


_disable: Any = functools.cache(torch.compiler.disable)


def hidden_from_compiler(function: Function) -> Function:
    """`torch.compiler.disable`, which would take seconds to load a compiler that nobody has started."""
    hidden: Function = _disable(function) if "torch._dynamo" in sys.modules else function
    return hidden


def tables_of_running_flop_counters() -> list[dict[Any, Any]]:
    modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)()
    counters = [getattr(mode, "counter", mode) for mode in modes]
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]


def spin_gpu(cycles: int) -> None:
    _require("torch.cuda:_sleep", "timing a GPU")(cycles)


def disable_donated_buffers() -> None:
    """With donated buffers, a compiled backward pass overwrites its saved tensors and cannot run twice."""
    _require("torch._functorch.config:donated_buffer", "timing FlexAttention")
    pkgutil.resolve_name("torch._functorch.config").donated_buffer = False


def lift_recompile_limit() -> None:
    """By default the compiler takes only 8 shapes or functions for one callable, however often it is wrapped anew."""
    config = _require("torch._dynamo:config", "timing FlexAttention")
    setattr(config, "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit", 256)


class SdpaDispatch:
    """The dispatcher's entry for aten::scaled_dot_product_attention."""

    def __init__(self) -> None:
        def require(name: str) -> Any:
            return _require(name, "override_sdpa", "call onchip.scaled_dot_product_attention instead")

        self._operator = torch.ops.aten.scaled_dot_product_attention.default
        self._call_kernel = require("torch.ops:aten.scaled_dot_product_attention.default._op_dk")
        self._cache = require("torch.ops:aten.scaled_dot_product_attention.default._dispatch_cache")
        self._composite = require("torch._C:DispatchKey.CompositeImplicitAutograd")
        self._scoped_library = require("torch.library:_scoped_library")
        self.tracing_types = (
            require("torch._subclasses.fake_tensor:FakeTensor"),
            require("torch._subclasses.functional_tensor:FunctionalTensor"),
        )
        # Without these, every call would be left to PyTorch.
        require("torch._C:_are_functorch_transforms_active")
        require(_FORWARD_LEVEL)

    def replace(self, kernel: Callable[..., Any], undo: contextlib.ExitStack) -> None:
        # The compiler traces through a dispatcher in Python, which caches the kernels that it has found.
        undo.callback(self._cache.clear)
        library = undo.enter_context(self._scoped_library("aten", "IMPL"))
        for key in ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA"):  # inference mode skips the first two
            library.impl(self._operator, kernel, key)
        # In inference mode, older compilers decompose the operator before it reaches any of those keys.
        if torch.__version__ < "2.8":
            undo.callback(self._operator.py_kernels.pop, self._composite)
            self._operator.py_impl(self._composite)(kernel)
        self._cache.clear()

    def call_original(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call_kernel(self._composite, *arguments, **keywords)
