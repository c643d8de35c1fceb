"""Check each backend that can run here against the float64 reference, on seeded problems."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

import fourstroke as fs
from fourstroke import _core
from fourstroke._options import Format
from fourstroke._tools.accuracy import relative_error, tolerance
from fourstroke._tools.cli import on_cuda
from fourstroke._tools.cli.output import print_table
from fourstroke._tools.workload import DTYPES, Shape, Tensor, normal

_LSE_TOLERANCE = 1e-5
_EIGHT_BIT_TOLERANCE = 4e-2
_FLOAT32_GRADIENT_TOLERANCE = 1e-5
_FORMATS: tuple[Format, ...] = ("int8", "fp8_e4m3", "mxfp8", "q8_0", "q4_0")

#: Runs a problem on a backend, and gives the error and the tolerance of each result by its name.
Check: TypeAlias = Callable[[str], dict[str, tuple[float, float]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=str.lower, default="cpu", metavar="D", help="a backend or a family of them; default: cpu"
    )
    parser.add_argument("--alone", action="store_true", help="only the backend of that very name, not its family")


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
    yield "decode, many heads", Shape(1, 24, 8, 1, 301, 80, 80), {"window": (200, 0)}
    yield "decode, MLA", Shape(1, 16, 1, 1, 300, 576, 512, v_in_k=True), {}


def _last_place(dtype: np.dtype[Any]) -> float:
    return float(np.spacing(dtype.type(1)))


def _rounds_weights(tensors: list[Any], options: dict[str, Any], backend: str) -> bool:
    """Where q, k and v are all quantized, P may be too. A CPU's plan says whether it is."""
    if not all(isinstance(x, fs.Quantized) for x in tensors):
        return False
    if not backend.startswith("cpu"):
        return True
    return fs.plan(*tensors, backend=backend, **options).to_dict()["arithmetic"] in ("int8", "mxfp8")


def _forward(tensors: list[Any], options: dict[str, Any]) -> Check:
    wide = [(x.dequantize() if isinstance(x, fs.Quantized) else x).astype(np.float64) for x in tensors]
    exact, exact_lse = fs.attention(*wide, return_lse=True, backend="reference", **options)

    def check(backend: str) -> dict[str, tuple[float, float]]:
        attend: Any = on_cuda.attention if backend.startswith("cuda") else fs.attention
        out, lse = attend(*tensors, return_lse=True, backend=backend, **options)
        # Other backends may round dequantized values to the type of the result.
        rounds = not backend.startswith("cpu") and any(isinstance(x, fs.Quantized) for x in tensors)
        last_place = _last_place(out.dtype) if rounds else 0
        least_tolerance = _EIGHT_BIT_TOLERANCE if _rounds_weights(tensors, options, backend) else 0
        return {
            "out": (relative_error(out, exact), max(tolerance(exact, out.dtype), least_tolerance, last_place)),
            "lse": (relative_error(lse, exact_lse.astype(np.float64)), max(_LSE_TOLERANCE, last_place)),
        }

    return check


def _backward(tensors: list[Tensor], options: dict[str, Any]) -> Check:
    dtype = tensors[0].dtype
    d_out = normal((*tensors[0].shape[:-1], tensors[2].shape[-1]), dtype.name, np.random.default_rng(1))

    def gradients(inputs: list[Tensor], backend: str) -> tuple[Tensor, ...]:
        q, k, v = inputs
        call = {**options, "backend": backend}
        out, lse = fs.attention(q, k, v, return_lse=True, **call)
        return _core.attention_backward(q, k, v, out, lse, d_out.astype(q.dtype), None, False, call)[:3]

    exact = gradients([x.astype(np.float64) for x in tensors], "reference")
    allowed = max(_last_place(dtype), _FLOAT32_GRADIENT_TOLERANCE)
    return lambda backend: {
        name: (relative_error(found, wanted), allowed)
        for name, found, wanted in zip(("dq", "dk", "dv"), gradients(tensors, backend), exact, strict=True)
    }


def _checks() -> Iterator[tuple[str, Check]]:
    for seed, (name, sizes, chosen) in enumerate(_problems()):
        options = {**chosen, **sizes.layout_options()}
        for dtype in DTYPES:
            q, k, v = dataclasses.replace(sizes, dtype=dtype).random(seed)
            yield f"{name}, {dtype}", _forward([q, k, v], options)
            # Each option meets the gradients in one type.
            if name.startswith("prefill") and dtype == DTYPES[seed % 3] and not {"block_table", "indices"} & {*options}:
                yield f"{name}, {dtype}, backward", _backward([q, k, v], options)
            for format in _FORMATS if name.endswith("ragged") and dtype != "float16" else ():
                cache = [fs.quantize(k, format, role="k"), fs.quantize(v, format, role="v")]
                yield f"{name}, {dtype}, {format} K and V", _forward([q, *cache], options)
                if format in ("int8", "mxfp8"):
                    tensors = [fs.quantize(q, format, role="q"), *cache]
                    yield f"{name}, {dtype}, all {format}", _forward(tensors, options)


def _backends(device: str, alone: bool) -> list[str]:
    known = fs.info()["backends"]
    named = [entry for entry in known if device in (entry["name"], entry["name"].partition(":")[0])]
    if alone and any(entry["name"] == device for entry in named):
        named = [entry for entry in named if entry["name"] == device]
    if not named:
        families = dict.fromkeys(name for entry in known for name in (entry["name"].partition(":")[0], entry["name"]))
        raise ValueError(f"--device is {device!r}; expected one of: {', '.join(families)}")
    if all(entry["unavailable"] for entry in named):
        raise ValueError(f"{device} is not available: {named[0]['unavailable']}")
    return [entry["name"] for entry in named if not entry["unavailable"]]


def execute(args: argparse.Namespace) -> int:
    backends = _backends(args.device, args.alone)
    if backends[0].startswith("cuda"):
        on_cuda.need_torch()
    # For each backend and problem, the error over its tolerance; None if the backend refused.
    outcomes: dict[str, list[float | None]] = {backend: [] for backend in backends}
    for name, check in _checks():
        for backend in backends:
            try:
                results = check(backend)
            except (ValueError, TypeError):
                if backend.startswith("cpu"):  # which takes every option
                    raise
                outcomes[backend].append(None)
                continue
            used = float(np.max([error / allowed for error, allowed in results.values()]))
            outcomes[backend].append(used)
            if not used <= 1:
                errors = ", ".join(f"{result} {error:.1e}" for result, (error, _) in results.items())
                print(f"FAILED on {backend}: {name}: errors of {errors}")

    rows = [_summary(backend, outcomes[backend]) for backend in backends]
    print_table(["backend", "result", "passed", "failed", "refused", "worst error / tolerance"], rows, text_columns=2)
    return 0 if all(row[1] == "ok" for row in rows) else 1


def _summary(backend: str, outcomes: list[float | None]) -> list[str]:
    ran = [used for used in outcomes if used is not None]
    passed = sum(used <= 1 for used in ran)
    counts = passed, len(ran) - passed, len(outcomes) - len(ran)
    return [backend, "ok" if 0 < passed == len(ran) else "FAILED", *map(str, counts), f"{np.max(ran, initial=0):.2f}"]
