"""Arrays that offer the CUDA array interface, such as CuPy's. That interface says which stream they work on."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fourstroke._arrays.dtypes import numpy_dtype
from fourstroke._arrays.framework import Framework, Shape, from_list, namespace_of

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's codes for device memory and for managed memory
_LEGACY_STREAM = 1  # DLPack's name for the default stream, which PyTorch calls 0


def _is_on_cuda(array: Any) -> bool:
    return array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES  # A type like JAX's serves the CPU too.


def _device_of(array: Any) -> AbstractContextManager[object]:
    """CuPy allocates on its current device, and names that device's stream. Entering an array's makes it current."""
    device = getattr(array, "device", None)
    return device if isinstance(device, AbstractContextManager) else nullcontext()


def _stream_of(array: Any) -> int | None:
    if not _is_on_cuda(array):
        return None
    with _device_of(array):
        stream: int | None = getattr(array, "__cuda_array_interface__", {}).get("stream")
    return stream


class CudaArrays(Framework):
    def export(self, array: Any) -> object:
        return self._export(array, _stream_of(array))

    def export_beside(self, array: Any, framework: Framework, first: Any) -> object:
        if not _is_on_cuda(array):
            return super().export(array)
        try:
            stream = framework.stream(first) or _LEGACY_STREAM
        except TypeError:  # `first` names no stream. Such arrays can still be planned for.
            return self.export(array)
        return self._export(array, stream)

    def _export(self, array: Any, stream: int | None) -> object:
        """The producer has `stream` wait for the array. By default that is the legacy stream, which ends a capture."""
        if stream is None:
            return super().export(array)
        with _device_of(array):
            return array.__dlpack__(stream=stream)

    def stream(self, like: Any) -> int:
        return _stream_of(like) or super().stream(like)

    def upload(self, like: Any, values: Any) -> object:
        with _device_of(like):
            return namespace_of(like).asarray(from_list(values))

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: str) -> object:
        if _stream_of(like) is None:
            return super().empty(like, shape, strides, dtype)
        with _device_of(like):
            return namespace_of(like).empty(shape, dtype=numpy_dtype(dtype))
