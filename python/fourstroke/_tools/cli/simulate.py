"""Run an Ascend plan's kernel on a model of the AI core: find its hazards, check its values, estimate its time."""

import argparse
import collections
import contextlib
import json
from typing import Any

from fourstroke import ascend
from fourstroke._tools.cli import shape, spellings, timeline, variants
from fourstroke._tools.cli.output import print_notes, print_table, replacing

PIPE_HEADERS = ("core", "pipe", "job", "busy", "stalled, waiting for")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", type=spellings.target, default="ascend-950pr", metavar="T", help="the chip; default: ascend-950pr"
    )
    shape.add_overrides(parser)
    parser.add_argument(
        "--values",
        action=argparse.BooleanOptionalAction,
        help="compute the result and check it against float64; default: if that takes only seconds",
    )
    parser.add_argument("--json", action="store_true", help="print the outcome and the plan as JSON")
    timeline.add_arguments(parser)
    variants.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    operands, options, notes = variants.read_problem(args)
    writers = timeline.writers(args, timeline.trace, timeline.plot)
    with contextlib.ExitStack() as stack:
        files = [(stack.enter_context(replacing(path)), write) for path, write in writers]
        outcome = ascend.simulate(
            *operands,
            target=args.target,
            overrides=dict(args.overrides),
            values=args.values,
            timeline=bool(files),
            **options,
        )
        for file, write in files:
            write(outcome, file)
    outcome.pop("timeline", None)
    del outcome["report"]
    if args.json:
        print(json.dumps(outcome, indent=2))
    else:
        print(_summary(outcome), end="\n\n")
        print_table(PIPE_HEADERS, map(pipe_row, outcome["pipes"]))
    print_notes(notes, beside_json=args.json)
    return 0 if outcome["ok"] else 1


def _summary(outcome: dict[str, Any]) -> str:
    plan, hazards = outcome["plan"], outcome["hazards"]
    if outcome["values"]:
        error, tolerance, lse_error = (_number(outcome[name]) for name in ("error", "tolerance", "lse_error"))
        values = f"error {error} against float64 (at most {tolerance}); lse {lse_error}"
    else:
        values = f"not computed; played {outcome['played_tiles']} of the busiest core's {outcome['tiles']} tiles"
    lines = [
        f"{'PASSED' if outcome['ok'] else 'FAILED'} on the model of the {plan['target']}, not on an NPU",
        f"plan:       {plan['tasks']} tasks of {plan['m_eff']} rows x {plan['block_kv']} keys a tile"
        f" on {plan['cores_used']} cores",
        f"estimate:   {outcome['estimated_us']:.1f} us (closed form: {plan['estimated_us']:.1f} us);"
        f" {outcome['cube_peak_share']:.1%} of cube peak, {outcome['memory_bandwidth_share']:.1%} of memory bandwidth",
        f"bottleneck: {outcome['bottleneck']}",
        f"executed:   {outcome['instructions']} instructions,"
        f" {outcome['barriers']} full barriers of {outcome['planned_barriers']} planned",
        f"values:     {values}",
        f"checklist:  {_checklist(plan['checks'])}",
        f"hazards:    {len(hazards) or 'none'}",
    ]
    lines += ["  {kind} at {source} ({core}, {pipe}, {buffer}): {message}".format_map(hazard) for hazard in hazards]
    return "\n".join(lines)


def _checklist(checks: list[dict[str, Any]]) -> str:
    bases = collections.Counter(check["basis"] for check in checks if check["ok"])
    failed = [f"{check['id']} FAILED" for check in checks if not check["ok"]]
    return ", ".join([*(f"{count} {basis}" for basis, count in sorted(bases.items())), *failed])


def pipe_row(pipe: dict[str, Any]) -> list[str]:
    stalls = sorted(pipe["stalls"].items(), key=lambda stall: -stall[1])
    causes = ", ".join(f"{cause} {share:.0%}" for cause, share in stalls[:3] if share >= 0.01)
    return [pipe["core"], pipe["pipe"], pipe["job"], f"{pipe['utilization']:4.0%}", causes]


def _number(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.2e}"
