"""The errors of the drop-ins, which are also those of the functions that they stand in for."""

from torch import Tensor


class InvalidArguments(ValueError, RuntimeError):
    """What Fourstroke raises for bad input, and what PyTorch does."""


class MixedTypes(TypeError, RuntimeError):
    """What Fourstroke raises for a wrong type, and what PyTorch and flash-attn do."""


def check_one_type(q: Tensor, k: Tensor, v: Tensor) -> None:
    if (isinstance(k, Tensor) and k.dtype is not q.dtype) or (isinstance(v, Tensor) and v.dtype is not q.dtype):
        raise MixedTypes(
            f"q is {q.dtype}, k is {k.dtype} and v is {v.dtype}; expected one type for all three: "
            "convert k and v to the type of q, or call fourstroke.attention, which takes them as they are"
        )


def check_head_counts(q_heads: int, kv_heads: int, enable_gqa: bool) -> None:
    if q_heads != kv_heads and not enable_gqa:
        raise InvalidArguments(
            f"query has {q_heads} heads and key has {kv_heads}; expected the same, or enable_gqa=True"
        )
