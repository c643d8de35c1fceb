"""attention() on PyTorch tensors: straight to the extension when it can be, otherwise through the operators."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fourstroke import _core, _torch_ops
from fourstroke._arrays import refuse_tangent
from fourstroke._quantized import Quantized

_WITHOUT_BACKWARD = ("block_table", "indices", "out_format")


def is_traced() -> bool:
    """Whether PyTorch must see the call, to compile, export, batch or record it."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def autocast(x: Tensor) -> Tensor:
    """x as an operator that autocast runs in low precision would receive it."""
    lowered = x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if lowered else x


def needs_gradient(q: Tensor, k: Any, v: Any, options: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and (
        q.requires_grad
        or getattr(k, "requires_grad", False)
        or getattr(v, "requires_grad", False)
        or getattr(options.get("mask"), "requires_grad", False)
        or getattr(options.get("sinks"), "requires_grad", False)
    )


def attention(q: Tensor, k: Any, v: Any, out: Any, return_lse: bool, options: dict[str, Any]) -> Any:
    for name in ("scale", "softcap", "dropout_p"):
        if hasattr(options.get(name), "requires_grad"):  # The extension would read it as a plain number.
            options[name] = float(_tensor(name, options[name]))
    if options.get("dropout_p") and options.get("seed") is None:
        options["seed"] = torch.randint(2**63 - 1, (), device="cpu")
    if out is None and not return_lse and (result := attend_plainly(q, k, v, options)) is not None:
        return result
    if needs_gradient(q, k, v, options):
        _check_differentiable(k, v, out, options)
    elif not is_traced() or isinstance(k, Quantized) or isinstance(v, Quantized) or options.get("out_format"):
        return _core.attention(q, k, v, out, return_lse, options)
    result, lse = _torch_ops.forward(_tensor("q", q), _tensor("k", k), _tensor("v", v), *_flattened(options))
    if out is not None:
        if out.shape != result.shape or out.dtype != result.dtype:
            raise ValueError(f"out is {out.dtype} of shape {out.shape}; expected {result.dtype} of {result.shape}")
        result = out.copy_(result)
    return (result, lse) if return_lse else result


def attend_plainly(q: Tensor, k: Any, v: Any, options: dict[str, Any]) -> Tensor | None:
    """The usual eager call without the checks of each tensor, which take a third of a tiny one; else None."""
    if is_traced() or not (type(q) is type(k) is type(v) is Tensor and forward_ad._current_level < 0):
        return None
    if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        return None
    try:
        if not q.is_contiguous() or q.is_neg() or k.is_neg() or v.is_neg():
            return None
        out = torch.empty_like(q)
        _core.attention(to_dlpack(q), to_dlpack(k), to_dlpack(v), to_dlpack(out), False, options)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None  # Nothing has run. The checked call takes a V of another width or a trained mask, or says why not.
    return out


def _check_differentiable(k: Any, v: Any, out: Any, options: dict[str, Any]) -> None:
    refused = [name for name in _WITHOUT_BACKWARD if options.get(name) is not None]
    if out is not None:
        refused.append("out")
    if isinstance(k, Quantized) or isinstance(v, Quantized):
        refused.append("quantized k or v")
    if refused:
        raise ValueError(
            f"an input requires a gradient, which a call with {refused[0]} does not give: "
            "detach it, or use torch.no_grad()"
        )


def _tensor(name: str, value: Any) -> Any:
    if value is None:
        return None
    tensor = value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
    refuse_tangent(torch, name, tensor)
    if tensor.requires_grad and torch.is_grad_enabled() and name not in ("q", "k", "v", "mask", "sinks"):
        raise ValueError(f"{name} requires a gradient, which this call does not give: detach it")
    return tensor


def _flattened(options: dict[str, Any]) -> list[Any]:
    """The options in the operators' order and types."""
    flat = dict(options)
    window = options.get("window")
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"window is {window!r}; expected (left, right), with None for an open side")
        flat["window_left"], flat["window_right"] = window
    if not isinstance(options.get("q_offset"), int | torch.SymInt):
        flat["q_offsets"] = flat.pop("q_offset", None)
    tensors = [_tensor(name, flat.get(name)) for name in _torch_ops.TENSORS]
    return tensors + [flat.get(name) for name in _torch_ops.SCALARS]
