"""The operators' rules for torch.vmap. A rule gets each tensor with the place of its mapped side, or None."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from onchip._arguments import Inputs
from onchip._torch.sides import length, sides_of

_RESULTS = ("d_out", "d_lse", "out", "lse")
Dims = Sequence[int | None]


def attention(info: Any, dims: Dims, *inputs: Any, **options: Any) -> tuple[Any, Any]:
    def call(*tensors: Any) -> Any:
        return torch.ops.onchip.attention.default(*tensors, **options)

    samples = _Samples(info.batch_size, Inputs._fields, inputs, dims, options)
    out, lse = samples.as_one_batch(call) if samples.can_join() else samples.in_turn(call)
    return (out, lse), (0, 0)


def attention_backward(info: Any, dims: Dims, wanted: list[bool], *tensors: Any, **options: Any) -> tuple[Any, Any]:
    def call(*tensors: Any) -> Any:
        return torch.ops.onchip.attention_backward.default(wanted, *tensors, **options)

    samples = _Samples(info.batch_size, (*_RESULTS, *Inputs._fields), tensors, dims[1:], options)
    # The library would sum the gradient of what the sequences share over the samples too.
    *_, of_sinks, of_bias = wanted
    joins = samples.can_join() and not of_sinks and not (of_bias and samples.is_shared("bias"))
    gradients = samples.as_one_batch(call) if joins else samples.in_turn(call)
    if joins and of_bias:
        gradients[-1] = gradients[-1].reshape(samples.tensors["bias"].shape)
    return gradients, [0] * len(gradients)


def merge(info: Any, dims: tuple[Dims, Dims], outs: list[Tensor], lses: list[Tensor]) -> tuple[Any, Any]:
    outs, lses = (
        [_mapped_first(part, dim, info.batch_size) for part, dim in zip(parts, of_parts, strict=True)]
        for parts, of_parts in zip((outs, lses), dims, strict=True)
    )
    out, lse = torch.ops.onchip.merge.default([x.flatten(0, -4) for x in outs], [x.flatten(0, -3) for x in lses])
    return (out.view(outs[0].shape), lse.view(lses[0].shape)), (0, 0)


def prepare_mask(info: Any, dims: Dims, mask: Tensor) -> tuple[Any, Any]:
    return torch.stack([torch.ops.onchip.prepare_mask.default(sample) for sample in mask.unbind(dims[0] or 0)]), 0


def _mapped_first(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


class _Samples:
    """The tensors of one call by name, each with the samples as its first side."""

    def __init__(
        self, count: int, names: Sequence[str], tensors: Sequence[Any], dims: Dims, options: Mapping[str, Any]
    ) -> None:
        self.count, self.names, self.options = count, names, options
        given = [entry for entry in zip(names, tensors, dims, strict=True) if entry[1] is not None]
        self.tensors = {name: _mapped_first(tensor, dim, count) for name, tensor, dim in given}
        self.unmapped = {name: tensor for name, tensor, dim in given if dim is None}
        self.batch = length(self._sample("q"), -4)

    def in_turn(self, call: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
        results = []
        for index in range(self.count):
            sample = {name: tensor[index] for name, tensor in self.tensors.items()}
            if self.options.get("prepared_mask_shape") and "mask" not in self.unmapped:
                sample["mask"] = sample["mask"].clone()  # it must be aligned
            results.append(call(*map(sample.get, self.names)))
        return [torch.stack(parts) for parts in zip(*results, strict=True)]

    def can_join(self) -> bool:
        """Dropout depends on a sequence's place in its batch, so joining would change it."""
        prepared: Sequence[int] = self.options.get("prepared_mask_shape") or []
        if self.batch is None or self.options.get("dropout") or (len(prepared) == 4 and prepared[0] != 1):
            return False
        return all(self._can_join(name) for name in self.tensors)

    def is_shared(self, name: str) -> bool:
        """Whether the joined call's sequences would not each have their own."""
        return self._stays(name) or (self._batch_of(name) or 1) != self.batch

    def as_one_batch(self, call: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
        joined = {name: self.unmapped[name] if self._stays(name) else self._joined(name) for name in self.tensors}
        return [result.unflatten(0, (self.count, self.batch)) for result in call(*map(joined.get, self.names))]

    def _can_join(self, name: str) -> bool:
        """A tensor of a wrong shape cannot, so that the library reports the shape that the caller gave."""
        side = sides_of(name, self.options).batch
        if self._stays(name):
            return True
        if side is None or self._sample(name).dim() > -side:
            return False
        return self._batch_of(name) == self.batch or self._serves_every_sequence(name)

    def _stays(self, name: str) -> bool:
        return name in self.unmapped and self._serves_every_sequence(name)

    def _serves_every_sequence(self, name: str) -> bool:
        sides, batch = sides_of(name, self.options), self._batch_of(name)
        if sides.broadcasts:
            return batch is None or batch == 1
        return sides.batch is None or (name == "alibi_slopes" and self._sample(name).dim() == 1)

    def _joined(self, name: str) -> Tensor:
        tensor, rank = self.tensors[name], -(sides_of(name, self.options).batch or 0)
        while tensor.dim() <= rank:
            tensor = tensor.unsqueeze(1)
        return tensor.expand(self.count, self.batch or 0, *tensor.shape[2:]).flatten(0, 1)

    def _batch_of(self, name: str) -> int | None:
        return length(self._sample(name), sides_of(name, self.options).batch)

    def _sample(self, name: str) -> Tensor:
        return self.tensors[name][0]
