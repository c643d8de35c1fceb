"""Holds the Ascend model's estimates against published timings, and the planner against the tuner, in Markdown."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from fourstroke._tools.cli import main


class Row(NamedTuple):
    name: str
    measured_us: float
    shape: str
    design: str


_LONG = "--target ascend-950pr --heads 1 --q-len 131072 --causal"
_MLA = "--q-len 1 --kv-heads 1 --head-dim 512 --rope-dim 64 --v-in-k --page-size 128"
_TILE = "block_q=128 block_kv=128 balance=round_robin"
_SERIAL = "stages=1 query_slots=1 kv_slots=1 l0_slots=1 l0c_slots=1 score_slots=1 pv_slots=1"

#: flash_attn_lite_story in hicann/cann-samples, on a 950PR with 32 cube cores.
LITE = [
    Row(name, measured_us, _LONG, f"{_TILE} {design}")
    for name, measured_us, design in [
        ("v00", 2574790, f"{_SERIAL} handoff=gm cores_used=1"),
        ("v01", 88378, f"{_SERIAL} handoff=gm"),
        ("v03", 58697, _SERIAL),
        ("v04", 31165, "preload=1 query_slots=1 kv_slots=2 l0_slots=1 l0c_slots=1"),
        ("v05", 26320, "preload=1 query_slots=1 kv_slots=2 l0c_slots=2"),
        ("v06", 24256, "preload=1 l0c_slots=2"),
        ("v07", 19447, "preload=1 l0c_slots=2"),
        ("v09", 15120, "preload=3 l0c_slots=4"),
    ]
]

#: demos/torch_jit/flash_atten in hw-native-sys/pto-isa, on a 910B2.
PTO = [
    Row(
        f"{queries} x {keys}",
        measured_us,
        f"--target ascend-910b2 --dtype float16 --heads 1 --q-len {queries} --kv-len {keys}",
        "block_q=128 block_kv=256 preload=3 kv_splits=1",
    )
    for queries, times in [
        (128, (19.20, 23.42, 38.32, 68.78)),
        (512, (18.60, 24.79, 41.48, 74.90)),
        (2048, (23.42, 36.06, 59.69, 107.78)),
    ]
    for keys, measured_us in zip((1024, 2048, 4096, 8192), times, strict=True)
]


#: The vendor's own MLA decode of 16 heads on a 910B4, from the msopmodeling wheel. It is another kernel than ours.
VENDOR = [
    Row(
        f"{batch} x {keys}", measured_us, f"--target ascend-910b4 {_MLA} --heads 16 --batch {batch} --kv-len {keys}", ""
    )
    for batch, keys, measured_us in [(1, 2050, 30.0), (1, 8194, 42.6), (32, 130, 33.7)]
]

_DECODE = "--q-len 1 --batch 16 --kv-len 8192"
SHAPES = {
    **{f"causal prefill, {tokens:,}": f"--causal --q-len {tokens}" for tokens in (8192, 2048, 1024, 256)},
    "8/2 heads, 1,024, not causal": "--heads 8 --kv-heads 2 --q-len 1024",
    "8/4 heads of width 256, causal, 4,096": "--heads 8 --kv-heads 4 --head-dim 256 --causal --q-len 4096",
    "512 queries on 16,384 keys": "--causal --q-len 512 --kv-len 16384",
    "decode, batch 16, 8,192 keys": _DECODE,
    "decode, batch 1, 32,768 keys": "--q-len 1 --kv-len 32768",
    "MLA, 128 heads, batch 32, 4,096 keys": f"{_MLA} --heads 128 --batch 32 --kv-len 4096",
    "MLA, 16 heads, batch 8, 8,192 keys": f"{_MLA} --heads 16 --batch 8 --kv-len 8192",
    "decode, batch 16, 8,192 keys, INT8": f"{_DECODE} --quantize int8",
    "the same with AntiQuant": f"{_DECODE} --quantize antiquant",
    "causal prefill, 4,096, INT8": "--causal --q-len 4096 --quantize int8",
    "the same in MXFP8": "--causal --q-len 4096 --quantize mxfp8",
}


def command(line: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([*line.split(), "--json"])
    return json.loads(output.getvalue())


def simulate(shape: str, design: str = "") -> Any:
    return command(f"simulate --no-values {shape} " + " ".join(f"--set {setting}" for setting in design.split()))


def default_plan(chip: str, shape: str) -> str:
    """Its time, its share of the nearer peak, the closed form's error, and its loss against the tuned plan."""
    if "mxfp8" in shape and chip.startswith("910"):
        return "| | |"
    outcome = simulate(f"--target ascend-{chip} {shape}")
    tuning = command(f"plan --tune --target ascend-{chip} {shape}")["tuning"]
    share, peak = max((outcome["cube_peak_share"], "cube"), (outcome["memory_bandwidth_share"], "HBM"))
    closed_form = outcome["plan"]["estimated_us"] / outcome["estimated_us"] - 1
    slower = tuning["default"]["estimated_us"] / tuning["best"][0]["estimated_us"] - 1
    return f"{outcome['estimated_us']:.0f} | {share:.0%} {peak} | {closed_form:+.0%} | {slower:.1%}"


def own_table() -> Iterator[str]:
    yield "| problem | 950PR (us) | of peak | closed form | tuned | 910B2 (us) | of peak | closed form | tuned |"
    yield "|---" * 9 + "|"
    for name, shape in SHAPES.items():
        yield f"| {name} | {default_plan('950pr', shape)} | {default_plan('910b2', shape)} |"


def table(rows: list[Row]) -> Iterator[str]:
    yield "| row | measured (us) | simulated (us) | off by | closed form (us) |\n|---|---|---|---|---|"
    for row in rows:
        outcome = simulate(row.shape, row.design)
        simulated, closed_form = outcome["estimated_us"], outcome["plan"]["estimated_us"]
        off = simulated / row.measured_us - 1
        yield f"| {row.name} | {row.measured_us:.1f} | {simulated:.1f} | {off:+.0%} | {closed_form:.1f} |"


if __name__ == "__main__":
    print(*table(LITE), "", *table(PTO), "", *table(VENDOR), "", *own_table(), sep="\n")
