"""attention() on PyTorch tensors: straight to the extension when it can be, otherwise through the operators."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

from fourstroke import _calls, _core
from fourstroke._arrays.torch import NoMemory, Torch
from fourstroke._arrays.torch_internals import dual_level, is_profiling, is_traced
from fourstroke._quantized import Quantized
from fourstroke.torch import _derivatives, _eager, _operators

PLAIN_TYPES = frozenset({Tensor, Parameter})
_WITHOUT_BACKWARD = ("block_table", "indices", "out_format", "q_rope")


def autocast(x: Tensor) -> Tensor:
    """x as an operator that autocast runs in low precision would receive it."""
    device = "cuda" if x.is_cuda else "cpu"
    lowered = torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(device)) if lowered else x


def needs_gradient(q: Tensor, k: Any, v: Any, options: dict[str, Any]) -> bool:
    return is_grad_enabled() and (
        q.requires_grad
        or getattr(k, "requires_grad", False)
        or getattr(v, "requires_grad", False)
        or ("mask" in options and getattr(options["mask"], "requires_grad", False))
        or ("sinks" in options and getattr(options["sinks"], "requires_grad", False))
    )


def attention(q: Any, k: Any, v: Any, out: Any, return_lse: bool, options: Any) -> Any:
    if options.get("dropout_p") and options.get("seed") is None:
        options["seed"] = _draw_seed()
    try:
        if needs_gradient(q, k, v, options):
            _check_differentiable(q, k, v, out, options)
            if is_traced() or dual_level() >= 0 or not PLAIN_TYPES.issuperset((type(q), type(k), type(v))):
                return _through_operators(q, k, v, out, return_lse, options)
            result = _eager.attention(q, k, v, return_lse, options)
        elif is_traced() and not _has_no_operator(k, v, options):
            return _through_operators(q, k, v, out, return_lse, options)
        elif is_profiling():
            with torch.profiler.record_function("fourstroke::attention"):
                result = _core.attention(q, k, v, out, return_lse, options)
        else:
            result = _core.attention(q, k, v, out, return_lse, options)
    except NoMemory:
        if _has_no_operator(k, v, options):
            raise
    else:
        _calls.taken()
        return result
    return _through_operators(q, k, v, out, return_lse, options)


def _draw_seed() -> Any:
    """To save memory, the compiler may draw again in the backward pass. Only in a checkpoint does it get the same."""
    if torch.compiler.is_dynamo_compiling():
        return checkpoint(_random_integer, use_reentrant=False)
    return _random_integer()


def _random_integer() -> Tensor:
    return torch.randint(2**63 - 1, (), device="cpu")


def _has_no_operator(k: object, v: object, options: dict[str, Any]) -> bool:
    return (
        isinstance(k, Quantized)
        or isinstance(v, Quantized)
        or bool(options.get("out_format"))
        or options.get("q_rope") is not None
    )


def _through_operators(q: Tensor, k: Any, v: Any, out: Any, return_lse: bool, options: dict[str, Any]) -> Any:
    if q.device.type in ("cuda", "npu"):
        options = Torch().upload_lists(q, options)
    try:
        inputs = [_operators.as_tensor(name, x) for name, x in (("q", q), ("k", k), ("v", v))]
        arguments = *inputs, *_operators.flattened(options)
        if isinstance(out, Tensor) and out.dtype != q.dtype:
            result, lse = _operators.forward_like(_operators.as_tensor("out", out), *arguments)
        else:
            result, lse = _derivatives.forward(*arguments)
    except RuntimeError:
        if not is_traced():  # The dispatcher has refused an argument, and the extension says better why.
            with torch.no_grad():
                _core.plan(q, k, v, None, {}, options)
        raise
    if out is not None:
        if out.shape != result.shape or out.dtype != result.dtype:
            raise ValueError(f"out is {out.dtype} of shape {out.shape}; expected {result.dtype} of {result.shape}")
        result = out.copy_(result)
    return (result, lse) if return_lse else result


def _check_differentiable(q: Tensor, k: Any, v: Any, out: Any, options: dict[str, Any]) -> None:
    refused = [name for name in _WITHOUT_BACKWARD if options.get(name) is not None]
    if out is not None:
        refused.append("out")
    if isinstance(k, Quantized) or isinstance(v, Quantized):
        refused.append("quantized k or v")
    if q.device.type in ("cuda", "npu"):
        refused.append(f"{q.device.type.upper()} tensors")
    if refused:
        raise ValueError(
            f"an input requires a gradient, which a call with {refused[0]} does not give: "
            "detach it, or use torch.no_grad()"
        )
