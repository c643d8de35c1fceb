"""What the CPU kernels do not take, and so what an adapter leaves to its framework."""

import warnings

import torch
from torch import Tensor

from fourstroke import _calls

MAX_WIDTH = 1024
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_reasons_given: set[str] = set()


def why_not(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """The reason that the types and shapes give to leave a call to PyTorch, if there is one."""
    if q.dtype not in DTYPES:
        return str(q.dtype)
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.ndim > 2 and q.shape[-3] == 0):
        return "tensors without heads"
    if not (0 < q.shape[-1] <= MAX_WIDTH and 0 < v.shape[-1] <= MAX_WIDTH):
        return f"head widths outside 1 to {MAX_WIDTH}"
    if min(k.ndim, v.ndim) > 2 and k.shape[-3] != v.shape[-3] and min(k.shape[-3], v.shape[-3]) != 1:
        return "key and value with different head counts"
    return None


def leave(reason: str) -> None:
    """Counts a call that has gone to PyTorch, and warns once of each reason."""
    _calls.left(reason)
    if reason not in _reasons_given:
        _reasons_given.add(reason)
        warnings.warn(f"Fourstroke does not take {reason}; PyTorch computes such attention", stacklevel=3)
