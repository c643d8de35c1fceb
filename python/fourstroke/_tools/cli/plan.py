"""Show how a problem would be cut up for a chip, without running it."""

import argparse
import json
from typing import Any

import fourstroke as fs
from fourstroke import ascend
from fourstroke._tools.cli import shape, spellings, variants
from fourstroke._tools.cli.output import print_notes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", type=spellings.target, default="cpu", metavar="T", help="the chip; default: cpu")
    shape.add_overrides(parser)
    parser.add_argument("--tune", action="store_true", help="also search the legal plans on an Ascend chip's model")
    parser.add_argument("--json", action="store_true", help="print the decisions as JSON, not as a Markdown report")
    variants.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    operands, options, notes = variants.read_problem(args)
    overrides = dict(args.overrides)
    plan = fs.plan(*operands, target=args.target, overrides=overrides, **options)
    decisions, report = plan.to_dict(), plan.report().rstrip()
    if args.tune:
        decisions["tuning"] = ascend.tune(*operands, target=args.target, overrides=overrides, **options)
        report += "\n\n" + _tuning_report(decisions["tuning"])
    print(json.dumps(decisions, indent=2) if args.json else report)
    print_notes(notes, beside_json=args.json)
    return 0 if all(check["ok"] for check in decisions.get("checks", [])) else 1


def _tuning_report(tuning: dict[str, Any]) -> str:
    def row(name: str, plan: dict[str, Any]) -> str:
        flags = " ".join(f"--set {key}={value}" for key, value in plan["set"].items())
        simulated = "deadlock" if plan["estimated_us"] is None else f"{plan['estimated_us']:.1f}"
        return (
            f"| {name} | {simulated} | {plan['closed_form_us']:.1f} | {plan['m_eff']} x {plan['block_kv']} | {flags} |"
        )

    return "\n".join(
        [
            "## Tuning\n",
            f"The fastest of {tuning['tried']} legal plans, by the model's estimate. The report is the default's.\n",
            "| plan | simulated (us) | closed form (us) | mEff x Bk | flags |\n|---|---|---|---|---|",
            *(row(str(place), plan) for place, plan in enumerate(tuning["best"], 1)),
            row("default", tuning["default"]),
        ]
    )
