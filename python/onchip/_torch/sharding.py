"""Attention on DTensors: each rank computes its own sequences and heads.

A strategy for register_sharding sees one side of the mesh at a time and cannot change an argument. So it could neither
tell whether the KV heads divide among all ranks, nor give each shard a dropout mask of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from onchip._arguments import Inputs, Options
from onchip._torch.sides import length, sides_of

_BY_KV_HEAD = ("k", "v", "indices", "q_descale", "k_descale", "v_descale")


def attention(local_attention: Callable[..., Any], inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """A plain tensor among the inputs is taken to be whole, and the same on every rank."""
    split = _Split(inputs, options)
    local = {name: split.local(name, tensor) for name, tensor in zip(Inputs._fields, inputs, strict=True)}
    if options.get("dropout"):
        if local["dropout_seed_tensor"] is None:
            options = {**options, "dropout_seed": (options.get("dropout_seed") or 0) ^ split.salt()}
        else:
            local["dropout_seed_tensor"] = split.agreed(local["dropout_seed_tensor"]) ^ split.salt()
    out, lse = local_attention(Inputs(**local), options, None, True, False)
    return split.whole("out", out), split.whole("lse", lse)


def is_split_by_batch_and_heads(q: Tensor) -> bool:
    """For scaled_dot_product_attention, whose context parallelism gives sharded tokens a meaning of its own."""
    return isinstance(q, DTensor) and q.dim() == 4 and all(p in (Shard(0), Shard(1), Replicate()) for p in q.placements)


class _Split:
    """What each side of the mesh splits: "batch", "heads" or nothing. It follows q's placements."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        q = inputs.q
        if q.dim() not in (3, 4) or inputs.k.dim() != q.dim():
            raise ValueError(f"q and k have ranks {q.dim()} and {inputs.k.dim()}; expected both 4, or both 3 if packed")
        self.mesh, self.options = q.device_mesh, options
        batch, heads, _ = sides_of("q", options)
        self.lengths = {"batch": length(q, batch), "heads": length(q, heads)}
        self.heads, self.kv_heads = length(q, heads) or 0, length(inputs.k, heads) or 0
        if self.kv_heads == 0 or self.heads % self.kv_heads != 0:
            raise ValueError(f"k has {self.kv_heads} heads and q has {self.heads}; expected a divisor of that")
        sides = [p.dim % q.dim() - q.dim() if type(p) is Shard else 0 for p in q.placements]
        self.roles = ["batch" if side == batch else "heads" if side == heads else None for side in sides]
        if self.heads % self._place("heads")[1] != 0:
            self.roles = [None if role == "heads" else role for role in self.roles]
        prepared = (1, 1, 1, 1, *(options.get("prepared_mask_shape") or ()))
        if ("batch" in self.roles and prepared[-4] != 1) or ("heads" in self.roles and prepared[-3] != 1):
            raise NotImplementedError("a prepared mask cannot be sharded as q is; pass the bool mask itself")

    def local(self, name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        elif tensor.device_mesh != self.mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}; expected the mesh of q, {self.mesh}")
        dims: dict[str, int | None] = {
            role: self._dim(name, tensor, role) for role in ("batch", "heads") if role in self.roles
        }
        shard, shards = self._place("heads")
        heads = dims.get("heads")
        picks_heads = name in _BY_KV_HEAD and heads is not None and self.kv_heads % shards != 0
        placements = self._placements({**dims, "heads": None} if picks_heads else dims)
        # Ranks that share a tensor but not the work each have a part of its gradient.
        of_gradient = [
            Partial() if role and p == Replicate() else p for role, p in zip(self.roles, placements, strict=True)
        ]
        if tensor.placements != placements:  # PyTorch 2.6 cannot differentiate one that changes nothing
            tensor = tensor.redistribute(self.mesh, placements)
        local = tensor.to_local(grad_placements=tuple(of_gradient))
        if heads is None or not picks_heads:
            return local
        # As if each KV head were repeated until the heads divide.
        repeats = shards // math.gcd(self.kv_heads, shards)
        count = self.kv_heads * repeats // shards
        if count == 1:
            return local.narrow(heads, shard // repeats, 1)
        return local.index_select(
            heads, torch.arange(shard * count, (shard + 1) * count, device=local.device) // repeats
        )

    def whole(self, name: str, local: Tensor) -> Tensor:
        batch, heads, _ = sides_of(name, self.options)
        shape, dims = list(local.shape), {}
        for role, side in (("batch", batch), ("heads", heads)):
            if role in self.roles and side is not None:
                dims[role], shape[side] = local.dim() + side, self.lengths[role] or 0
        transposed = name == "out" and self.options.get("heads_first") == "transposed"
        strides = _strides(shape, (0, 2, 1, 3) if transposed else range(len(shape)))
        placements = self._placements(dims)
        return DTensor.from_local(
            local, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides
        )

    def salt(self) -> int:
        """For the dropout seed. The mask depends on places within a shard, so one seed would repeat it in each."""
        head_shard, head_shards = self._place("heads")
        return (self._place("batch")[0] * head_shards + head_shard) * 0x9E3779B97F4A7C15 % 2**63

    def agreed(self, seed: Tensor) -> Tensor:
        """Ranks that do the same work must drop the same elements, though each has drawn from its own generator."""
        placements = [Replicate() if role else Partial("max") for role in self.roles]
        return DTensor.from_local(seed, self.mesh, placements, run_check=False).full_tensor()

    def _dim(self, name: str, tensor: Tensor, role: str) -> int | None:
        """The dimension to shard, or None if every rank needs all. A wrong length might fit a shard, so it raises."""
        sides = sides_of(name, self.options)
        side = sides.batch if role == "batch" else sides.heads
        found = length(tensor, side)
        expected = self.kv_heads if role == "heads" and name in _BY_KV_HEAD else self.lengths[role]
        if side is None or found is None:
            return None
        if found == expected:
            return tensor.dim() + side
        if found == 1 and (sides.broadcasts or (name, role) == ("indices", "heads")):
            return None
        raise ValueError(f"{name} has shape {list(tensor.shape)}, with {found} for its {role}; expected {expected}")

    def _placements(self, dims: dict[str, Any]) -> tuple[Placement, ...]:
        return tuple(Replicate() if role is None or dims[role] is None else Shard(dims[role]) for role in self.roles)

    def _place(self, role: str) -> tuple[int, int]:
        """This rank's shard, and the number of shards."""
        shard, shards = 0, 1
        for side, its_role in enumerate(self.roles):
            if its_role == role:
                size = self.mesh.size(side)
                shard, shards = shard * size + self.mesh.get_coordinate()[side], shards * size
        return shard, shards


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)
