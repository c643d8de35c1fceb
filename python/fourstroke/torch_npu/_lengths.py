"""The actual lengths of a call's sequences. The operators take them as lists, so they are known on the host."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fourstroke.torch._errors import InvalidArguments

Integers: TypeAlias = Sequence[int] | Tensor | None


class Lengths(NamedTuple):
    """Of each sequence."""

    queries: list[int]
    keys: list[int]

    def longest(self) -> tuple[int, int]:
        return max([0, *self.queries]), max([0, *self.keys])

    def bottom_right(self) -> list[int]:
        """The q_offset that puts each sequence's last query on its last key."""
        return [keys - queries for queries, keys in zip(self.queries, self.keys, strict=True)]

    def packed_options(self) -> dict[str, Any]:
        return {"layout": "thd", "cu_seqlens_q": offsets(self.queries), "cu_seqlens_k": offsets(self.keys)}


def offsets(lengths: list[int]) -> list[int]:
    return [0, *accumulate(lengths)]


def integers(name: str, values: Integers) -> list[int]:
    """As for torch_npu, an empty list is the same as none."""
    if isinstance(values, Tensor) and not values.is_cpu:
        raise TypeError(f"{name} is a tensor on {values.device}; expected a list of integers: use {name}.tolist()")
    listed = () if values is None else values.tolist() if isinstance(values, Tensor) else values
    try:
        return [operator.index(value) for value in listed]
    except TypeError as error:
        raise TypeError(f"{name} is no list of integers: {error}") from None


def check_range(name: str, values: list[int], limits: Sequence[int]) -> None:
    for index, (value, limit) in enumerate(zip(values, limits, strict=True)):
        if not 0 <= value <= limit:
            raise InvalidArguments(f"{name}[{index}] is {value}; expected 0 to {limit}")


def padded_lengths(name: str, values: Integers, batch: int, capacity: int) -> list[int]:
    """One entry serves the whole batch, and entries beyond the batch are unused."""
    lengths = integers(name, values) or [capacity]
    if 1 < len(lengths) < batch:
        raise InvalidArguments(f"{name} has {len(lengths)} entries; expected 1, or at least the batch size, {batch}")
    lengths = lengths * batch if len(lengths) == 1 else lengths[:batch]
    check_range(name, lengths, [capacity] * batch)
    return lengths


def packed_lengths(name: str, values: Integers, tokens: int, batch: int | None = None) -> list[int]:
    """From the token at which each sequence ends. Zeros at the end of the list stand for empty sequences."""
    ends = integers(name, values)
    if not ends:
        raise InvalidArguments(f"{name} is not given; a layout with a T axis needs the end of each sequence")
    if batch is not None and len(ends) != batch:
        raise InvalidArguments(f"{name} has {len(ends)} entries; expected {batch}, as for the queries")
    lengths = [0] * len(ends)
    while ends and ends[-1] == 0:
        ends.pop()
    for index, (begin, end) in enumerate(pairwise([0, *ends])):
        if not begin <= end <= tokens:
            raise InvalidArguments(
                f"{name}[{index}] is {end}; expected {begin} to {tokens}: entries are running sums of the lengths"
            )
        lengths[index] = end - begin
    return lengths


def token_places(lengths: list[int], tokens: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: where its sequence begins, that sequence's length, and the token's index within it.

    Tokens after the last sequence count as one more.
    """
    lengths = [*lengths, tokens - sum(lengths)]
    spans = torch.tensor([offsets(lengths)[:-1], lengths], device="cpu")
    begin, length = spans.repeat_interleave(spans[1], dim=1, output_size=tokens).to(device)
    return begin, length, torch.arange(tokens, device=device) - begin
