"""How autograd and torch.func differentiate and batch the operators."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fourstroke._arrays.torch_internals import is_functionalizing, may_transform
from fourstroke.torch import _operators, _vmap


def forward(*arguments: Any) -> Any:
    """The operator fourstroke::attention, also inside torch.func's transforms."""
    return _Forward.apply(*arguments) if _needs_function() else _operators.forward(*arguments)


def backward(*arguments: Any) -> Any:
    return _Backward.apply(*arguments) if _needs_function() else _operators.backward(*arguments)


def _needs_function() -> bool:
    """torch.func cannot use the derivative that an operator has registered, only that of an autograd.Function."""
    return may_transform() and (is_dynamo_compiling() or not is_functionalizing())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors = 3 + len(_operators.TENSORS)
    ctx.save_for_backward(*output, *inputs[:tensors])
    ctx.scalars = inputs[tensors:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, q, k, v, *tensors = ctx.saved_tensors
    if d_out is None:
        d_out = out.new_zeros(()).expand_as(out)
    wanted = ctx.needs_input_grad
    if any(wanted[5:]):
        raise ValueError("an option other than mask and sinks requires a gradient, which attention does not give")
    gradients = backward(q, k, v, out, lse, d_out, d_lse, wanted[3], *tensors, *ctx.scalars)
    return tuple(gradients[index] if want else None for index, want in enumerate(wanted))


def refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("Fourstroke's attention has no second derivative (double backward)")


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_differentiate)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _operators.forward(*arguments)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(refuse_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _operators.backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass


_operators.forward.register_autograd(_differentiate, setup_context=_save)
_operators.backward.register_autograd(refuse_second_derivative)
for _operator in (_operators.forward, _operators.backward):
    if hasattr(_operator, "register_vmap"):  # Before 2.5, PyTorch loops by itself.
        _operator.register_vmap(functools.partial(_vmap.run, _operator))
