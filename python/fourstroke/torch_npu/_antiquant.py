"""AntiQuant: int8 keys and values that stand for (code + offset) * scale."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourstroke._options import Layout
from fourstroke._quantized import Quantized, Role
from fourstroke.torch._errors import InvalidArguments, MixedTypes
from fourstroke.torch_npu._checks import check_choice, check_optional_tensors, check_together, wrong_shape

#: For each mode, the axes that have scales of their own, in their order. In a pool, B counts pages and S their slots.
_AXES = {0: "ND", 1: "BS", 2: "N", 3: "BNS", 4: "BS", 5: "BNS"}
_BY_PAGE = (4, 5)


class Parameters(NamedTuple):
    """Three of the operator's arguments, whose names are `prefix` plus that of the field."""

    prefix: str
    scale: Tensor | None
    offset: Tensor | None
    mode: int


def keys_and_values(
    k: Tensor, v: Tensor, of_both: Parameters, of_key: Parameters, of_value: Parameters, paged: bool
) -> tuple[Any, Any]:
    """k and v as attention() takes them. If there are parameters for each and for both, those for each count."""
    for prefix, scale, offset, _ in (of_both, of_key, of_value):
        check_optional_tensors(**{f"{prefix}scale": scale, f"{prefix}offset": offset})
    check_together(key_antiquant_scale=of_key.scale, value_antiquant_scale=of_value.scale)
    check_together(key_antiquant_offset=of_key.offset, value_antiquant_offset=of_value.offset)
    if of_key.scale is None and of_key.offset is None:
        of_key, of_value = _halves(of_both)
    return _operand(k, "k", of_key, paged), _operand(v, "v", of_value, paged)


def _halves(of_both: Parameters) -> list[Parameters]:
    prefix, scale, offset, mode = of_both
    check_choice(f"{prefix}mode", mode, (0, 1))
    for name, x in (("scale", scale), ("offset", offset)):
        if x is not None and x.shape[:1] != (2,):
            raise wrong_shape(prefix + name, x, "a first axis of 2, for key and value")
    scales, offsets = ((None, None) if x is None else x.unbind() for x in (scale, offset))
    return [Parameters(prefix, scales[half], offsets[half], mode) for half in (0, 1)]


def _operand(x: Tensor, role: Role, parameters: Parameters, paged: bool) -> Tensor | Quantized:
    """x is [B, S, N, D] or [T, N, D]."""
    prefix, scale, offset, mode = parameters
    if scale is None:
        if offset is not None:
            raise InvalidArguments(f"{prefix}offset is given; expected {prefix}scale with it")
        if x.dtype is torch.int8:
            raise MixedTypes("key or value is int8; expected antiquant_scale or key_antiquant_scale with it")
        return x
    if x.dtype is not torch.int8:
        raise MixedTypes(f"{prefix}scale is given for {x.dtype}; fourstroke.torch_npu supports only int8 AntiQuant")
    check_choice(f"{prefix}mode", mode, _AXES)
    if mode in _BY_PAGE and not paged:
        raise InvalidArguments(f"{prefix}mode is {mode}, whose scales are paged; expected a block_table")
    if mode not in _BY_PAGE and "S" in _AXES[mode] and (paged or x.ndim == 3):
        raise InvalidArguments(
            f"{prefix}mode is {mode}; fourstroke.torch_npu does not support it with a block_table or a T axis: "
            "store each token's scale with its page, as key_antiquant_mode 4 and 5 do"
        )
    scales = _broadcastable(f"{prefix}scale", scale, mode, x)
    zero_points = None if offset is None else -_broadcastable(f"{prefix}offset", offset, mode, x).float()
    layout: Layout = "bshd" if x.ndim == 4 else "thd"
    return Quantized(x, scales, format="int8", role=role, layout=layout, zero_points=zero_points)


def _broadcastable(name: str, x: Tensor, mode: int, codes: Tensor) -> Tensor:
    """The documented shapes of a mode differ in their axes of 1, and in whether N and D are one axis."""
    order = "BSND"[-codes.ndim :]
    sizes = dict(zip(order, codes.shape, strict=True))
    axes = "" if mode == 0 and x.numel() == 1 else _AXES[mode]
    shape = [sizes[axis] for axis in axes]
    given = [size for size in x.shape if size != 1]
    if given != [size for size in shape if size != 1] and not (mode == 0 and given == [sizes["N"] * sizes["D"]]):
        raise wrong_shape(name, x, f"[{', '.join(axes)}] = {shape} in mode {mode}, apart from axes of 1")
    shared = "".join(axis for axis in order if axis not in axes)
    return x.reshape(shape + [1] * len(shared)).permute([(axes + shared).index(axis) for axis in order])
