"""Under patch(), sends each call of PyTorch's flex_attention to ours, or to PyTorch's with the reason.

That function is plain Python, so the dispatcher cannot reach it, and programs import it by name, often before the
patch. So the function object itself gets other code for as long as the patch lasts.
"""

import contextlib
import importlib.util
import sys
import threading
import types
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

import torch
from torch import Tensor

from fourstroke import _calls
from fourstroke._arrays.torch_internals import assume_constant, is_recorded, may_break_graph
from fourstroke.torch._autograd import PLAIN_TYPES
from fourstroke.torch._flex.attention import PYTORCH_MODULE, flex_attention
from fourstroke.torch._limits import DTYPES, leave


def _route(pytorch: Callable[..., Any], query: Any, *arguments: Any, **keywords: Any) -> Any:
    if not isinstance(query, Tensor) or query.device.type != "cpu":
        return pytorch(query, *arguments, **keywords)
    if torch.compiler.is_dynamo_compiling():
        if query.dtype not in DTYPES or not _compiler_lets_us_run():
            return pytorch(query, *arguments, **keywords)
        return _route_untraced(pytorch, query, *arguments, **keywords)
    if query.dtype not in DTYPES:
        reason = str(query.dtype)
    elif type(query) not in PLAIN_TYPES or is_recorded():
        reason = "flex_attention on a tensor subclass or under a tracer"
    else:
        try:
            return flex_attention(query, *arguments, **keywords)
        except MemoryError:
            raise
        except Exception as error:  # The program's own functions may fail on symbols in any way.
            reason = f"calls in which {error}"
    try:
        out = pytorch(query, *arguments, **keywords)
    except Exception as error:  # The input is bad, or it needs gradients, which PyTorch does not give.
        error.add_note(f"Fourstroke does not take {reason}")
        raise
    leave(reason)
    return out


def _route_untraced(*arguments: Any, **keywords: Any) -> Any:
    return torch.compiler.disable(_route)(*arguments, **keywords)  # type: ignore[no-untyped-call]


@assume_constant
def _compiler_lets_us_run() -> bool:
    """The compiler calls this for real while it traces."""
    if not (allowed := may_break_graph()):
        _calls.left("flex_attention in a graph that must not break")
    return allowed


def _stand_in(query, *arguments, **keywords):  # type: ignore[no-untyped-def]
    """The code that PyTorch's function gets. It runs with the globals of that module, where _redirected() puts two."""
    return _fourstroke_route(_fourstroke_original, query, *arguments, **keywords)  # type: ignore[name-defined]  # noqa: F821


@contextlib.contextmanager
def _redirected(module: types.ModuleType) -> Iterator[None]:
    function = module.flex_attention
    original = types.FunctionType(function.__code__, vars(module), function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    # These names stay after the patch has ended, for calls that are still under way.
    vars(module).update(_fourstroke_route=_route, _fourstroke_original=original)
    function.__code__, function.__defaults__, function.__wrapped__ = _stand_in.__code__, None, original
    try:
        yield
    finally:
        function.__code__, function.__defaults__ = original.__code__, original.__defaults__
        del function.__wrapped__


class _WhenImported(threading.local):
    """Importing PyTorch's module takes long, so the patch waits until the program does."""

    searching = False  # Each thread has its own. While it is set, the other finders are being asked.

    def __init__(self, action: Callable[[types.ModuleType], object]) -> None:
        self._action = action

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != PYTORCH_MODULE or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_act(module: types.ModuleType) -> None:
                load(module)
                if self in sys.meta_path:
                    self._action(module)

            vars(spec.loader)["exec_module"] = load_and_act
        return spec


@contextlib.contextmanager
def flex_attention_routed() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if module := sys.modules.get(PYTORCH_MODULE):
            undo.enter_context(_redirected(module))
        else:
            sys.meta_path.insert(0, finder := _WhenImported(lambda module: undo.enter_context(_redirected(module))))
            undo.callback(sys.meta_path.remove, finder)
        yield
