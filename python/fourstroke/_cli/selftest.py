"""Check each backend that can run here against the float64 reference, on seeded problems."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

import fourstroke as fs
from fourstroke._accuracy import relative_error, tolerance
from fourstroke._cli.output import print_table
from fourstroke._workload import DTYPES, Shape

_LSE_TOLERANCE = 1e-5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", metavar="D", help="a backend or a family of them; default: cpu")


def _problems() -> Iterator[tuple[str, Shape, dict[str, Any]]]:
    """Sizes that fill no tile evenly. Each option meets both a prefill and a decode."""
    rng = np.random.default_rng(0)
    for phase, queries, keys in (("prefill", 67, 150), ("decode", 1, 1100)):
        shape = Shape(2, 6, 2, queries, keys, 64, 64)
        options: dict[str, dict[str, Any]] = {
            "plain": {},
            "causal": {"causal": True},
            "window": {"causal": True, "window": (40, 0), "keep_first": 3},
            "chunks": {"chunk": 48, "q_offset": 20},
            "boolean mask": {"mask": rng.random((2, 1, queries, keys)) < 0.5},
            "additive mask": {"mask": rng.standard_normal((6, queries, keys), np.float32)},
            "softcap, ALiBi and sinks": {
                "softcap": 5.0,
                "alibi_slopes": 0.5 ** np.arange(2, 8),
                "sinks": np.arange(6.0),
            },
            "ragged": {"causal": True, "kv_lens": [keys - 7, 33], "kv_starts": [5, 0]},
            "paged": {"block_table": [[1, 0], [0, 1]], "kv_lens": [keys + 9, keys - 1]},
            "block mask": {"block_mask": rng.random((-(-queries // 16), -(-keys // 32))) < 0.5, "block_size": (16, 32)},
            "top-k": {"indices": np.argsort(rng.random((2, queries, keys)))[..., :50]},
        }
        for name, chosen in options.items():
            yield f"{phase}, {name}", shape, chosen
        yield f"{phase}, packed", dataclasses.replace(shape, layout="thd"), {"causal": True}
        yield f"{phase}, heads first", Shape(1, 3, 3, queries, keys, 128, 128, layout="bhsd"), {"causal": True}
        yield f"{phase}, odd widths", Shape(1, 5, 1, queries, keys, 37, 83), {"scale": 0.1}
    yield "decode, MLA", Shape(1, 16, 1, 1, 300, 576, 512, v_in_k=True), {}


def _backends(device: str) -> list[str]:
    known = fs.info()["backends"]
    named = [entry for entry in known if device in (entry["name"], entry["name"].partition(":")[0])]
    if not named:
        families = dict.fromkeys(name for entry in known for name in (entry["name"].partition(":")[0], entry["name"]))
        raise ValueError(f"--device is {device!r}; expected one of: {', '.join(families)}")
    if all(entry["unavailable"] for entry in named):
        raise ValueError(f"{device} is not available: {named[0]['unavailable']}")
    return [entry["name"] for entry in named if not entry["unavailable"]]


def execute(args: argparse.Namespace) -> int:
    backends = _backends(args.device)
    # For each backend and problem, the error over its tolerance; None if the backend refused.
    outcomes: dict[str, list[float | None]] = {backend: [] for backend in backends}
    for seed, (name, sizes, options) in enumerate(_problems()):
        for dtype in DTYPES:
            q, k, v = dataclasses.replace(sizes, dtype=dtype).random(seed)
            call = {**options, **sizes.layout_options()}
            wide = (tensor.astype(np.float64) for tensor in (q, k, v))
            exact, exact_lse = fs.attention(*wide, return_lse=True, backend="reference", **call)
            for backend in backends:
                try:
                    out, lse = fs.attention(q, k, v, return_lse=True, backend=backend, **call)
                except (ValueError, TypeError):
                    if backend.startswith("cpu"):  # which takes every option
                        raise
                    outcomes[backend].append(None)
                    continue
                errors = relative_error(out, exact), relative_error(lse, exact_lse.astype(np.float64))
                used = float(np.max(np.divide(errors, [tolerance(exact, q.dtype), _LSE_TOLERANCE])))
                outcomes[backend].append(used)
                if not used <= 1:
                    print(f"FAILED on {backend}: {name}, {dtype}: error {errors[0]:.1e}, of the lse {errors[1]:.1e}")

    rows = [_summary(backend, outcomes[backend]) for backend in backends]
    print_table(["backend", "result", "passed", "failed", "refused", "worst error / tolerance"], rows, text_columns=2)
    return 0 if all(row[1] == "ok" for row in rows) else 1


def _summary(backend: str, outcomes: list[float | None]) -> list[str]:
    ran = [used for used in outcomes if used is not None]
    passed = sum(used <= 1 for used in ran)
    counts = passed, len(ran) - passed, len(outcomes) - len(ran)
    return [backend, "ok" if 0 < passed == len(ran) else "FAILED", *map(str, counts), f"{np.max(ran, initial=0):.2f}"]
