"""The ranks of a group as a ring, in which each sends to the next."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class Ring:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of group")

    def check_agreement(self, facts: Mapping[str, object]) -> None:
        """Raises on every rank if any two differ. A transfer of the wrong size would hang or end the process."""
        everyone = [facts] * self.size
        dist.all_gather_object(everyone, {name: str(fact) for name, fact in facts.items()}, self.group)
        for rank, theirs in enumerate(everyone):
            for name, first in everyone[0].items():
                if theirs.get(name) != first:
                    raise ValueError(
                        f"{name} is {first} on rank 0 and {theirs.get(name)} on rank {rank}; expected the same on all"
                    )

    def pass_on(self, tensors: Sequence[Tensor], channel: int) -> Callable[[], Sequence[Tensor]]:
        """Starts sending to the next rank, and returns a function that waits for the previous rank's tensors.

        Transfers that are under way together need different channels.
        """
        if self.size == 1:
            return lambda: tensors
        ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        after, before = ranks[(self.rank + 1) % self.size], ranks[self.rank - 1]
        arriving = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in tensors]
        transfers = []
        for tag, (sent, received) in enumerate(zip(tensors, arriving, strict=True), start=channel * len(tensors)):
            transfers.append(dist.P2POp(dist.isend, sent.contiguous(), after, self.group, tag))
            transfers.append(dist.P2POp(dist.irecv, received, before, self.group, tag))
        # As one batch, since NCCL would otherwise have every rank wait in its send.
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> Sequence[Tensor]:
            for request in requests:
                request.wait()
            transfers.clear()  # They kept what was sent alive until now.
            return arriving

        return wait

    def circulate(self, tensors: Sequence[Tensor], channel: int) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yields (owner, tensors) of each rank, this one's first. The next are in transit while the caller works."""
        for step in range(self.size - 1):
            wait = self.pass_on(tensors, channel)
            yield (self.rank - step) % self.size, tensors
            tensors = wait()
        yield (self.rank + 1) % self.size, tensors
