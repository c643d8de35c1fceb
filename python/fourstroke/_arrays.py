"""What the extension needs to know about array frameworks. It calls these; none of them imports a framework."""

import importlib
import sys
from typing import Any

import numpy as np

_CAPSULE = type(np.empty(0).__dlpack__())


class DtypeCodes(dict[object, int]):
    """The place of a NumPy dtype among `names`, or -1. Filled on demand, as ml_dtypes is slow to import."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __missing__(self, dtype: np.dtype[Any]) -> int:
        self[dtype] = self._names.index(dtype.name) if dtype.isnative and dtype.name in self._names else -1
        return self[dtype]


def _numpy_dtype(name: str) -> Any:
    return np.sctypeDict.get(name) or getattr(importlib.import_module("ml_dtypes"), name)


def torch_of(array: object) -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(array, torch.Tensor) else None


def refuse_tangent(torch: Any, name: str, tensor: Any) -> None:
    """PyTorch would take a result without a tangent to have a derivative of zero."""
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{name} has a forward-mode tangent; Fourstroke gives reverse-mode gradients only")


def exported(name: str, array: Any, writable: bool) -> object:
    """Anything but a NumPy array, as a DLPack capsule, a DLPack producer or a NumPy array."""
    if type(array) is _CAPSULE:
        return array
    if torch := torch_of(array):
        if not array.is_cpu:
            raise ValueError(f"{name} is on device {array.device}; expected the CPU: use {name}.cpu()")
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which this call does not give: detach it, or use torch.no_grad()"
            )
        if array.layout is not torch.strided or array.is_nested or array.is_neg():
            raise TypeError(f"{name} is a sparse, nested or lazily negated tensor; expected a plain strided one")
        refuse_tangent(torch, name, array)
        if writable:  # so that autograd notices if it had saved the old values
            torch.autograd.graph.increment_version(array)
        # Ten times faster than Tensor.__dlpack__, which a tiny call would feel.
        return torch.utils.dlpack.to_dlpack(array)
    if hasattr(array, "__dlpack__"):
        return array
    if not writable and isinstance(array, list | tuple | range | int | float | np.generic):
        values = np.asarray(array)
        return values if values.size else values.astype(np.int64)
    raise TypeError(f"{name} is of type {type(array).__name__}; expected a NumPy, PyTorch or other DLPack array")


def empty(like: Any, shape: list[int], dtype: str) -> tuple[object, object]:
    """A new array, and the same as exported() would give it: it needs none of those checks."""
    if torch := torch_of(like):
        wanted = getattr(torch, dtype)
        # The usual case takes half the time without arguments to parse.
        alike = like.dtype is wanted and [*like.shape] == shape and like.is_contiguous()
        tensor = torch.empty_like(like) if alike else like.new_empty(shape, dtype=wanted)
        return tensor, torch.utils.dlpack.to_dlpack(tensor)
    array = np.empty(shape, _numpy_dtype(dtype))
    return array, array


def dtype_name(dtype: object) -> str:
    """ "bfloat16" for that string, or for NumPy's or PyTorch's type of that name."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def reinterpreted(memory: Any, shape: list[int], dtype: str) -> object:
    """A NumPy array of bytes as one of another shape and type."""
    return memory.view(_numpy_dtype(dtype)).reshape(shape)


def as_result(like: Any, array: object) -> object:
    """Hands a NumPy result to the framework of `like`, if that has a way to take one."""
    if not isinstance(array, np.ndarray) or isinstance(like, np.ndarray):
        return array
    if hasattr(like, "__array_namespace__"):
        framework = like.__array_namespace__()
    else:
        framework = sys.modules.get(type(like).__module__.partition(".")[0])
    if from_dlpack := getattr(framework, "from_dlpack", None):
        from fourstroke import _core  # which imports this module while it loads

        return from_dlpack(_core.to_dlpack(array))
    return array
