"""The timeline of a simulation or of a checked program, as a trace for Perfetto and as a picture."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CORES = {"AIC": "cube core", "AIV0": "vector core 0", "AIV1": "vector core 1"}
_COLORS = {"C1": "#1f6fb2", "V1": "#e8883a", "C2": "#7fb8e0", "V2": "#3d9a50", "V0": "#9467bd"}
_PLOTTED_TILES = 9

_Writer = Callable[[dict[str, Any], Path], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the timeline as a trace for Perfetto")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the timeline as .png, .svg or .pdf")


def writers(args: argparse.Namespace, tracer: _Writer, plotter: _Writer) -> list[tuple[Path, _Writer]]:
    """The files that the flags ask for, each with what writes it."""
    if args.plot:
        check_plot(args.plot)
    if args.trace and args.plot and args.trace.resolve() == args.plot.resolve():
        raise ValueError(f"--trace and --plot both name {args.plot}; expected two files")
    return [(path, write) for path, write in ((args.trace, tracer), (args.plot, plotter)) if path]


def _title(outcome: dict[str, Any]) -> str:
    plan = outcome["plan"]
    return (
        f"{plan['target']}, tiles of {plan['m_eff']} rows x {plan['block_kv']} keys: estimated on a model, not measured"
    )


def _in_us(timeline: dict[str, Any], start: float = 0) -> list[dict[str, Any]]:
    rate = timeline["cycles_per_us"]
    return [s | {"ts": start + s["begin"] / rate, "dur": (s["end"] - s["begin"]) / rate} for s in timeline["spans"]]


def trace(outcome: dict[str, Any], path: Path) -> None:
    about = {"title": _title(outcome), "core_group": outcome["timeline"]["group"]}
    about |= {"time_zero": "the end of the launch", "estimated_us": outcome["estimated_us"]}
    _write_trace(_in_us(outcome["timeline"]), "stroke", ("tile",), about, path)


def _write_trace(
    spans: list[dict[str, Any]], name_key: str, detail_keys: tuple[str, ...], about: dict[str, Any], path: Path
) -> None:
    """In the Trace Event format: a process for each core, and a thread for each of its pipes."""
    processes = {core: number for number, core in enumerate(_CORES, 1)}
    threads = {lane: number for number, lane in enumerate(sorted({(s["core"], s["pipe"]) for s in spans}), 10)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": processes[core], "args": {"name": name}}
        for core, name in _CORES.items()
    ]
    events += [
        {"ph": "M", "name": "thread_name", "pid": processes[core], "tid": thread, "args": {"name": pipe}}
        for (core, pipe), thread in threads.items()
    ]
    events += [
        {
            "ph": "X",
            "name": span[name_key],
            "pid": processes[span["core"]],
            "tid": threads[span["core"], span["pipe"]],
            "ts": span["ts"],
            "dur": span["dur"],
            "args": {key: span[key] for key in detail_keys},
        }
        for span in spans
    ]
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"version": 1} | about}))


def check_plot(path: Path) -> None:
    try:
        from fourstroke._tools.bench.plot import check_format
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    check_format(path)


def _time_label(outcome: dict[str, Any], shown_us: float, shown_tiles: int) -> str:
    """Says why the picture ends before the estimate does."""
    rest = ["the launch", *(["the later tiles"] if shown_tiles < outcome["tiles"] else []), "storing the result"]
    rest += ["merging the splits"] if outcome["plan"]["kv_splits"] > 1 else []
    return (
        f"microseconds after the launch, on the busiest core: {shown_tiles} of its {outcome['tiles']} tiles\n"
        f"{shown_us:.1f} of the estimated {outcome['estimated_us']:.1f} us; not shown: {', '.join(rest)}"
    )


def plot(outcome: dict[str, Any], path: Path) -> None:
    """The arithmetic of the first tiles on the three cores. A bar bears its tile's number."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    cycles_per_us = outcome["timeline"]["cycles_per_us"]
    spans = [s for s in outcome["timeline"]["spans"] if s["pipe"] in ("M", "V") and s["stroke"] in _COLORS]
    end = max((s["end"] for s in spans if s["tile"] < _PLOTTED_TILES), default=1)
    strokes: dict[tuple[str, str, int], list[tuple[float, float]]] = {}
    for span in spans:
        if span["begin"] < end:
            bar = span["begin"] / cycles_per_us, (min(span["end"], end) - span["begin"]) / cycles_per_us
            strokes.setdefault((span["core"], span["stroke"], span["tile"]), []).append(bar)

    figure = Figure(figsize=(11, 3), dpi=130, layout="constrained")
    axes = figure.subplots()
    for (core, stroke, tile), bars in strokes.items():
        row = list(_CORES).index(core)
        axes.broken_barh(bars, (row - 0.36, 0.72), color=_COLORS[stroke], edgecolor="white", linewidth=0.4)
        begin, width = max(bars, key=lambda bar: bar[1])
        if width > end / cycles_per_us / 110:
            color = "black" if stroke == "C2" else "white"
            axes.text(begin + width / 2, row, str(tile), ha="center", va="center", color=color, fontsize=7)
    label = _time_label(outcome, end / cycles_per_us, len({tile for _, _, tile in strokes}))
    axes.set(xlim=(0, end / cycles_per_us), ylim=(2.6, -0.6), xlabel=label, title=_title(outcome))
    axes.set_yticks(range(len(_CORES)), list(_CORES.values()))
    axes.spines[["top", "right"]].set_visible(False)
    names = {
        "C1": "C1: QK\u1d40",
        "V1": "V1: softmax",
        "C2": "C2: PV",
        "V2": "V2: rescale and add",
        "V0": "V0: widen K, V",
    }
    drawn = {stroke for _, stroke, _ in strokes}
    handles = [Patch(color=color, label=names[stroke]) for stroke, color in _COLORS.items() if stroke in drawn]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(_COLORS), frameon=False)
    figure.savefig(path)


