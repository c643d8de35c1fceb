"""Compile your own Ascend C program, run it on a model of the AI core, and report its races and other hazards."""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path
from typing import Any

from fourstroke._tools.check import check
from fourstroke._tools.check.runner import DEFAULT_TIMEOUT
from fourstroke._tools.cli import spellings, timeline
from fourstroke._tools.cli.output import print_table, printable, replacing, unwinding_on_signals
from fourstroke._tools.cli.simulate import PIPE_HEADERS, pipe_row

_STDERR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--target T] FILE... [options] [-- ARGS...]"
    parser.epilog = "ARGS go to the program. CXX names the compiler, and CXXFLAGS adds to its flags."
    parser.set_defaults(passed_on=[])
    parser.add_argument("files", nargs="+", metavar="FILE", help="the program's .asc and .cpp files")
    parser.add_argument(
        "--target", type=spellings.target, default="ascend-910b2", metavar="T", help="the chip; default: ascend-910b2"
    )
    parser.add_argument("-I", dest="include_dirs", action="append", default=[], metavar="DIR", help="a headers' folder")
    parser.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME[=VALUE]", help="a macro")
    parser.add_argument(
        "--no-auto-sync", dest="auto_sync", action="store_false", help="as if built with --cce-auto-sync=off"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"how long the program may run, or inf; default: {DEFAULT_TIMEOUT:g}",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    timeline.add_arguments(parser)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(text.removesuffix("s"))) > 0:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def execute(args: argparse.Namespace) -> int:
    writers = timeline.writers(args, timeline.trace_launches, timeline.plot_launches)
    for path, _ in writers:
        if path.resolve() in (Path(file).resolve() for file in args.files):
            raise ValueError(f"{path} is one of the program's files, and would be overwritten")
    with unwinding_on_signals(), contextlib.ExitStack() as stack:
        files = [(stack.enter_context(replacing(path)), write) for path, write in writers]
        outcome = check(
            args.files,
            args.target,
            include_dirs=args.include_dirs,
            defines=args.defines,
            auto_sync=args.auto_sync,
            arguments=args.passed_on,
            timeout=args.timeout,
            timeline=bool(files),
            stdout=_STDERR if args.json else None,
        )
        for file, write in files:
            write(outcome, file)
    for launch in outcome["launches"]:
        launch.pop("timeline", None)
    if args.json:
        print(json.dumps(outcome, indent=2))
    else:
        _report(outcome)
    return 0 if outcome["ok"] else 1


def _report(outcome: dict[str, Any]) -> None:
    hazards, launches, stop = outcome["hazards"], outcome["launches"], outcome["stop"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The report quotes the program's lines, in whatever script.
    for hazard in hazards:
        print("", *map(printable, _hazard_lines(hazard)), sep="\n")
    if stop:
        advice = " (--timeout allows more)" if stop["kind"] == "timeout" else ""
        print("\n" + printable(f"{stop['kind']}: {stop['message']}{advice}"))
    if not hazards and not stop:
        _print_estimates(launches)
    facts = [_count(len(hazards), "hazard", "hazards")]
    if stop:
        facts += [f"stopped by a {stop['kind']}"]
    else:
        facts += [_count(len(launches), "launch", "launches"), f"the program's exit code is {outcome['exit_code']}"]
    verdict = "PASSED" if outcome["ok"] else "FAILED"
    print(f"\n{verdict} on the model of the {outcome['target']}, not on an NPU: {', '.join(facts)}")


def _count(number: int, one: str, several: str) -> str:
    return f"{number or 'no'} {one if number == 1 else several}"


def _hazard_lines(hazard: dict[str, Any]) -> list[str]:
    subject = "" if hazard["buffer"] == "no buffer" else f" in {hazard['buffer']}"
    lines = [f"{hazard['kind']}{subject}: {hazard['message']}"]
    for place in filter(None, (hazard.get("other"), hazard)):
        code = _line_of(place["file"], place["line"]) or place["call"]
        lines.append("  {file}:{line} ({core}, {pipe}): ".format_map(place) + code)
    return lines + ([f"  needs: {hazard['remedy']}"] if "remedy" in hazard else [])


def _line_of(file: str, number: int) -> str:
    """Nothing for a file that is not there, such as one that #line names."""
    lines = Path(file).read_bytes().splitlines() if Path(file).is_file() else []
    return b"".join(lines[number - 1 : number]).decode(errors="replace").strip()


def _print_estimates(launches: list[dict[str, Any]]) -> None:
    """A launch in a loop gets one table, that of its slowest turn."""
    if not launches:
        print("\nThe program launched no kernel, so nothing was checked.")
    alike: dict[str, list[dict[str, Any]]] = {}
    for launch in launches:
        alike.setdefault("{kernel}<<<{blocks}>>> at {file}:{line}, {kind}".format_map(launch), []).append(launch)
    for title, turns in alike.items():
        slowest = max(turns, key=lambda launch: launch["estimated_us"])
        often = f", the slowest of {len(turns)}" if len(turns) > 1 else ""
        print(f"\n{printable(title)}: an estimated {slowest['estimated_us']:.1f} us{often}")
        if slowest["pipes"]:
            print_table(PIPE_HEADERS, map(pipe_row, slowest["pipes"]))
