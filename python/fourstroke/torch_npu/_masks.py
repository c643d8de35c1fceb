"""sparse_mode, atten_mask and position biases, as options of attention()."""

import math
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from fourstroke.torch._errors import InvalidArguments, MixedTypes
from fourstroke.torch_npu._checks import wrong_shape
from fourstroke.torch_npu._lengths import Lengths

#: The default of pre_tokens and next_tokens.
UNLIMITED = 2147483647
TRIANGLE_SHAPE = (2048, 2048)
PREFIX_SHAPE = (3072, 2048)


class Mode(IntEnum):
    """sparse_mode. Only DEFAULT, ALL and PREFIX take a full mask; the others take a compressed one."""

    DEFAULT = 0
    ALL = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3
    BAND = 4
    PREFIX = 5
    COMPRESSED_PREFIX = 6
    CUT_BOTTOM_RIGHT = 7
    CUT_TOP_LEFT = 8


def position_options(mode: int, pre_tokens: int, next_tokens: int, lengths: Lengths) -> dict[str, Any]:
    """Which keys a query sees by its position alone. Of a prefix mode's rule, that leaves out the prefix."""
    top_left = [0] * len(lengths.queries)
    match mode:
        case Mode.DEFAULT:
            return _band(pre_tokens, next_tokens, top_left, lengths)
        case Mode.TOP_LEFT:
            return {"causal": True, "q_offset": 0}
        case Mode.BOTTOM_RIGHT:
            return {"causal": True, "q_offset": _one_if_equal(lengths.bottom_right())}
        case Mode.BAND:
            return _band(pre_tokens, next_tokens, lengths.bottom_right(), lengths)
        case Mode.PREFIX | Mode.COMPRESSED_PREFIX:
            return {"window": (None, 0)}  # Not `causal`, which would also hide the later keys of keep_first.
        case Mode.CUT_BOTTOM_RIGHT:
            last = max([0, *(index for index, count in enumerate(lengths.queries) if count)])
            return _cut(last, pre_tokens, next_tokens, lengths.bottom_right(), lengths)
        case Mode.CUT_TOP_LEFT:
            first = next((index for index, count in enumerate(lengths.keys) if count), 0)
            return _cut(first, pre_tokens, next_tokens, top_left, lengths)
    return {}


def _one_if_equal(q_offsets: list[int]) -> int | list[int]:
    """On an NPU, a list would have to be copied to the device."""
    return q_offsets[0] if q_offsets and min(q_offsets) == max(q_offsets) else q_offsets


def _band(pre_tokens: int, next_tokens: int, q_offsets: list[int], lengths: Lengths) -> dict[str, Any]:
    if pre_tokens + next_tokens < 0:
        raise InvalidArguments(
            f"the band of {pre_tokens} tokens before a query and {next_tokens} after it is empty; "
            "expected a sum of 0 or more"
        )
    reach = sum(lengths.longest())
    before, after = (max(-reach, min(side, reach)) for side in (pre_tokens, next_tokens))
    # A window holds the query's own position. If the band lies beside the diagonal, the queries move into it.
    shift = min(after, 0) - min(before, 0)
    window = None if before == reach else before + shift, None if after == reach else after - shift
    if window == (None, None):
        return {}
    rule = {"causal": True} if window == (None, 0) else {"window": window}
    return rule | {"q_offset": _one_if_equal([offset + shift for offset in q_offsets])}


def _cut(index: int, pre_tokens: int, next_tokens: int, q_offsets: list[int], lengths: Lengths) -> dict[str, Any]:
    """Causal sequences, of which one has some of its queries on another device, and so has a band in its place."""
    if sum(count > 0 for count in lengths.queries) == 1 and lengths.queries[index]:
        return _band(pre_tokens, next_tokens, lengths.bottom_right(), lengths)
    keys, queries = lengths.keys[index], lengths.queries[index]
    if pre_tokens < keys:
        raise InvalidArguments(
            f"pre_tockens is {pre_tokens}; sparse_mode 7 and 8 expect at least the {keys} keys of the cut sequence"
        )
    q_offsets[index] = keys - queries + max(-keys, min(next_tokens, queries))
    return {"causal": True, "q_offset": _one_if_equal(q_offsets)}


def check_mask_type(mask: Tensor) -> None:
    if mask.dtype not in (torch.bool, torch.uint8, torch.int8):
        raise MixedTypes(f"atten_mask is {mask.dtype}; expected bool, uint8 or int8, with true for a hidden key")


def is_compressed(mask: Tensor, shape: tuple[int, int] = TRIANGLE_SHAPE) -> bool:
    return mask.shape in (shape, (1, *shape), (1, 1, *shape))


def check_compressed(mask: Tensor, mode: int) -> None:
    """The mode says all that such a mask holds. A look at one corner finds the usual mistakes, such as its inverse."""
    shape = PREFIX_SHAPE if mode == Mode.COMPRESSED_PREFIX else TRIANGLE_SHAPE
    if not is_compressed(mask, shape):
        raise wrong_shape("atten_mask", mask, f"the compressed mask of sparse_mode {mode}, {list(shape)}")
    check_triangle(mask[..., :16, :16], f"sparse_mode {mode}")


def check_triangle(mask: Tensor, user: str) -> None:
    """Only on the CPU, since to read a device's memory would wait for it."""
    if mask.is_cpu and not torch.compiler.is_compiling():
        hidden = mask.bool()
        if not torch.equal(hidden, torch.ones_like(hidden).triu_(1)):
            raise InvalidArguments(
                f"atten_mask is not the causal mask that {user} expects, which is true only above the diagonal: "
                "use torch.ones(...).triu(1).bool()"
            )


def without_repeats(x: Tensor) -> Tensor:
    """Undoes expand(), whose repeats any arithmetic would write out."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def joined_mask(hidden: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """attention() takes one mask, in which true means visible."""
    if hidden is None:
        return bias
    hidden = without_repeats(hidden)
    return hidden.logical_not() if bias is None else torch.where(hidden.bool(), -math.inf, bias)


def check_bias_type(name: str, bias: Tensor) -> None:
    if not bias.is_floating_point():
        raise MixedTypes(f"{name} is {bias.dtype}; expected a float type, such as that of query")
