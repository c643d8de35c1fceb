"""Reads of captured tensors. A program sees each as one flat array, and computes the offsets itself."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fourstroke._arrays.torch import refuse_tangent
from fourstroke.torch._flex.functions import named
from fourstroke.torch._flex.symbols import Symbol, Traced, kind_of, lift, refuse

_INTEGERS = (torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64)
_READABLE = frozenset([torch.float32, torch.float16, torch.bfloat16, torch.float64, *_INTEGERS])


def _is_read_in_place(tensor: Tensor) -> bool:
    """A gradient needs an element for each index, so its tensor has to be contiguous."""
    return tensor.dtype in _READABLE and not tensor.requires_grad


def _strides(tensor: Tensor) -> tuple[int, ...]:
    if _is_read_in_place(tensor):
        return tensor.stride()
    return tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim))


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, _strides(tensor), strict=True))
    return last + 1 if tensor.numel() else 0


def flattened(tensor: Tensor) -> Tensor:
    """The array that the offsets refer to."""
    if _is_read_in_place(tensor):
        return tensor.as_strided([_extent(tensor)], [1])
    if tensor.dtype not in _READABLE:
        tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    return tensor.contiguous().view(-1)


class Subtable(Traced):
    """A tensor with some of its axes indexed, as in table[h]."""

    __slots__ = ("axes", "offset", "tensor")

    def __init__(self, tensor: Tensor, offset: Any, axes: list[tuple[int, int]]) -> None:
        """Each axis is a size and a stride."""
        self.tensor, self.offset, self.axes = tensor, offset, axes

    @property
    def shape(self) -> torch.Size:
        return torch.Size(size for size, _ in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def __getitem__(self, indices: Any) -> Any:
        return index(self, indices)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in range(len(self)))


def _as_subtable(table: Any) -> Subtable:
    if isinstance(table, Subtable):
        return table
    if not isinstance(table, Tensor) or table.layout is not torch.strided or table.is_nested:
        refuse("an index into something other than a plain tensor")
    refuse_tangent("a captured tensor", table)
    if table.requires_grad and not torch.is_grad_enabled():
        table = table.detach()
    if _extent(table) >= 2**31:
        refuse("a tensor of 2^31 elements or more")
    return Subtable(table, 0, list(zip(table.shape, _strides(table), strict=True)))


@named("only_element")
def _only_element(table: Any) -> Symbol:
    table = _as_subtable(table)
    if table.shape.numel() != 1:
        refuse(f"a whole tensor of shape {list(table.shape)} (index it down to one number first)")
    return Symbol("read", kind_of(table.dtype), lift(table.offset), immediate=table.tensor)


def _place(value: Any, size: int) -> Any:
    """An index from 0 to size - 1. The program checks one that is not known yet."""
    x = lift(value)
    if x.kind is not int:
        refuse(f"a {x.kind.__name__} as an index")
    if x.number is None:
        return Symbol("index", int, x, immediate=size)
    if not -size <= x.number < size:
        raise ValueError(
            f"score_mod or mask_mod has index {x.number}, which is out of range for an axis of size {size}"
        )
    return x.number % size


@named("getitem")
def index(table: Any, indices: Any) -> Any:
    table = _as_subtable(table)
    given = [value for value in (indices if isinstance(indices, tuple) else [indices]) if value is not None]
    skipped = [slice(None)] * (table.ndim - sum(value is not ... for value in given))
    dots = next((n for n, value in enumerate(given) if value is ...), len(given))
    given[dots : dots + 1] = skipped
    if len(given) > table.ndim:
        raise ValueError(f"score_mod or mask_mod has {len(given)} indices for a tensor of shape {list(table.shape)}")
    offset, axes = table.offset, []
    for value, (size, stride) in zip(given, table.axes, strict=True):
        if isinstance(value, slice):
            kept = range(size)[value]
            axes.append((len(kept), stride * kept.step))
        place = kept.start if isinstance(value, slice) else _place(value, size)
        step = place if stride == 1 else place * stride
        offset = step if isinstance(offset, int) and offset == 0 else offset + step
    part = Subtable(table.tensor, offset, axes)
    return part if axes else _only_element(part)


@named("embedding")
def _embedding(input: Any, weight: Tensor, **options: Any) -> Any:
    for name in ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"):
        if options.get(name) is not None and options[name] is not False:
            refuse(f"an embedding with {name}")
    return index(weight, input)


named("squeeze")(lambda x, dim=None: lift(x))
