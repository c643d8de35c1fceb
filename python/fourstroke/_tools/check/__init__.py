"""Compiles anyone's Ascend C program against the model of the AI core, and runs it there."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fourstroke._tools.check.compiler import build
from fourstroke._tools.check.model import find_chip
from fourstroke._tools.check.runner import DEFAULT_TIMEOUT, run


def check(
    files: Sequence[str | Path],
    target: str,
    *,
    include_dirs: Sequence[str | Path] = (),
    defines: Sequence[str] = (),
    auto_sync: bool = True,
    arguments: Sequence[str] = (),
    timeout: float = DEFAULT_TIMEOUT,
    timeline: bool = False,
    stdout: int | None = None,
) -> dict[str, Any]:
    """What `fourstroke check --json` prints. A program that cannot be built or modelled raises ValueError.

    `stdout` is a file descriptor for the program's output. With `timeline`, the first launches each get one.
    """
    chip = find_chip(target)
    with tempfile.TemporaryDirectory(prefix="fourstroke-check-") as folder:
        program = build(files, chip, Path(folder), include_dirs=include_dirs, defines=defines, auto_sync=auto_sync)
        return run(program, chip, arguments, timeout=timeout, timeline=timeline, stdout=stdout)
