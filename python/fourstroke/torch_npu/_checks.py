"""Errors that name the operators' own arguments. Like torch_npu's, they are RuntimeErrors too."""

from collections.abc import Collection, Sequence

from torch import Tensor

from fourstroke.torch._errors import InvalidArguments, MixedTypes


def refuse(feature: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InvalidArguments(f"{name} is given; fourstroke.torch_npu does not support {feature}")


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise MixedTypes(f"{name} is a {type(x).__name__}; expected a tensor")


def check_optional_tensors(**arguments: object) -> None:
    for name, x in arguments.items():
        if x is not None:
            check_tensor(name, x)


def check_numbers(**arguments: object) -> None:
    """torch_npu takes no None for these, and to attention() it would mean a default of its own."""
    for name, value in arguments.items():
        if value is None:
            raise MixedTypes(f"{name} is None; expected a number")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InvalidArguments(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def check_together(**pair: object) -> None:
    first, second = pair.values()
    if (first is None) != (second is None):
        raise InvalidArguments(f"only one of {' and '.join(pair)} is given; expected both or neither")


def wrong_shape(name: str, x: Tensor, expected: str) -> InvalidArguments:
    return InvalidArguments(f"{name} has shape {list(x.shape)}; expected {expected}")


def check_sizes(name: str, x: Tensor, expected: Sequence[int], reason: str) -> None:
    """For a view in the order [B, S, N, D] or [T, N, D], whose shape the caller would not recognize without letters."""
    for axis, size, wanted in zip("BSND" if x.ndim == 4 else "TND", x.shape, expected, strict=True):
        if size != wanted:
            raise InvalidArguments(f"{name} has {axis} = {size}; expected {wanted}, {reason}")
