"""Checks and times one CUDA backend, beside PyTorch's cuDNN and flash backends and a ceiling from the same rounds.

python bench/gpu.py [--backend B]    times it on GPU 0; bench/gpu.sh builds and tests first
python bench/gpu.py --check          only compares each case with float64
python bench/gpu.py --once           one call of each main kernel, for a profiler
python bench/gpu.py --rehearse       any of these on the CPU, with tiny sizes. Its figures mean nothing.

It exits with 1 if one of our results is wrong. A missed target is only reported.
"""

import argparse
import functools
import importlib.util
import math
import sys
import time
from collections.abc import Callable
from statistics import median

import fourstroke as fs
import torch
from fourstroke._tools.bench.rounds import interleave
from gpu_cases import PEERS, Case, cases, ceiling, error_over_rounding, normal, ours, peer

SAMPLE_SECONDS = 0.02
MOST_ERROR = 2
#: Too few to fill the device's queue, which would make the host wait.
QUEUED_CALLS = 100


class Bench:
    def __init__(self, backend: str, rounds: int, rehearse: bool) -> None:
        self.rounds, self.on_gpu, self.shrink = rounds, not rehearse, 64 if rehearse else 1
        self.backend = "auto" if rehearse else backend
        self.name = backend

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def seconds(self, call: Callable[[], object], count: int, until_done: bool = True) -> float:
        self.wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        if until_done:
            self.wait()
        return (time.perf_counter() - start) / count

    def stopwatch(self, call: Callable[[], object]) -> Callable[[], float]:
        """Gives the seconds of one call. On a GPU the calls replay from a graph, so that no host time counts.

        A graph does not keep its tensors alive: the caller must.
        """
        call()
        if not self.on_gpu:
            return functools.partial(self.seconds, call, 1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        count = math.ceil(SAMPLE_SECONDS / min(self.seconds(graph.replay, 1) for _ in range(2)))
        return functools.partial(self.seconds, graph.replay, count)

    def figures(self, case: Case, call: Callable[[], object]) -> list[str]:
        """Our rate, the ceiling's, our speed over each of the others, and the verdicts."""
        probe, probe_work = ceiling(case, self.shrink)
        watches = {"ours": self.stopwatch(call), "ceiling": self.stopwatch(probe)}
        for name, backend in PEERS.items() if case.softcap is None else ():
            try:
                watches[name] = self.stopwatch(peer(case, backend))
            except RuntimeError as error:
                print(f"{name} refuses {case.name}: {error}".partition("\n")[0], file=sys.stderr)
        rates = {
            name: [(probe_work if name == "ceiling" else case.work()) / seconds for seconds in reading]
            for name, reading in zip(watches, interleave(list(watches.values()), self.rounds), strict=True)
        }
        ratios = {name: median(a / b for a, b in zip(rates["ours"], rates[name], strict=True)) for name in rates}
        verdicts = (
            f"{least} x {other} "
            + ("unmeasured" if other not in ratios else "met" if ratios[other] >= least else "missed")
            for other, least in case.targets[self.name].items()
        )
        return [
            f"{median(rates['ours']) / 1e12:.3g} {'TB/s' if case.decodes else 'TFLOP/s'}",
            f"{median(rates['ceiling']) / 1e12:.3g}",
            *(f"{ratios[other]:.2f}" if other in ratios else "" for other in ("ceiling", *PEERS)),
            "; ".join(verdicts),
        ]

    def row(self, case: Case, timed: bool) -> bool:
        """Prints the case's row, and returns whether our result is right. A wrong one is not timed."""
        call = ours(case, self.backend)
        try:
            error = error_over_rounding(case, call())
        except ValueError as failure:
            print(f"| {case.name} | FAILED: {failure} |")
            return False
        right = error <= MOST_ERROR
        cells = [
            f"{error:.2f}" if right else f"WRONG: {error:.2f}",
            *(self.figures(case, call) if right and timed else ()),
        ]
        print(f"| {case.name} | {' | '.join(cells)} |")
        return right

    def host_times(self) -> None:
        """The time until a small call returns, with nothing waited for."""
        q, k, v = (
            normal(1, tokens, 8, 128).to("cuda" if self.on_gpu else "cpu", torch.float16) for tokens in (1, 128, 128)
        )
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        calls: dict[str, Callable[[], object]] = {
            "PyTorch's attention": functools.partial(torch.nn.functional.scaled_dot_product_attention, *heads_first),
            "fs.attention": functools.partial(fs.attention, q, k, v, backend=self.backend),
            "plan.run": functools.partial(fs.plan(q, k, v, backend=self.backend).run, q, k, v),
        }
        if self.on_gpu and importlib.util.find_spec("cupy"):
            arrays = map(importlib.import_module("cupy").from_dlpack, (q, k, v))
            calls["fs.attention on CuPy"] = functools.partial(fs.attention, *arrays, backend=self.backend)
        for call in calls.values():
            call()
        watches = [functools.partial(self.seconds, call, QUEUED_CALLS, until_done=False) for call in calls.values()]
        print("\n| call | the host's time |\n|---|---|")
        for name, reading in zip(calls, interleave(watches, self.rounds), strict=True):
            print(f"| {name} | {1e6 * median(reading):.1f} us |")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=["cuda", "cuda:hopper"], default="cuda")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rehearse", action="store_true")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true")
    mode.add_argument("--once", action="store_true")
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --rehearse runs on the CPU")
    bench = Bench(args.backend, args.rounds, args.rehearse)
    timed = not args.check and not args.once
    chip = "a rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    print(f"{args.backend}: {chip}, PyTorch {torch.__version__}, bfloat16", end="")
    print(f"; medians of {args.rounds} interleaved rounds\n" if timed else "\n")
    figures = ["rate", "ceiling", *(f"x {other}" for other in ("ceiling", *PEERS)), "target"]
    columns = ["case", "error / rounding", *(figures if timed else [])]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    torch.manual_seed(0)
    with torch.device("cpu" if args.rehearse else "cuda"):
        right = [bench.row(case, timed) for case in cases(args.backend, bench.shrink) if case.profiled or not args.once]
    if timed:
        # Outside the `with`, which would add its own time to every call of PyTorch.
        bench.host_times()
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
