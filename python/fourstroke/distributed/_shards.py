"""Which tokens each rank holds."""

import torch
import torch.distributed as dist
from torch import Tensor

from fourstroke.distributed._ring import Ring


def chunks_of(rank: int, ranks: int, zigzag: bool) -> tuple[int, ...]:
    """The equal chunks of the sequence that a rank holds. An early and a late one sum to the same causal work."""
    return (rank, 2 * ranks - 1 - rank) if zigzag else (rank,)


def split(x: Tensor, chunks: int, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % chunks:
        raise ValueError(f"axis {dim} of shape {list(x.shape)} does not split into {chunks} equal chunks")
    return x.tensor_split(chunks, dim)


def shard(x: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None, zigzag: bool = True) -> Tensor:
    """This rank's part of a whole sequence, which lies along dim. Nothing is communicated."""
    ring = Ring(group)
    own = chunks_of(ring.rank, ring.size, zigzag)
    chunks = split(x, len(own) * ring.size, dim)
    return torch.cat([chunks[index] for index in own], dim)


def unshard(x: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None, zigzag: bool = True) -> Tensor:
    """The whole sequence in its first order, on every rank.

    The gradient flows to this rank's part alone, which is right for a loss that every rank computes alike.
    """
    ring = Ring(group)
    ring.check_agreement({"x": (list(x.shape), x.dtype), "dim": dim, "zigzag": zigzag})
    parts = [x.new_empty(x.shape) for _ in range(ring.size)]
    dist.all_gather(parts, x.detach().contiguous(), group)
    parts[ring.rank] = x
    chunks: dict[int, Tensor] = {}
    for rank, part in enumerate(parts):
        held = chunks_of(rank, ring.size, zigzag)
        chunks.update(zip(held, split(part, len(held), dim), strict=True))
    return torch.cat([chunks[index] for index in sorted(chunks)], dim)
