"""Threads, and what this build can run."""

from pathlib import Path
from typing import TypedDict

from fourstroke import _core


class BackendInfo(TypedDict):
    name: str
    verified: str
    unavailable: str


class Info(TypedDict):
    version: str
    isa: str
    threads: int
    backends: list[BackendInfo]


def info() -> Info:
    """The version, the CPU path in use, the thread count, and each backend with how it has been verified."""
    facts: Info = _core.info()
    return facts


def set_num_threads(n: int) -> None:
    """Sets the thread count for the whole process. It never changes a result."""
    _core.set_num_threads(n)


def get_num_threads() -> int:
    """Until it is set: OpenMP's thread count, which PyTorch shares, capped by the container's CPU quota.

    On Windows and macOS: OMP_NUM_THREADS, or else the number of CPUs.
    """
    return _core.get_num_threads()


def get_include() -> str:
    """The folder that holds fourstroke/c.h."""
    return str(Path(_core.__file__).parent / "include")


def get_library_path() -> str:
    """The file of the shared library behind that header. Its CMake and pkg-config files are in folders beside it."""
    return str(Path(_core.__file__).parent / "lib" / _core.c_library)
