"""What a traced function computes with. A Symbol stands for one number for each pair of a query and a key."""

import ctypes
import functools
import numbers
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

#: bool, int or float. The programs hold them as 0 or 1, as int32 and as float32.
Kind: TypeAlias = type
_KINDS = (bool, int, float)
_NUMBERS: dict[Kind, Any] = {bool: bool | np.bool_, int: numbers.Integral, float: numbers.Real}

#: What a value depends on, as bits: 1 for the row, and 2 for the key. Only what has both is computed for each pair.
BY_PAIR = 3
_VARIES = {"head": 1, "query": 1, "key": 2, "score": BY_PAIR}

#: What each of PyTorch's functions and methods does to symbols, by its name. functions.py and tables.py fill it in.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def refuse(what: str) -> NoReturn:
    raise ValueError(f"score_mod or mask_mod uses {what}, which Fourstroke's programs do not have")


def call(name: str, *arguments: Any, **keywords: Any) -> Any:
    """Takes PyTorch's name for a function, a method or an operator, such as "exp", "__add__" or "__rsub__"."""
    plain = name[2:-2] if name.startswith("__") else name
    if plain not in FUNCTIONS and name.startswith("__r"):
        plain, arguments = plain[1:], arguments[::-1]
    if plain not in FUNCTIONS:
        refuse(name)
    try:
        return FUNCTIONS[plain](*arguments, **keywords)
    except TypeError as error:
        raise TypeError(f"score_mod or mask_mod calls {name} in a way that Fourstroke does not take: {error}") from None


class Traced:
    """Sends PyTorch's functions and methods to call()."""

    __slots__ = ()
    __array_ufunc__ = None  # A NumPy number then leaves an operator to us.
    device = torch.device("cpu")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = "Tensor.where" if function is Tensor.where else function.__name__
        return call(name.removesuffix(".default").removeprefix("special_"), *arguments, **(keywords or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in FUNCTIONS:  # It may be no method, as in `if score.is_cuda`.
            refuse(name)
        # Only `where` takes its arguments in another order as a method.
        return functools.partial(call, "Tensor.where" if name == "where" else name, self)

    def __bool__(self) -> NoReturn:
        refuse("a traced value as a Python bool (if, and, or, not, min, max; use torch.where, &, | and ~)")

    def __index__(self) -> NoReturn:
        refuse("a traced value as a Python int (only tensors can be indexed with it)")

    def __float__(self) -> NoReturn:
        refuse("a traced value as a Python float (use torch's functions, not those of math)")

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        refuse("a traced value with a NumPy array (use torch.from_numpy)")

    def __hash__(self) -> int:
        return id(self)


_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift", "matmul"]
for _name in [*_BINARY, *(f"r{name}" for name in _BINARY), "lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(Traced, f"__{_name}__", functools.partialmethod(lambda x, name, y: call(name, x, y), f"__{_name}__"))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", functools.partialmethod(lambda x, name: call(name, x), f"__{_name}__"))


class Symbol(Traced):
    """An instruction, with the symbols that it takes. The immediate of a read is its tensor, and that of a constant is
    its number."""

    __slots__ = ("immediate", "kind", "operands", "operation", "tracks_gradient", "varies")
    shape = torch.Size()
    ndim = 0

    def __init__(self, operation: str, kind: Kind, *operands: "Symbol", immediate: Any = 0) -> None:
        self.operation, self.kind, self.operands, self.immediate = operation, kind, operands, immediate
        self.tracks_gradient = torch.is_grad_enabled()
        self.varies = _VARIES.get(operation, 0)
        for operand in operands:
            self.varies |= operand.varies

    @property
    def dtype(self) -> torch.dtype:
        return {bool: torch.bool, int: torch.int32, float: torch.float32}[self.kind]

    @property
    def number(self) -> Any:
        """None unless it is a constant."""
        return self.immediate if self.operation == "constant" else None


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_complex:
        refuse(str(dtype))
    return float if dtype.is_floating_point else bool if dtype is torch.bool else int


def lift(value: Any) -> Symbol:
    """A number or a tensor with one element, as a symbol."""
    if isinstance(value, Symbol):
        return value
    if isinstance(value, Tensor | Traced):
        symbol: Symbol = FUNCTIONS["only_element"](value)
        return symbol
    for kind, types in _NUMBERS.items():
        if isinstance(value, types):
            return Symbol("constant", kind, immediate=kind(value))
    refuse(f"a {type(value).__name__} as a number")


def convert(value: Any, kind: Kind) -> Symbol:
    x = lift(value)
    if x.kind is kind:
        return x
    if x.number is not None:
        return lift(kind(x.number))
    if kind is bool:
        return Symbol("not_equal" if x.kind is float else "int_not_equal", bool, x, lift(x.kind(0)))
    if float in (kind, x.kind):
        return Symbol("to_float" if kind is float else "to_int", kind, x)
    return Symbol(x.operation, int, *x.operands, immediate=x.immediate)


def promote(*values: Any, least: Kind = bool) -> list[Any]:
    """In their common kind."""
    symbols = [lift(value) for value in values]
    kind = max(least, *(x.kind for x in symbols), key=_KINDS.index)
    return [convert(x, kind) for x in symbols]


def bits_of(number: float) -> int:
    """A constant as the int32 that holds its bits."""
    if isinstance(number, float):
        return ctypes.c_int32.from_buffer(ctypes.c_float(number)).value
    if not -(2**31) <= number < 2**31:
        refuse(f"an integer of more than 32 bits ({number})")
    return int(number)
