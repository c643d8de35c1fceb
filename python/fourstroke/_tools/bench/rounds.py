"""Times a trial. A shared machine changes speed from one minute to the next, so only ratios within a round count."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

import numpy as np

from fourstroke._tools.bench import ceilings
from fourstroke._tools.bench.trial import Contender, Trial

_SAMPLE_SECONDS = 0.02  # Shorter calls are timed in a loop.
_LONG_CALL_SECONDS = 0.3
_SPIN_SECONDS = 0.015  # how long idle OpenMP threads may keep a core busy
_TRIAL_SECONDS = 1.0
_ROUNDS = (5, 25)

_Reading = TypeVar("_Reading")


@dataclass(frozen=True)
class Rival:
    name: str
    form: str
    seconds: float
    speedup: float  #: Its time over ours.
    error: float


@dataclass(frozen=True)
class Timing:
    """Medians over the rounds."""

    rounds: int
    seconds: float
    share: float  #: The floor over our time.
    share_quartiles: tuple[float, float]
    bound: str  #: "compute" or "memory": which ceiling sets the floor.
    fma_flops_per_second: float
    read_bytes_per_second: float
    peers: list[Rival]
    baseline: Rival | None
    bfloat16_flops_per_second: float | None = None  #: Only for that type, on a path with instructions for it.
    bfloat16_share: float | None = None  #: As `share`, with their peak even if it is not the highest.
    int8_operations_per_second: float | None = None  #: Only for a case that may multiply codes.
    products: str = "float32"  #: The fastest kind that the case may use. Its peak is the one in the floor.


class _Stopwatch:
    """Gives the seconds of one call of a contender, from a loop that is long enough to time."""

    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._count = 1

    def __call__(self) -> float:
        while (elapsed := self._loop()) < _SAMPLE_SECONDS / 2:
            self._count = math.ceil(self._count * _SAMPLE_SECONDS / elapsed)
        self.sample_seconds = elapsed
        return elapsed / self._count

    def _loop(self) -> float:
        calls = [self._contender.next_call() for _ in range(self._count)]
        if self._contender.own_threads:
            time.sleep(_SPIN_SECONDS)
        gc.disable()
        try:
            start = time.perf_counter()
            for call in calls:
                call()
            return time.perf_counter() - start
        finally:
            gc.enable()


def fastest(first_seconds: dict[Contender, float]) -> Contender:
    """A short race between forms that have each been called once. One that is far behind leaves it."""
    watches = {form: _Stopwatch(form) for form in first_seconds}
    # A long first call counts. A short one may be mostly set-up, or have found its data in a cache.
    best = {form: first if first > _LONG_CALL_SECONDS else watches[form]() for form, first in first_seconds.items()}
    for _ in range(2):
        best = {form: seconds for form, seconds in best.items() if seconds < 2 * min(best.values())}
        if len(best) > 1 and sum(best.values()) < _TRIAL_SECONDS:
            best = {form: min(seconds, watches[form]()) for form, seconds in best.items()}
    return min(best, key=best.__getitem__)


def timed(call: Callable[[], _Reading]) -> tuple[float, _Reading]:
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def seconds_of(call: Callable[[], object]) -> float:
    return timed(call)[0]


def interleave(steps: Sequence[Callable[[], _Reading]], rounds: int | None) -> list[list[_Reading]]:
    """Runs the steps in turns, and gives what each has returned in each round."""
    readings: list[list[_Reading]] = [[] for _ in steps]
    least, most = (rounds, rounds) if rounds else _ROUNDS
    deadline = time.perf_counter() + _TRIAL_SECONDS
    for done in range(most):
        if done >= least and time.perf_counter() > deadline:
            break
        # Every other round runs backwards, so that a drift in speed favours nobody.
        for step, values in list(zip(steps, readings, strict=True))[:: -1 if done % 2 else 1]:
            values.append(step())
    return readings


def time_trial(trial: Trial, dtype: str, rounds: int | None = None) -> Timing:
    """By default, as many rounds as fit in a second, but at least five."""
    watch = _Stopwatch(trial.ours)
    watch()
    probe_seconds = min(watch.sample_seconds, _LONG_CALL_SECONDS)
    probes = ceilings.peaks(probe_seconds, dtype, trial.integer)
    rivals = [trial.baseline, *trial.peers] if trial.baseline else trial.peers
    steps: list[Callable[[], float]] = [*probes.values(), ceilings.bandwidth(probe_seconds, dtype), watch]
    steps += map(_Stopwatch, rivals)
    readings = list(map(np.array, interleave(steps, rounds)))
    peaks = dict(zip(probes, readings, strict=False))
    read, ours, *theirs = readings[len(peaks) :]

    rates = {kind: float(median(peak)) for kind, peak in peaks.items()}
    products = max(rates, key=rates.__getitem__)
    # K and V that stay in a CPU's caches come faster than memory gives them.
    memory = (trial.kv_bytes if trial.cold else 0) / read
    shares = {kind: np.maximum(trial.flops / peak, memory) / ours for kind, peak in peaks.items()}
    low, share, high = np.percentile(shares[products], [25, 50, 75]).tolist()
    compared = [
        Rival(rival.name, rival.form, float(median(seconds)), float(median(seconds / ours)), rival.error)
        for rival, seconds in zip(rivals, theirs, strict=True)
    ]
    baseline = compared.pop(0) if trial.baseline else None
    return Timing(
        rounds=len(ours),
        seconds=float(median(ours)),
        share=share,
        share_quartiles=(low, high),
        bound="compute" if median(trial.flops / peaks[products]) >= median(memory) else "memory",
        fma_flops_per_second=rates["float32"],
        read_bytes_per_second=float(median(read)),
        peers=compared,
        baseline=baseline,
        bfloat16_flops_per_second=rates.get("bfloat16"),
        bfloat16_share=float(median(shares["bfloat16"])) if "bfloat16" in shares else None,
        int8_operations_per_second=rates.get("int8"),
        products=products,
    )
