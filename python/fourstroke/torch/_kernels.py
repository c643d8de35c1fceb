"""CPU kernels for PyTorch's own fused operators, with the strides and conventions that it has declared for them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fourstroke import _calls, _core
from fourstroke.torch._errors import check_one_type
from fourstroke.torch._fused import empty_result, with_strides_of
from fourstroke.torch._limits import leave, why_not
from fourstroke.torch._router import next_kernel
from fourstroke.torch._varlen import packed_options

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd has been served by the time a kernel runs, and the compiler must not look inside."""

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(run)(*arguments, **keywords)  # type: ignore[no-untyped-call]
        with torch.no_grad():
            return function(*arguments, **keywords)

    return run


def _dense_options(is_causal: bool, attn_mask: Tensor | None = None, scale: float | None = None) -> dict[str, Any]:
    return {"layout": "bhsd", "causal": is_causal, "q_offset": 0, "mask": attn_mask, "scale": scale}


@_kernel
def dense_forward(
    keys: Any, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **keywords: Any
) -> Any:
    refusal = None
    if q.is_cpu and not dropout_p and q.dtype is k.dtype is v.dtype:
        try:
            out, lse = _core.attention(q, k, v, empty_result(q), True, _dense_options(is_causal, **keywords))
        except (ValueError, TypeError) as error:
            refusal = f"calls in which {error}"
        else:
            _calls.taken()
            # PyTorch's backward pass may follow, and needs 0 for a row that sees no key.
            return out, lse.transpose(1, 2).contiguous().nan_to_num_(math.nan, math.inf, 0).transpose(1, 2)
    results = next_kernel(_FORWARD, keys, q, k, v, dropout_p, is_causal, **keywords)
    if refusal:
        leave(why_not(q, k, v) or refusal)
    return results


@_kernel
def dense_backward(keys: Any, *arguments: Any, **keywords: Any) -> Any:
    *tensors, lse, dropout_p, is_causal = arguments
    if lse.is_cpu and not dropout_p:
        d_out, q, k, v, out = (x.transpose(1, 2) for x in tensors)
        options = _dense_options(is_causal, **keywords) | {"layout": "bshd"}
        try:
            gradients = _core.attention_backward(q, k, v, out, lse, d_out, None, False, options)
            return tuple(x.transpose(1, 2) for x in gradients[:3])
        except (ValueError, TypeError):  # The forward pass has given the reason.
            pass
    return next_kernel(_BACKWARD, keys, *arguments, **keywords)


def _varlen_options(
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *unused: object,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    num_splits: int | None = None,
    **tables: Tensor | None,
) -> dict[str, Any]:
    if cu_seq_q is None or dropout_p or tables.pop("alibi_slopes", None) is not None:
        raise NotImplementedError("on the CPU, this operator takes only the calls that varlen_attn makes")
    return packed_options(
        cu_seq_q, cu_seq_k, scale, (window_size_left, 0 if is_causal else window_size_right), **tables
    )


@_kernel
def varlen_forward_into(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any) -> Any:
    check_one_type(q, k, v)
    _, lse = _core.attention(q, k, v, out, True, _varlen_options(*arguments, **keywords))
    _calls.taken()
    return lse


@_kernel
def varlen_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """The result and the lse. The other three serve dropout and debugging."""
    order = sorted(range(3), key=lambda axis: q.stride(axis) or math.inf)[::-1]
    shape = (*q.shape[:2], v.shape[-1])
    out = torch.empty_like(q) if q.shape == shape else torch.empty_permuted(shape, order, dtype=q.dtype, device="cpu")
    lse = varlen_forward_into(out, q, k, v, *arguments, **keywords)
    return out, lse, q.new_zeros(2, dtype=torch.uint64), q.new_zeros((), dtype=torch.uint64), q.new_empty(0)


@_kernel
def varlen_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *arguments: Any,
    grad_logsumexp: Tensor | None = None,
    **keywords: Any,
) -> Any:
    options = _varlen_options(*arguments, **keywords)
    dq, dk, dv, _, _ = _core.attention_backward(q, k, v, out, lse, d_out, grad_logsumexp, False, options)
    return tuple(with_strides_of(torch.empty_like(x), gradient) for x, gradient in ((q, dq), (k, dk), (v, dv)))
