"""flex_attention, and its gradients."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourstroke import _calls, _core
from fourstroke._arrays.torch_internals import is_transforming, may_autocast
from fourstroke.torch._autograd import autocast
from fourstroke.torch._derivatives import refuse_second_derivative
from fourstroke.torch._errors import check_head_counts
from fourstroke.torch._flex import programs
from fourstroke.torch._flex.blocks import read_blocks

PYTORCH_MODULE = "torch.nn.attention.flex_attention"


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention on the CPU, with gradients and without a compiler.

    Autograd gives the gradients of query, key, value and the tensors that score_mod captures. Each call runs score_mod
    and mask_mod once, on symbols, and so sees the present values of all that they capture. They compute in float32 and
    int32. kernel_options tune PyTorch's own kernels, and are ignored.

    Raises:
        ValueError, TypeError: On bad input, on a function that programs do not have, and on an index out of range.
    """
    if torch.compiler.is_dynamo_compiling():
        untraced = torch.compiler.disable(flex_attention)  # type: ignore[no-untyped-call]
        return untraced(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux=return_aux)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; expected at most one")
    if return_aux is not None and return_aux.max_scores:
        raise ValueError("return_aux asks for max_scores, which neither Fourstroke nor PyTorch gives on the CPU")
    if is_transforming():
        raise TypeError("flex_attention is called inside a torch.func transform, which Fourstroke's does not take")
    q, k, v = _operands(query, key, value, block_mask, enable_gqa)

    options: dict[str, Any] = {"layout": "bhsd", "scale": scale}
    mask, mask_tensors = None, []
    if block_mask is not None:
        blocks = read_blocks(block_mask, len(q), q.shape[1], q.shape[2], k.shape[2])
        options |= {"block_mask": blocks.live, "block_size": blocks.size}
        with torch.no_grad():
            if traced := programs.trace_mask_mod(block_mask.mask_mod):
                mask, mask_tensors = (programs.program(traced.instructions), blocks.partial), traced.tensors
    score = programs.trace_score_mod(score_mod) if score_mod is not None else None
    call = _Call(options, mask, len(mask_tensors), score.instructions if score else None)
    tensors = q, k, v, *mask_tensors, *(score.tensors if score else ())
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        out, lse = FourstrokeFlexAttention.apply(call, *tensors)
    else:
        out, lse = call.forward(*tensors)
    _calls.taken()
    if return_aux is not None:
        return out, importlib.import_module(PYTORCH_MODULE).AuxOutput(lse if return_aux.lse else None, None)
    return (out, lse) if return_lse else out


def _operands(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    for name, x in (("query", q), ("key", k), ("value", v)):
        if not isinstance(x, Tensor) or x.is_nested:
            what = "nested tensor" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} is a {what}; expected a plain tensor")
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}; expected [batch, heads, tokens, head_dim]")
    check_head_counts(q.shape[1], k.shape[1], enable_gqa)
    if may_autocast():
        q, k, v = autocast(q), autocast(k), autocast(v)
    if block_mask is not None and len(k) == len(v) == 1 != len(q):
        # One pool of pages serves the whole batch, and the mask says which belong to each sequence.
        k, v = k.expand(len(q), -1, -1, -1), v.expand(len(q), -1, -1, -1)
    return q, k, v


class _Call(NamedTuple):
    """All of a call but its tensors. Those come in this order: q, k, v, those of mask_mod, and those of score_mod."""

    options: dict[str, Any]
    mask: tuple[_core.Program, object] | None  #: With the partial blocks.
    mask_tensors: int  #: How many there are.
    score: programs.Instructions | None

    def mods(self, captured: tuple[Tensor, ...], gradients: list[Tensor | None] | None = None) -> tuple[Any, Any]:
        """mask_mod and score_mod as the extension takes them; for the backward pass, with the captured `gradients`."""
        mask = self.mask and (self.mask[0], captured[: self.mask_tensors], self.mask[1])
        if self.score is None:
            return mask, None
        own = (gradients or [])[self.mask_tensors :]
        derivative = None if gradients is None else programs.derivative(self.score, tuple(x is not None for x in own))
        return mask, (programs.program(self.score), captured[self.mask_tensors :], derivative, own)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *captured: Tensor) -> tuple[Tensor, Tensor]:
        # As in PyTorch, the axes of the result lie in the order of the query's.
        order = sorted(range(3), key=lambda axis: -(q.stride()[axis] or torch.inf))
        out = torch.empty_permuted((*q.shape[:3], v.shape[3]), (*order, 3), dtype=q.dtype, device="cpu")
        return _core.flex_attention(q, k, v, out, self.options, *self.mods(captured))


class FourstrokeFlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = call.forward(*tensors)
        ctx.save_for_backward(out, lse, *tensors)
        ctx.call = call
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        out, *saved = ctx.saved_tensors
        if d_out is None:
            d_out = out.new_zeros(()).expand_as(out)
        return None, *_Gradients.apply(ctx.call, ctx.needs_input_grad[4:], d_out, d_lse, out, *saved)


class _Gradients(torch.autograd.Function):
    """A function of its own, so that a second derivative is an error and not silently zero."""

    backward = staticmethod(refuse_second_derivative)

    @staticmethod
    def forward(ctx: Any, call: _Call, wanted: tuple[bool, ...], *tensors: Tensor) -> tuple[Tensor | None, ...]:
        d_out, d_lse, out, lse, q, k, v = tensors[:7]
        captured = tensors[7:]
        gradients = [
            x.new_empty(x.shape, dtype=torch.float32) if want else None
            for x, want in zip(captured, wanted, strict=True)
        ]
        mods = call.mods(captured, gradients)
        dq, dk, dv, _, _ = _core.flex_attention_backward(q, k, v, out, lse, d_out, d_lse, call.options, *mods)
        return dq, dk, dv, *gradients
