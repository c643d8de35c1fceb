"""What an engine pays at the boundary: a planned run beyond its kernel, and float32 q over a float16 cache.

Usage: boundary.py MODULE, where MODULE is boundary.cpp as `make bench-boundary` builds it.
"""

import argparse
import ctypes
import functools
import statistics

import fourstroke as fs
import numpy as np
from fourstroke._tools.bench.rotation import rotating
from fourstroke._tools.bench.rounds import seconds_of
from fourstroke._tools.workload import Shape

CALLS = 500


def overheads(module: ctypes.CDLL, rounds: int) -> None:
    q, k, v = Shape(1, 1, 1, 16, 16, 64, 64, "float32").random()
    plan, expected, out = fs.plan(q, k, v), fs.attention(q, k, v), np.empty_like(q)
    addresses = (ctypes.c_void_p * 4)(*(array.ctypes.data for array in (q, k, v, out)))

    def run_into_out() -> None:
        for _ in range(CALLS):
            plan.run(q, k, v, out=out)

    def run() -> None:
        for _ in range(CALLS):
            plan.run(q, k, v)

    def attend() -> None:
        for _ in range(CALLS):
            fs.attention(q, k, v)

    kernel = functools.partial(module.run_kernel, addresses, CALLS)
    from_c = functools.partial(module.run_from_c, addresses, CALLS)
    for writer in (kernel, from_c, run_into_out):
        out.fill(0)
        writer()
        np.testing.assert_equal(out, expected)
    contenders = {"fourstroke_run": from_c, "plan.run(out=)": run_into_out, "plan.run": run, "fs.attention": attend}
    alone = statistics.median(seconds_of(kernel) for _ in range(rounds))
    print(f"tiny, float32: the kernel takes {alone / CALLS * 1e6:.2f} us")
    for name, call in contenders.items():
        beyond = statistics.median(seconds_of(call) - seconds_of(kernel) for _ in range(rounds))
        print(f"  {name}: {beyond / CALLS * 1e6:.2f} us beyond it")


def mixed_decode(name: str, batch: int, keys: int, rounds: int) -> None:
    q, k, v = Shape(batch, 32, 8, 1, keys, 128, 128, "float16").random()
    plain, mixed = (
        rotating(lambda k, v, q=queries: functools.partial(fs.attention, q, k, v), k, v)
        for queries in (q, q.astype(np.float32))
    )
    ratio = statistics.median(seconds_of(mixed()) / seconds_of(plain()) for _ in range(rounds))
    print(f"{name}: float32 q and result over float16 K/V take {ratio:.3f} times as long as all float16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("--rounds", type=int, default=201)
    arguments = parser.parse_args()
    overheads(ctypes.CDLL(arguments.module), arguments.rounds)
    for name, batch, keys in (("decode 1k", 1, 1024), ("decode 8k", 1, 8192), ("decode batch", 16, 2048)):
        mixed_decode(name, batch, keys, arguments.rounds)


if __name__ == "__main__":
    main()
