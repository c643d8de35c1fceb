"""Compares the installed build with another on the dense cases: the time of each, call by call in turn, and the bits.

Usage: builds.py FOLDER, where FOLDER holds the other build's package, as from `pip install --target FOLDER`.
"""

import argparse
import ctypes
import functools
import importlib
import statistics
import sys
import time
from types import ModuleType
from typing import Any

import fourstroke as fs
from fourstroke._tools.bench import dense
from fourstroke._tools.bench.problem import Problem
from fourstroke._tools.bench.rotation import rotating
from fourstroke._tools.bench.rounds import seconds_of
from fourstroke._tools.workload import DTYPES, Tensor

CASES = {case.name: case.build for case in dense.CASES if not case.needs}


def load_other(folder: str) -> ModuleType:
    """In this process, so that both builds share one pool of threads and the same arrays."""

    def take_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "fourstroke"}

    ours = take_modules()
    sys.path.insert(0, folder)
    # nanobind keeps a register of classes in the interpreter's state, and would not let the other build add its own.
    ctypes.pythonapi.PyInterpreterState_Get.restype = ctypes.pythonapi.PyInterpreterState_GetDict.restype = (
        ctypes.c_void_p
    )
    state = ctypes.c_void_p(ctypes.pythonapi.PyInterpreterState_Get())
    shared = ctypes.cast(ctypes.pythonapi.PyInterpreterState_GetDict(state), ctypes.py_object).value
    shared.update({f"hidden{name}": shared.pop(name) for name in list(shared) if "nb_internals" in name})
    other = importlib.import_module("fourstroke")
    sys.path.pop(0)
    take_modules()
    sys.modules.update(ours)
    if other.__file__ == fs.__file__:
        raise SystemExit(f"{folder} holds no other build of fourstroke")
    return other


def compare(problem: Problem, builds: tuple[ModuleType, ModuleType], budget: float) -> tuple[float, bool]:
    """The first build's time over the second's, and whether their results have the same bits."""

    def inputs(k: Tensor, v: Tensor | None = None) -> Any:
        return problem.q, k, k[..., : problem.shape.v_head_dim] if v is None else v

    next_inputs = rotating(inputs, *problem.caches(), cold=problem.cold)

    def seconds(build: ModuleType) -> float:
        return seconds_of(functools.partial(build.attention, *next_inputs(), **problem.options))

    first, second = (build.attention(*inputs(*problem.caches()), **problem.options).tobytes() for build in builds)
    ratios: list[float] = []
    end = time.perf_counter() + budget
    while len(ratios) < 3 or time.perf_counter() < end:
        # In this order, a machine that drifts slows both alike.
        a, b, c, d = map(seconds, builds + builds[::-1])
        ratios.append((a + d) / (b + c))
    return statistics.median(ratios), first == second


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seconds", type=float, default=2, help="for each case and type")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    arguments = parser.parse_args()
    builds = fs, load_other(arguments.folder)
    print("This build's time over the other's", f"| case | {' | '.join(DTYPES)} |", "|---" * 4 + "|", sep="\n")
    all_same = True
    for name in arguments.cases:
        results = [compare(CASES[name].problem(dtype, "bshd"), builds, arguments.seconds) for dtype in DTYPES]
        cells = [f"{ratio:.3f}{'' if same else ', OTHER BITS'}" for ratio, same in results]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        all_same &= all(same for _, same in results)
    return 0 if all_same else 1


if __name__ == "__main__":
    sys.exit(main())
