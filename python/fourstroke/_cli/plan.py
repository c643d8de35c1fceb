"""Show how a problem would be cut up for a chip, without running it."""

import argparse
import json

import fourstroke as fs
from fourstroke._cli import shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="cpu", metavar="T", help="the chip; default: cpu")
    shape.add_overrides(parser)
    parser.add_argument("--json", action="store_true", help="print the decisions as JSON, not as a Markdown report")
    shape.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    sizes = shape.read_shape(args)
    options = shape.read_options(args) | sizes.layout_options()
    plan = fs.plan(*sizes.placeholders(), target=args.target, overrides=dict(args.overrides), **options)
    print(json.dumps(plan.to_dict(), indent=2) if args.json else plan.report().rstrip())
    return 0
