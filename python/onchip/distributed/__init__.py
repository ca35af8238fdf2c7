"""Attention over a sequence that is split across the ranks of a torch.distributed group."""

from onchip.distributed._attention import attention
from onchip.distributed._paged import paged_attention
from onchip.distributed._shards import shard, unshard

__all__ = ["attention", "paged_attention", "shard", "unshard"]
