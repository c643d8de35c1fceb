"""What the extension asks of an array's framework, and the answers for a plain DLPack producer."""

import sys
from typing import Any, TypeAlias

import numpy as np

from fourstroke._arrays.dtypes import numpy_dtype

Shape: TypeAlias = tuple[int, ...]

#: The library's limit on a batch, and one more for cu_seqlens.
_MOST_OFFSETS = 2**24 + 1


def from_list(values: Any) -> object:
    # NumPy would make a Python integer of each element of a range.
    array = np.arange(values.start, values.stop, values.step) if isinstance(values, range) else np.asarray(values)
    return array if array.size else array.astype(np.int64)


def namespace_of(array: Any) -> Any:
    """The module whose functions make such arrays, or None."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules.get(type(array).__module__.partition(".")[0])


class Framework:
    """Any DLPack producer, and plain lists. The extension reads NumPy's arrays itself, and asks only for new ones."""

    def admit(self, name: str, array: Any, writable: bool) -> None:
        """Refuses what the array's memory does not show."""
        plain = isinstance(array, list | tuple | range | int | float | np.generic)
        if not (hasattr(array, "__dlpack__") or (plain and not writable)):
            kind = type(array).__name__
            raise TypeError(f"{name} is of type {kind}; expected a NumPy, PyTorch or other DLPack array")
        if isinstance(array, range) and name != "slots" and array[_MOST_OFFSETS:]:
            raise ValueError(f"{name} is {array}; expected at most 2^24 sequences")

    @staticmethod
    def storage_of(array: Any) -> object:
        """What else must be held for the array's memory to stay, if a DLPack capsule is not enough."""
        return None

    def export(self, array: Any) -> object:
        """A DLPack capsule or a NumPy array. Not called for a type that offers DLPack's exchange API."""
        if not hasattr(array, "__dlpack__"):
            return from_list(array)
        try:
            return array.__dlpack__(max_version=(1, 0))
        except TypeError:  # from a producer older than DLPack 1.0
            return array.__dlpack__()

    def export_beside(self, array: Any, framework: "Framework", first: Any) -> object:
        """export() for a call that will run on the stream of `first`, a CUDA array of that framework."""
        return self.export(array)

    def refusal(self, name: str, array: Any, reason: object) -> Exception:
        """The error for an array that could not be exported, or is on a device that is not served."""
        device = getattr(array, "device", "cpu")
        if "cpu" not in str(device).lower():
            return ValueError(f"{name} is on device {device}; expected the CPU: copy it there first")
        cause = str(reason).partition("\n")[0]
        return TypeError(f"{name} cannot be read as an array in the CPU's memory: {cause}")

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: str) -> object:
        """A new contiguous array, whose strides are given. Once it is filled, adopt() gives it the type of `like`."""
        return np.empty(shape, numpy_dtype(dtype))

    def adopt(self, like: Any, array: object) -> object:
        """Hands a NumPy result to the framework of `like`, if that has a way to take one."""
        if not isinstance(array, np.ndarray) or isinstance(like, np.ndarray):
            return array
        if from_dlpack := getattr(namespace_of(like), "from_dlpack", None):
            from fourstroke import _core  # which imports this module while it loads

            return from_dlpack(_core.to_dlpack(array))
        return array

    def is_on_npu(self, array: Any) -> bool:
        return False

    def stream(self, like: Any) -> int:
        """The cudaStream_t or aclrtStream on which the framework now queues work for the device of `like`."""
        raise TypeError(
            f"the call has a CUDA array of type {type(like).__name__}, which does not say what stream it works on; "
            "expected a PyTorch tensor, or a stream in __cuda_array_interface__"
        )

    def upload(self, like: Any, values: Any) -> object:
        """A list as an array on the device of `like`."""
        return values

    def upload_lists(self, like: Any, options: dict[str, Any]) -> dict[str, Any]:
        pairs = ("window", "block_size")
        return {
            name: self.upload(like, value) if isinstance(value, list | tuple | range) and name not in pairs else value
            for name, value in options.items()
        }
