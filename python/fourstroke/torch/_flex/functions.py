"""PyTorch's functions of single numbers, in terms of the operations of a program.

One that is composed of several gets its derivative from theirs. So it is composed such that this derivative is
PyTorch's, also at kinks and where an exponential overflows.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fourstroke.torch._flex.symbols import BY_PAIR, FUNCTIONS, Kind, Symbol, convert, kind_of, lift, promote, refuse

_Function = TypeVar("_Function", bound=Callable[..., Any])


def named(names: str) -> Callable[[_Function], _Function]:
    """Registers a function under each of PyTorch's names for it."""

    def register(function: _Function) -> _Function:
        FUNCTIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def of_floats(operation: str, *values: Any) -> Any:
    return Symbol(operation, float, *promote(*values, least=float))


def _of_either(operation: str, a: Any, b: Any, least: Kind = bool, result: Kind | None = None) -> Any:
    """For an operation that has a form for integers too."""
    a, b = promote(a, b, least=least)
    return Symbol(operation if a.kind is float else f"int_{operation}", result or a.kind, a, b)


# Arithmetic


def _sum(operation: str, a: Any, b: Any) -> Any:
    """Regroups integers, so that (q_idx - kv_idx) + n becomes (q_idx + n) - kv_idx: one operation for each pair."""
    a, b = promote(a, b, least=int)
    if operation == "add" and b.varies == BY_PAIR:
        a, b = b, a
    if a.varies == BY_PAIR and a.operation in ("int_add", "int_subtract"):
        first, second = a.operands
        if first.varies | b.varies != BY_PAIR:
            return Symbol(a.operation, int, _of_either(operation, first, b), second)
        if second.varies | b.varies != BY_PAIR:
            inner = "add" if a.operation == f"int_{operation}" else "subtract"
            return Symbol(a.operation, int, first, _of_either(inner, second, b))
    return _of_either(operation, a, b)


@named("add")
def add(a: Any, other: Any, *, alpha: float = 1) -> Any:
    a, b = promote(a, other if alpha == 1 else multiply(other, alpha))
    return _bitwise("or", a, b) if a.kind is bool else _sum("add", a, b)


@named("sub subtract")
def subtract(a: Any, other: Any, *, alpha: float = 1) -> Any:
    return _sum("subtract", a, other if alpha == 1 else multiply(other, alpha))


@named("mul multiply")
def multiply(a: Any, other: Any) -> Any:
    return _of_either("multiply", a, other)


