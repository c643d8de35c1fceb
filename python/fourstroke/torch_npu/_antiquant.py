"""AntiQuant: int8 keys and values that stand for (code + offset) * scale."""

import torch
from torch import Tensor

from fourstroke._options import Layout
from fourstroke._quantized import Quantized, Role
from fourstroke.torch._types import InvalidArguments, MixedTypes
from fourstroke.torch_npu._checks import check_choice, wrong_shape

#: For each mode, the axes that have scales of their own, in their order. In a pool, B counts pages and S their slots.
_AXES = {0: "ND", 1: "BS", 2: "N", 3: "BNS", 4: "BS", 5: "BNS"}
_BY_PAGE = (4, 5)


def quantized_pair(
    k: Tensor, v: Tensor, scale: Tensor, offset: Tensor | None, mode: int, paged: bool
) -> tuple[Quantized, Quantized]:
    """From antiquant_scale and antiquant_offset, which hold the key's parameters and then the value's."""
    check_choice("antiquant_mode", mode, (0, 1))
    for name, both in (("antiquant_scale", scale), ("antiquant_offset", offset)):
        if both is not None and both.shape[:1] != (2,):
            raise wrong_shape(name, both, "a first axis of 2, for key and value")
    k_offset, v_offset = (None, None) if offset is None else offset.unbind()
    return (
        quantized(k, "k", "antiquant_", scale[0], k_offset, mode, paged),
        quantized(v, "v", "antiquant_", scale[1], v_offset, mode, paged),
    )


def quantized(
    codes: Tensor, role: Role, prefix: str, scale: Tensor, offset: Tensor | None, mode: int, paged: bool
) -> Quantized:
    """Wraps codes [B, S, N, D] or [T, N, D]. The arguments' names are `prefix` plus scale, offset and mode."""
    if codes.dtype is not torch.int8:
        raise MixedTypes(f"{prefix}scale is given for {codes.dtype}; fourstroke.torch_npu supports only int8 AntiQuant")
    check_choice(f"{prefix}mode", mode, _AXES)
    if mode in _BY_PAGE and not paged:
        raise InvalidArguments(f"{prefix}mode is {mode}, whose scales are paged; expected a block_table")
    if mode not in _BY_PAGE and "S" in _AXES[mode] and (paged or codes.ndim == 3):
        raise InvalidArguments(
            f"{prefix}mode is {mode}; fourstroke.torch_npu does not support it with a block_table or a T axis: "
            "store each token's scale with its page, as key_antiquant_mode 4 and 5 do"
        )
    scales = _broadcastable(f"{prefix}scale", scale, mode, codes)
    zero_points = None if offset is None else -_broadcastable(f"{prefix}offset", offset, mode, codes).float()
    layout: Layout = "bshd" if codes.ndim == 4 else "thd"
    return Quantized(codes, scales, format="int8", role=role, layout=layout, zero_points=zero_points)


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
