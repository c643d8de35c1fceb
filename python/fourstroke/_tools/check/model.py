"""The installed model: its library, its headers and its chips."""

import ctypes
import json
from pathlib import Path
from typing import NamedTuple

from fourstroke import _core

LIBRARY = Path(_core.__file__).parent / "lib" / "libfourstroke_model.so"
HEADERS = Path(_core.__file__).parent / "share" / "ascend" / "model"


class Chip(NamedTuple):
    target: str
    architecture: int


def find_chip(target: str) -> Chip:
    if not LIBRARY.exists():
        raise ValueError("this build has no model to check programs on; it needs Linux and FOURSTROKE_ASCEND=ON")
    describe = ctypes.CDLL(str(LIBRARY)).fourstroke_model_chip
    describe.restype = ctypes.c_char_p
    answer = json.loads(describe(target.encode(errors="replace")))
    if "error" in answer:
        raise ValueError(answer["error"])
    return Chip(**answer)
