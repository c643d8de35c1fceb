"""The fourstroke command. Exit codes: 0 done, 1 a check failed, 2 bad input."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import fourstroke as fs
from fourstroke._tools.cli import bench, check, exec, export, info, plan, run, selftest, simulate
from fourstroke._tools.cli.output import printable

#: A command is a module of its name, with a docstring for --help, add_arguments(parser) and execute(args) -> exit code.
#: It reports bad input by raising ValueError, TypeError or OSError.
COMMANDS = (
    run,
    exec,
    plan,
    simulate,
    export,
    check,
    bench,
    selftest,
    info,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """A command with a default for `passed_on` gets there all that follows --. Its files may stand among flags."""
        if self.get_default("passed_on") is None:
            return super().parse_known_args(args, namespace)
        end = args.index("--") if "--" in args else len(args)
        parsed, rest = super().parse_known_args(args[:end], namespace)
        parsed.passed_on = args[end + 1 :]
        parsed.files += [word for word in rest if not word.startswith("-")]
        return parsed, [word for word in rest if word.startswith("-")]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="fourstroke", description=fs.__doc__, epilog="Exit codes: 0 done, 1 a check failed, 2 bad input."
    )
    parser.add_argument("--version", action="version", version=f"fourstroke {fs.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parser().parse_args(argv)
        code: int = args.execute(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain again
        return 141
    except KeyboardInterrupt:
        return 130
    except MemoryError as error:
        return _refuse(f"not enough memory: {error}")
    except (ValueError, TypeError, OSError) as error:
        return _refuse(str(error))


def _refuse(message: str) -> int:
    print("fourstroke:", printable(message), file=sys.stderr)
    return 2
