"""`fourstroke exec` puts this folder on PYTHONPATH, so Python runs this file first, also in the program's children.

It turns each adapter on once the program has imported its framework. Importing anything sooner would slow a process
that needs none, and libraries would miss the variables that a program sets before it imports them.
"""

import atexit
import contextlib
import functools
import importlib
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PACKAGES = ("fourstroke", "sentence_transformers", "torch", "transformers")
_PROCESS = os.getpid()
_counting = contextlib.ExitStack()  # It stays open until the process ends.


def _ours(name: str) -> Any:
    return importlib.import_module(f"fourstroke.{name}")


@functools.cache
def _tally() -> Any:
    return _counting.enter_context(_ours("_calls").listen())


def _offer_flash_attn() -> None:
    # With a GPU, a program that finds flash-attn would train with it, and our CUDA kernels have no gradients.
    _ours("_flash_attn_alias").install_where(lambda: not importlib.import_module("torch").cuda.is_available())


def _patch_torch() -> None:
    _tally()
    _report_when_terminated()
    _offer_flash_attn()
    _ours("torch").patch()


class _Watcher(threading.local):
    """Runs each action after the module of its name has been imported, when none of the packages is half loaded."""

    depth = 0  # Each thread has its own.

    def __init__(self, actions: dict[str, Callable[[], object]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "flash_attn" and (offer := self._actions.pop(name, None)):
            offer()
            return importlib.util.find_spec(name)
        if name.partition(".")[0] not in _PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self._load, spec.loader)
        return spec

    def _load(self, loader: SourceFileLoader, module: ModuleType) -> None:
        self.depth += 1
        try:
            SourceFileLoader.exec_module(loader, module)
            for name in list(self._actions) if self.depth == 1 else ():
                if name in sys.modules and (action := self._actions.pop(name, None)):
                    action()
        finally:
            self.depth -= 1


def _report() -> None:
    """A child speaks only if it has seen a call. A forked one has inherited its counts, and does not."""
    taken, left = (_tally().taken, _tally().left.most_common()) if _tally.cache_info().currsize else (0, [])
    is_child = os.environ.get("FOURSTROKE_EXEC_PROCESS") != str(_PROCESS)
    if os.getpid() != _PROCESS or (is_child and not (taken or left)):
        return
    where = f" in process {_PROCESS}" if is_child else ""
    lines = [f"took {taken:,} attention calls{where}, and left {sum(count for _, count in left):,}"]
    lines += [f"  {count:,} left: {' '.join(reason.split())}" for reason, count in left]
    sys.stderr.write("".join(f"fourstroke: {line}\n" for line in lines))


def _report_when_terminated() -> None:
    """That is how servers and their workers end, and it skips the exit functions."""

    def let_it_kill() -> None:
        if signal.getsignal(signal.SIGTERM) is report_and_end:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def report_and_end(*arguments: object) -> None:
        if signal.getsignal(signal.SIGTERM) is not report_and_end:
            return  # The program's own handler has called the one before it, and will decide what happens.
        let_it_kill()
        _report()
        signal.raise_signal(signal.SIGTERM)

    if sys.platform == "win32":
        return  # A process that is terminated there gets no signal.
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, report_and_end)
        os.register_at_fork(after_in_child=let_it_kill)


def _start() -> None:
    if os.environ.get("FOURSTROKE_EXEC_PROCESS") == "next":  # On Windows, the command cannot know the program's number.
        os.environ["FOURSTROKE_EXEC_PROCESS"] = str(_PROCESS)
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if importlib.util.find_spec("fourstroke"):  # A child may run in another environment.
        actions: dict[str, Callable[[], object]] = {
            "torch": _patch_torch,
            "flash_attn": _offer_flash_attn,
            "transformers.modeling_utils": lambda: _ours("transformers._default").take_over(),
            "sentence_transformers": lambda: _ours("transformers._default").unpad_sentence_transformers(),
        }
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Watcher(actions))
        atexit.register(_report)
    if (hidden := PathFinder.find_spec(__name__)) and hidden.loader:  # the environment's own file of this name
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


_start()
