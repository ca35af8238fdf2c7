"""What a model holds where it would hold a mask."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onchip.integrations.transformers._pattern import Pattern


class LazyMask:
    """Carries a pattern to onchip's layers. To any other code it is eager attention's mask, built on first use.

    Models take every implementation but "sdpa", FlashAttention and FlexAttention for one with that additive mask.
    """

    ndim = 4
    requires_grad = False

    def __init__(
        self,
        pattern: Pattern,
        build: Callable[[], Tensor],
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.pattern, self._build, self.shape, self.dtype, self.device = pattern, build, shape, dtype, device
        self._tensor: Tensor | None = None

    def tensor(self) -> Tensor:
        if self._tensor is None:
            visible = self._build().to(self.device)
            self._tensor = torch.where(visible, visible.new_zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)
        return self._tensor

    def may_be_edited(self) -> bool:
        if self._tensor is None:
            return False
        # Neither a graph nor inference mode counts writes.
        return torch.compiler.is_compiling() or self._tensor.is_inference() or self._tensor._version > 0

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        """Keeps the pattern as the mask follows the layers of a model from device to device."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype or self._tensor is not None:
            return self.tensor().to(like)
        if like.device == self.device:
            return self
        return LazyMask(self.pattern, self._build, self.shape, self.dtype, like.device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"onchip's mask, like a tensor, has no attribute {name}")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_opened(args), **{name: _opened(value) for name, value in (kwargs or {}).items()})


def _opened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_opened(item) for item in value])
    return value.tensor() if isinstance(value, LazyMask) else value


def _forwarded(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: function(*_opened(args[::-1] if reflected else args))


# Python looks operators up on the class, past __getattr__.
for _name in ("add", "sub", "mul", "truediv", "and", "or"):
    setattr(LazyMask, f"__r{_name}__", _forwarded(getattr(operator, f"__{_name}__"), reflected=True))
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(LazyMask, _method, _forwarded(getattr(operator, _method)))
for _name in ("getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    setattr(LazyMask, f"__{_name}__", _forwarded(getattr(operator, _name)))
