"""All communication between ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Waits for tensors in flight, and returns them. With NCCL it is the stream that waits, not the host.
Arrival = Callable[[], Sequence[Tensor]]


class Ranks:
    """A process group, and this process's place in it."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("onchip.distributed needs torch.distributed.init_process_group() to be called first")
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this process")

    def require_agreement(self, facts: Mapping[str, Any], failure: Exception | None = None) -> None:
        """Raises on every rank if the facts differ between any two, or if any has a failure of its own to report."""
        first = next((value for value in facts.values() if isinstance(value, Tensor)), None)
        own = {name: _describe(value, first) for name, value in facts.items()}
        reports: list[Any] = [None] * self.size
        with nullcontext() if first is None else torch.cuda.device_of(first):
            dist.all_gather_object(reports, (own, failure and str(failure)), self.group)
        if failure:
            raise failure
        for rank, (theirs, their_failure) in enumerate(reports):
            if their_failure is not None:
                raise ValueError(f"rank {rank} failed: {their_failure}")
            for name, value in reports[0][0].items():
                if theirs.get(name) != value:
                    raise ValueError(
                        f"ranks disagree on {name}: rank 0 has {value}; rank {rank} has {theirs.get(name)}"
                    )

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather_into_tensor(stacked.view(-1), tensor.contiguous().view(-1), self.group)
        return stacked

    def swap(self, stacked: Tensor) -> Tensor:
        """Sends entry r of the first dimension to rank r, and puts what that rank sends in its place."""
        received = stacked.new_empty(stacked.shape)
        dist.all_to_all_single(received, stacked.contiguous(), group=self.group)
        return received

    def pass_on(self, tensors: Sequence[Tensor], hops: int) -> Arrival:
        """Starts sending contiguous tensors to the rank `hops` ahead, and receiving from the one as far behind."""
        if tensors[0].is_cuda and dist.get_backend(self.group) == dist.Backend.GLOO:
            raise ValueError("group uses gloo, which cannot send GPU tensors from rank to rank; use NCCL")
        ahead, behind = (self.rank + hops) % self.size, (self.rank - hops) % self.size
        received = [torch.empty_like(tensor) for tensor in tensors]
        transfers = [dist.P2POp(dist.isend, tensor, group=self.group, group_peer=ahead) for tensor in tensors]
        transfers += [dist.P2POp(dist.irecv, tensor, group=self.group, group_peer=behind) for tensor in received]
        works = dist.batch_isend_irecv(transfers)

        def arrival() -> Sequence[Tensor]:
            for work in works:
                work.wait()
            transfers.clear()  # the list has kept the sent tensors alive until now
            return received

        return arrival


def _describe(value: Any, first: Tensor | None) -> str:
    if not isinstance(value, Tensor) or first is None:
        return f"a {type(value).__name__}" if getattr(value, "shape", ()) else repr(value)
    device = value.device.type if value.device == first.device else f"another device ({value.device.type})"
    # A rank that skipped the backward pass would leave the others waiting in it.
    gradient = " that requires grad" if value.requires_grad and torch.is_grad_enabled() else ""
    return f"a {value.dtype} tensor of shape {list(value.shape)} on {device}{gradient}"
