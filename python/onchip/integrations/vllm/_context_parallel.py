"""Decode context parallelism (DCP): ranks that share a KV head each cache every Nth run of its tokens."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce


class ContextShard:
    """This rank's share of the tokens that were cached before a step."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self._group = get_dcp_group()
        self._run = config.parallel_config.cp_kv_cache_interleave_size
        self._reduce = dcp_a2a_lse_reduce if config.parallel_config.dcp_comm_backend == "a2a" else cp_lse_ag_out_rs
        # One buffer for all steps, because a CUDA graph replays its address.
        self.lengths = torch.zeros(config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device)

    def update(self, seq_lens: Tensor, query_start_loc: Tensor) -> None:
        cached = seq_lens - query_start_loc.diff()
        here = get_dcp_local_seq_lens(cached, self._group.world_size, self._group.rank_in_group, self._run)
        self.lengths[: here.shape[0]] = here

    def gather_heads(self, q: Tensor) -> Tensor:
        heads: Tensor = self._group.all_gather(q.contiguous(), dim=1)
        return heads

    def reduce_heads(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """From every head's result over this shard to the results of this rank's heads over all shards."""
        out, lse = self._reduce(out, lse.T, self._group, return_lse=True)
        return out, lse.T
