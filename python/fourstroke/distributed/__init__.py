"""Attention over a sequence that is sharded among the ranks of a torch.distributed group."""

from fourstroke.distributed._attention import ring_attention
from fourstroke.distributed._shards import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
