"""Run an Ascend plan's kernel on a model of the AI core, and check it against the float64 reference."""

import argparse
import json
from typing import Any

from fourstroke import _core
from fourstroke._cli import shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="ascend-950pr", metavar="T", help="the chip; default: ascend-950pr")
    shape.add_overrides(parser)
    parser.add_argument("--json", action="store_true", help="print the outcome and the plan as JSON")
    shape.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    sizes = shape.read_shape(args)
    options = shape.read_options(args) | sizes.layout_options()
    outcome = json.loads(_core.simulate(*sizes.placeholders(), args.target, dict(args.overrides), options))
    print(json.dumps(outcome, indent=2) if args.json else _summary(outcome))
    return 0 if outcome["ok"] else 1


def _summary(outcome: dict[str, Any]) -> str:
    plan, hazards = outcome["plan"], outcome["hazards"]
    error, lse_error = (_number(outcome[name]) for name in ("error", "lse_error"))
    lines = [
        f"{'PASSED' if outcome['ok'] else 'FAILED'} on the model of the {plan['target']}, not on an NPU",
        f"plan:     {plan['tasks']} tasks of {plan['m_eff']} rows x {plan['block_kv']} keys a tile"
        f" on {plan['cores_used']} cores; {plan['estimated_us']:.1f} us by the roofline estimate",
        f"executed: {outcome['instructions']} instructions,"
        f" {outcome['barriers']} full barriers of {outcome['planned_barriers']} planned",
        f"error:    {error} against float64 (at most {_number(outcome['tolerance'])}); lse {lse_error}",
        f"hazards:  {len(hazards) or 'none'}",
    ]
    lines += ["  {kind} at {source} ({core}, {pipe}, {buffer}): {message}".format_map(hazard) for hazard in hazards]
    return "\n".join(lines)


def _number(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.2e}"