def _spans_of_launches(outcome: dict[str, Any]) -> list[dict[str, Any]]:
    """The slowest core group of each launch, with the launches end to end."""
    spans, start = [], 0.0
    for launch in outcome["launches"]:
        if "timeline" in launch:
            own = _in_us(launch["timeline"], start + launch["timeline"]["start_us"])
            spans += [span | {"kernel": launch["kernel"]} for span in own]
        start += launch["estimated_us"]
    return spans


def _title_of_launches(outcome: dict[str, Any]) -> str:
    return f"{outcome['target']}, each launch's slowest AI core: estimated on a model, not measured"


def trace_launches(outcome: dict[str, Any], path: Path) -> None:
    about = {"title": _title_of_launches(outcome), "estimated_us": outcome["estimated_us"]}
    _write_trace(_spans_of_launches(outcome), "call", ("kernel", "source"), about, path)


def plot_launches(outcome: dict[str, Any], path: Path) -> None:
    """A row for each pipe, and a color for each call."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    bars: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for span in _spans_of_launches(outcome):
        bars.setdefault((f"{_CORES[span['core']]}, {span['pipe']}", span["call"]), []).append((span["ts"], span["dur"]))
    rows = sorted({row for row, _ in bars})
    calls = sorted({call for _, call in bars})
    colors = {call: colormaps["tab20"](2 * index % 20 + index // 10 % 2) for index, call in enumerate(calls)}
    figure = Figure(figsize=(11, 2 + 0.3 * len(rows)), dpi=130, layout="constrained")
    axes = figure.subplots()
    for (row, call), spans in bars.items():
        axes.broken_barh(spans, (rows.index(row) - 0.36, 0.72), color=colors[call], linewidth=0.3)
    axes.set(xlabel="microseconds", ylim=(len(rows) - 0.4, -0.6), title=_title_of_launches(outcome))
    axes.set_yticks(range(len(rows)), rows)
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=color, label=call) for call, color in colors.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(path)
