"""Traces a function into a program, and derives the program of its gradient."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fourstroke import _core
from fourstroke.torch._flex.functions import of_floats, sign, to, where
from fourstroke.torch._flex.symbols import Symbol, Traced, bits_of, convert, lift, refuse
from fourstroke.torch._flex.tables import flattened

#: An operation, the places of its operands, and its immediate.
Instructions: TypeAlias = tuple[tuple[str, tuple[int, ...], int], ...]

_SCORE = Symbol("score", float)
_INDICES = [Symbol(name, int) for name in ("sequence", "head", "query", "key")]
_RANDOM = re.compile(r"(rand\w*|bernoulli|cauchy|exponential|geometric|(log_)?normal|multinomial|poisson|uniform)_?")
_CACHED_PROGRAMS = 256


class Trace(NamedTuple):
    instructions: Instructions
    tensors: list[Tensor]  #: Flat.


class _Tracing(TorchFunctionMode):
    """Sees the functions that make new tensors, such as torch.rand and torch.tensor. No symbol hears of those."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        # A number that is drawn while tracing would be the same for every pair.
        if _RANDOM.fullmatch(name) or (name == "dropout" and kwargs.get("training") and kwargs.get("p")):
            refuse(name)
        if name in ("tensor", "as_tensor") and args and isinstance(args[0], Traced):
            return to(*args, **kwargs)
        return function(*args, **kwargs)


def trace_score_mod(score_mod: Callable[..., Any]) -> Trace | None:
    """None if it changes nothing."""
    with _Tracing():
        result = score_mod(_SCORE, *_INDICES)
    return None if result is _SCORE else _trace(convert(result, float))


def trace_mask_mod(mask_mod: Callable[..., Any]) -> Trace | None:
    """The program gives the bias. None if it hides nothing."""
    with _Tracing():
        result = mask_mod(*_INDICES)
    visible = lift(result)
    if visible.kind is not bool:
        raise TypeError(f"mask_mod returns {visible.kind.__name__} values; expected bool")
    return None if visible.number else _trace(where(visible, 0.0, -math.inf))


def _trace(result: Symbol) -> Trace:
    instructions, tensors = _listed([result])
    return Trace(instructions, [flattened(tensor) for tensor in tensors])


def _listed(results: Sequence[Symbol]) -> tuple[Instructions, list[Tensor]]:
    """The instructions that the results need, each once, and the tensors that they read."""
    instructions: dict[tuple[str, tuple[int, ...], int], int] = {}
    places: dict[int, int] = {}
    tensors: dict[int, tuple[int, Tensor]] = {}
    waiting, is_training = list(reversed(results)), torch.is_grad_enabled()
    while waiting:
        symbol = waiting[-1]
        if missing := [x for x in symbol.operands if id(x) not in places]:
            waiting += reversed(missing)
            continue
        immediate = waiting.pop().immediate
        if isinstance(immediate, Tensor):
            immediate = tensors.setdefault(id(immediate), (len(tensors), immediate))[0]
        instruction = symbol.operation, tuple([places[id(x)] for x in symbol.operands]), bits_of(immediate)
        place = instructions.setdefault(instruction, len(instructions))
        if is_training and symbol.kind is float and symbol.operands and not symbol.tracks_gradient:
            # The function has computed it under its own torch.no_grad(). No gradient passes a copy.
            place = instructions.setdefault(("copy", (place,), 0), len(instructions))
        places[id(symbol)] = place
    listed = tuple(instructions)
    if (last := places[id(results[-1])]) != len(listed) - 1:  # A program's result is that of its last instruction.
        listed += (("copy", (last,), 0),)
    return listed, [tensor for _, tensor in tensors.values()]


@functools.lru_cache(_CACHED_PROGRAMS)
def program(instructions: Instructions) -> _core.Program:
    return _core.Program(instructions)


@functools.lru_cache(_CACHED_PROGRAMS)
def derivative(instructions: Instructions, wanted: tuple[bool, ...]) -> _core.Program:
    """Gives the gradient of the score from that of the result, and adds to those of the `wanted` tensors.

    This is reverse-mode differentiation. It treats every value as a float, since a gradient reaches no other.
    """
    values: list[Symbol] = []
    for operation, places, immediate in instructions:
        values.append(Symbol(operation, float, *(values[place] for place in places), immediate=immediate))
    incoming: Any = Symbol("gradient", float)
    gradients = {len(values) - 1: incoming}
    results, d_score = [], lift(0.0)
    for place in reversed(range(len(values))):
        operation, places, immediate = instructions[place]
        value = values[place]
        if (gradient := gradients.get(place)) is None:
            continue
        if operation == "score":
            d_score = gradient
        elif operation == "read" and wanted[immediate]:
            # A hidden pair adds nothing, even where its derivative is not finite.
            added = gradient if gradient is incoming else where(incoming == 0, 0, gradient)
            results.append(Symbol("accumulate", float, value.operands[0], added, immediate=immediate))
        elif rule := _RULES.get(operation):
            for operand, part in zip(places, rule(gradient, value, *value.operands), strict=True):
                if part is not None:
                    gradients[operand] = gradients[operand] + part if operand in gradients else part
    return _core.Program(_listed([*results, d_score])[0])


def _choice(condition: Symbol, a: Any, b: Any) -> Symbol:
    """where() without its conversion of the condition, which derivative() has labelled a float."""
    return Symbol("where", float, condition, convert(a, float), convert(b, float))


def _of_extreme(g: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """For the greater of a and b. They share a tie."""
    shared = where(a == b, g / 2, g)
    return where(a < b, 0, shared), where(b < a, 0, shared)


#: From the gradient of the result, the result and the operands, to the operands' gradients. Other operations have none.
_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -g * (y / b)),
    "maximum": lambda g, y, a, b: _of_extreme(g, a, b),
    "minimum": lambda g, y, a, b: _of_extreme(g, b, a),
    "where": lambda g, y, condition, a, b: (None, _choice(condition, g, 0), _choice(condition, 0, g)),
    "fmod": lambda g, y, a, b: (g, -g * ((a - y) / b).round()),
    "atan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "pow": lambda g, y, a, b: (
        where(b == 0, 0, g * b * of_floats("pow", a, b - 1)),
        where((a == 0) & (b >= 0), 0, g * y * a.log()),
    ),
    "negate": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * sign(x)],
    "sqrt": lambda g, y, x: [g / (2 * y)],
    "exp": lambda g, y, x: [g * y],
    "exp2": lambda g, y, x: [g * y * math.log(2)],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log2": lambda g, y, x: [g / (x * math.log(2))],
    "log10": lambda g, y, x: [g / (x * math.log(10))],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "sin": lambda g, y, x: [g * x.cos()],
    "cos": lambda g, y, x: [-g * x.sin()],
    "tan": lambda g, y, x: [g * (1 + y * y)],
    "asin": lambda g, y, x: [g / (1 - x * x).sqrt()],
    "acos": lambda g, y, x: [-g / (1 - x * x).sqrt()],
    "atan": lambda g, y, x: [g / (1 + x * x)],
    "sinh": lambda g, y, x: [g * x.cosh()],
    "cosh": lambda g, y, x: [g * x.sinh()],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "erf": lambda g, y, x: [g * (-x * x).exp() * (2 / math.sqrt(math.pi))],
}
