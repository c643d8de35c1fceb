"""Write a stand-alone Ascend C operator project, which needs only CANN to build, check and time one problem."""

import argparse
import os
import shutil
from pathlib import Path

from fourstroke import _core, ascend
from fourstroke._tools.cli import shape, spellings, variants
from fourstroke._tools.cli.output import print_notes, printable, unwinding_on_signals
from fourstroke._tools.export import chinese, folder

#: In the installed copy of the sources.
_SOURCES = (
    "ascend/kernel/*.h",
    "ascend/driver/cann.cmake",
    "ascend/driver/launch.*",
    "core/position.h",
    "plan/ascend/layout.*",
    *(f"plan/ascend/{name}.h" for name in ("arguments", "chip", "design", "tasks", "tiling_data", "workload")),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", type=spellings.target, required=True, metavar="T", help="such as ascend-910b4")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder, or an earlier export"
    )
    parser.add_argument("--language", choices=("en", "zh"), default="en", help="of DESIGN.md; default: en")
    shape.add_overrides(parser)
    variants.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    operands, options, notes = variants.read_problem(args)
    overrides = dict(args.overrides)
    with unwinding_on_signals(), folder.replacing(args.output, f"Fourstroke {_core.version}, {args.target}") as project:
        outcome = ascend.simulate(*operands, target=args.target, overrides=overrides, **options)
        _core.export_problem(*operands, args.target, overrides, options, os.fsencode(project), outcome["estimated_us"])
        _copy_sources(project)
        design = chinese.translate(outcome["report"]) if args.language == "zh" else outcome["report"]
        (project / "DESIGN.md").write_text(design, encoding="utf-8")
    print(f"Wrote {printable(str(args.output))}. On a machine with CANN and an NPU, run its run.sh.")
    sound = outcome["ok"] and all(check["ok"] for check in outcome["plan"]["checks"])
    if not sound:
        print(
            "This design FAILED on the model or in its checklist; `fourstroke simulate` with the same flags says why."
        )
    print_notes(notes, beside_json=False)
    return 0 if sound else 1


def _copy_sources(project: Path) -> None:
    share = Path(_core.__file__).parent / "share"
    shutil.copytree(share / "ascend/project", project, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (project / "run.sh").chmod(0o755)
    for pattern in _SOURCES:
        for source in share.glob(pattern):
            copy = project / "src" / source.relative_to(share)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
