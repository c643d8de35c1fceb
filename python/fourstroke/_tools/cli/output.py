"""What the commands share to show and to save their results."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fourstroke import _files


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int | None = None) -> None:
    """Columns after the first `text_columns` are aligned right. No cell is ever cut or read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="left" if text_columns is None or index < text_columns else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=sys.maxsize).print(table)


def print_notes(notes: Sequence[str], *, beside_json: bool) -> None:
    if notes:
        lines = "\n".join(f"- {printable(note)}" for note in notes)
        print(f"\nNotes:\n\n{lines}", file=sys.stderr if beside_json else sys.stdout)


def printable(text: str) -> str:
    """One line, whatever file names or file contents it quotes."""
    return "".join(character if character.isprintable() else " " for character in text)


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 0.9995 else ("ms", 1e-3) if seconds >= 0.9995e-3 else ("us", 1e-6)
    return f"{seconds / size:#.3g}".rstrip(".") + f" {unit}" if seconds < 999 else f"{seconds:.0f} s"


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Left alone, these signals end the process without running any `finally`."""
    known = [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGHUP]
    fatal = [number for number in known if signal.getsignal(number) is signal.SIG_DFL]
    with contextlib.ExitStack() as stack:
        for number in fatal if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """_files.replacing(), whose scratch file also goes if the command is terminated."""
    with unwinding_on_signals(), _files.replacing(path) as scratch:
        yield scratch