@named("div divide truediv true_divide")
def divide(a: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return floor_divide(a, other)
    if rounding_mode == "trunc":
        return floor_divide(subtract(a, fmod(a, other)), other)
    if rounding_mode is not None:
        refuse(f"rounding_mode={rounding_mode!r}")
    return of_floats("divide", a, other)


def _is_power_of_two(x: Symbol) -> bool:
    return x.number is not None and x.number > 0 and x.number & (x.number - 1) == 0


@named("floordiv floor_divide")
def floor_divide(a: Any, other: Any) -> Any:
    a, b = promote(a, other, least=int)
    if a.kind is float:
        return of_floats("round", (a - remainder(a, b)) / b)
    return a >> (b.number.bit_length() - 1) if _is_power_of_two(b) else Symbol("int_divide", int, a, b)


@named("mod remainder")
def remainder(a: Any, other: Any) -> Any:
    """With the sign of the divisor."""
    a, b = promote(a, other, least=int)
    if a.kind is int:
        return a & (b.number - 1) if _is_power_of_two(b) else a - a // b * b
    rest = of_floats("fmod", a, b)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@named("fmod")
def fmod(a: Any, other: Any) -> Any:
    """With the sign of the dividend."""
    a, b = promote(a, other, least=int)
    return of_floats("fmod", a, b) if a.kind is float else sign(a) * (abs(a) % abs(b))


@named("pow")
def power(base: Any, exponent: Any) -> Any:
    base, exponent = promote(base, exponent, least=int)
    n = exponent.number
    if n is not None and 0 <= n <= 8 and n == int(n):
        return functools.reduce(multiply, [base] * int(n)) if n else convert(1, base.kind)
    if base.kind is float:
        return of_floats("sqrt", base) if n == 0.5 else of_floats("pow", base, exponent)
    # By squaring. From 32 on, a power overflows unless its base is -1, 0 or 1, and then only the parity counts.
    bits = where(exponent < 0, exponent & 1, where(exponent > 33, (exponent & 1) | 32, exponent))
    result, square = 1, base
    for place in range(6):
        result = where((bits >> place) & 1, square, 1) * result
        square = power(where((bits >> place) > 1, square, 1), 2)  # A square that no bit needs must not overflow.
    return where((exponent < 0) & (abs(base) != 1), 0, result)


@named("neg negative")
def negate(x: Any) -> Any:
    return of_floats("negate", x) if lift(x).kind is float else subtract(0, x)


@named("abs absolute")
def absolute(x: Any) -> Any:
    return of_floats("abs", x) if lift(x).kind is float else Symbol("int_abs", int, convert(x, int))


@named("sign sgn")
def sign(x: Any) -> Any:
    return convert(subtract(x > 0, x < 0), lift(x).kind)


def _rounded(operation: str, x: Any) -> Any:
    return of_floats(operation, x) if lift(x).kind is float else lift(x)


# Comparisons and logic


def _compare(operation: str, a: Any, other: Any) -> Any:
    return _of_either(operation, a, other, result=bool)


def _bitwise(operation: str, a: Any, other: Any, least: Kind = bool) -> Any:
    a, b = promote(a, other, least=least)
    if a.kind is float:
        refuse(f"the bitwise {operation} of a float")
    return Symbol(operation, a.kind, a, b)


def _logical(operation: str, a: Any, other: Any) -> Any:
    return _bitwise(operation, convert(a, bool), convert(other, bool))


@named("where")
def where(condition: Any, input: Any, other: Any) -> Any:
    a, b = promote(input, other)
    return Symbol("where", a.kind, convert(condition, bool), a, b)


@named("clamp clip")
def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """At a bound, a float has no gradient if the bound is a number, and otherwise shares it, as in PyTorch 2.16."""
    x: Any = lift(input)
    for bound, operation, reaches in ((min, "maximum", operator.le), (max, "minimum", operator.ge)):
        if isinstance(bound, int | float) and x.kind is float:
            x = where(reaches(x, bound), bound, x)
        elif bound is not None:
            x = _of_either(operation, x, bound)
    return x


# Activations


@named("sigmoid expit")
def sigmoid(x: Any) -> Any:
    small = of_floats("exp", where(x < 0, x, -x))
    return where(x < 0, small, 1) / (1 + small)


@named("softplus")
def softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    linear = x * beta > threshold
    return where(linear, x, where(linear, 0, x * beta).exp().log1p() / beta)


@named("gelu")
def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


# Types


_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@named("to type_as")
def to(x: Any, *targets: Any, dtype: Any = None, **placement: Any) -> Any:
    """Every float type is float32 here, and every integer type int32. A narrower integer would wrap, and is refused."""
    for target in (*targets, dtype):
        wanted = _PYTHON_TYPES.get(target) or getattr(target, "dtype", target)
        if not isinstance(wanted, torch.dtype):  # a device, for example
            continue
        if wanted.itemsize < (2 if wanted.is_floating_point else 4) and wanted is not torch.bool:
            refuse(f"a conversion to {wanted}")
        return convert(x, kind_of(wanted))
    return x


@named("type")
def _type(x: Any, dtype: Any, **placement: Any) -> Any:
    """This one also takes names such as "torch.LongTensor"."""
    return to(x, torch.empty(0, device="cpu").type(dtype))


@named("detach")
def _detach(x: Any) -> Any:
    return Symbol("copy", lift(x).kind, lift(x))


def _filled(x: Any, fill_value: Any, dtype: Any = None, **placement: Any) -> Any:
    return to(lift(fill_value), dtype or x.dtype)


def _new(x: Any, size: Any, fill_value: Any, **keywords: Any) -> Any:
    if math.prod(size if isinstance(size, tuple | list) else [size]) != 1:
        refuse(f"a new tensor of shape {size}")
    return _filled(x, fill_value, **keywords)


_SHORT: dict[str, Callable[..., Any]] = {
    "lt less": functools.partial(_compare, "less"),
    "le less_equal": functools.partial(_compare, "less_equal"),
    "gt greater": lambda a, other: _compare("less", other, a),
    "ge greater_equal": lambda a, other: _compare("less_equal", other, a),
    "eq": functools.partial(_compare, "equal"),
    "ne not_equal": functools.partial(_compare, "not_equal"),
    "maximum max": lambda a, other: _of_either("maximum", a, other),
    "minimum min": lambda a, other: _of_either("minimum", a, other),
    "lshift bitwise_left_shift": lambda a, other: _bitwise("shift_left", a, other, int),
    "rshift bitwise_right_shift": lambda a, other: _bitwise("shift_right", a, other, int),
    "invert bitwise_not": lambda x: _bitwise("xor", x, True if lift(x).kind is bool else -1),
    "logical_not": lambda x: x == 0,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "Tensor.where": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, convert(value, lift(x).kind), x),
    "clamp_min": lambda x, min: clamp(x, min=min),
    "clamp_max": lambda x, max: clamp(x, max=max),
    "rsub": lambda a, other: subtract(other, a),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "frac": lambda x: x - x.trunc(),
    "lerp": lambda a, end, weight: add(a, multiply(weight, subtract(end, a))),
    "atan2 arctan2": lambda a, other: of_floats("atan2", a, other),
    "relu": lambda x, inplace=False: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0, inplace=False: where(x > 0, x, alpha * where(x > 0, 0, x).expm1()),
    "silu": lambda x, inplace=False: x * sigmoid(x),
    "log_sigmoid": lambda x: -softplus(-x),
    "clone": lambda x: x if torch.is_grad_enabled() or not isinstance(x, Symbol) else _detach(x),
    "pos positive contiguous cpu": lambda x: x,
    "float double half bfloat16": lambda x: convert(x, float),
    "int long": lambda x: convert(x, int),
    "bool": lambda x: convert(x, bool),
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "full_like": _filled,
    "zeros_like": lambda x, **keywords: _filled(x, 0, **keywords),
    "ones_like": lambda x, **keywords: _filled(x, 1, **keywords),
    "new_tensor": _filled,
    "new_full": _new,
    "new_zeros": lambda x, size, **keywords: _new(x, size, 0, **keywords),
    "new_ones": lambda x, size, **keywords: _new(x, size, 1, **keywords),
}
for _name in ("and", "or", "xor"):
    _SHORT[f"{_name} bitwise_{_name}"] = functools.partial(_bitwise, _name)
    _SHORT[f"logical_{_name}"] = functools.partial(_logical, _name)
for _name in ("floor", "ceil", "trunc", "round"):
    _SHORT[_name] = functools.partial(_rounded, _name)
for _name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "erf", "sinh", "cosh", "tanh"):
    _SHORT[_name] = functools.partial(of_floats, _name)
for _name in ("sin", "cos", "tan"):
    _SHORT[_name] = functools.partial(of_floats, _name)
    _SHORT[f"a{_name} arc{_name}"] = functools.partial(of_floats, f"a{_name}")
for _names, _function in _SHORT.items():
    named(_names)(_function)
