"""Run a Python program unchanged, with Fourstroke as the attention of PyTorch, transformers and flash-attn."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

_STARTUP = Path(__file__).parents[1] / "startup"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [ARGS...]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments, as for python")
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script, or a command on PATH; and its arguments"
    )


def execute(args: argparse.Namespace) -> int:
    """The program takes this process over, so its signals, errors and exit code are its own."""
    command = _command(args)
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    if sys.platform == "win32":
        # There, no program can take a process over. Ctrl-C reaches the child too, which decides what it means.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment | {"FOURSTROKE_EXEC_PROCESS": "next"})
    os.execve(command[0], command, environment | {"FOURSTROKE_EXEC_PROCESS": str(os.getpid())})


def _command(args: argparse.Namespace) -> list[str]:
    if args.module:
        return [sys.executable, "-m", *args.module, *args.script]
    words: list[str] = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise ValueError("there is no program; expected SCRIPT or -m MODULE (see fourstroke exec --help)")
    if os.path.isfile(words[0]) or os.path.isfile(os.path.join(words[0], "__main__.py")):
        return [sys.executable, "--", *words]
    if command := shutil.which(words[0]):
        return [command, *words[1:]]
    raise OSError(f"there is no file or command {words[0]}; for a module, use -m")
