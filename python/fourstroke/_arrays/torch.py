"""PyTorch's tensors, for the extension. These methods run in every call, and a tiny one feels each line."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fourstroke._arrays.framework import Framework, Shape, from_list
from fourstroke._arrays.torch_internals import cuda_stream, dual_level, empty_on_cpu, is_recorded


class NoMemory(TypeError):
    """A tensor such as a DTensor holds no values itself. Its class may still know how to run an operator."""


def refuse_tangent(name: str, tensor: Tensor) -> None:
    """PyTorch would take a result without a tangent to have a derivative of zero."""
    if dual_level() >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise ValueError(f"{name} has a forward-mode tangent; Fourstroke gives reverse-mode gradients only")


def refuse_gradient(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which this call does not give: detach it, or use torch.no_grad()"
        )


def _refuse_without_memory(name: str, tensor: Tensor) -> None:
    """DLPack would give such a tensor's offset as its address."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.numel() == 0:
        return
    try:
        storage = tensor.untyped_storage()
        has_memory = storage.device.type != "meta" and storage.data_ptr() != 0
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise NoMemory(f"{name} is a {type(tensor).__name__} without memory of its own; expected a plain tensor")


def _refuse_tracer() -> NoReturn:
    raise TypeError(
        "this call cannot be traced, and the graph would hold its result as a constant; "
        "of Fourstroke's calls, a tracer sees only attention on plain tensors"
    )


class Torch(Framework):
    # A capsule holds the tensor, but set_() or a new .data on another thread gives that a different storage.
    storage_of = staticmethod(Tensor.untyped_storage)  # type: ignore[assignment]

    def admit(self, name: str, array: Tensor, writable: bool) -> None:
        if array.requires_grad or dual_level() >= 0:
            refuse_gradient(name, array)
            refuse_tangent(name, array)
        if array.is_neg():
            raise TypeError(f"{name} is a lazily negated tensor; expected a plain one: use {name}.resolve_neg()")
        if type(array) is not Tensor or array.storage_offset():  # The extension itself refuses a null address.
            _refuse_without_memory(name, array)
        if writable:
            if is_recorded():
                _refuse_tracer()
            torch.autograd.graph.increment_version(array)  # so that autograd notices if it had saved the old values

    def export(self, array: Tensor) -> object:
        return torch.utils.dlpack.to_dlpack(array)  # type: ignore[attr-defined]  # __dlpack__() refuses parameters

    def refusal(self, name: str, array: Tensor, reason: object) -> Exception:
        if not array.is_cpu:
            return ValueError(f"{name} is on device {array.device}; expected the CPU: use {name}.cpu()")
        if array.layout is not torch.strided or array.is_nested:
            return TypeError(f"{name} is a sparse or nested tensor; expected a plain strided one")
        return super().refusal(name, array, reason)

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: str) -> object:
        if is_recorded():
            _refuse_tracer()
        if type(like) is Tensor and like.is_cpu:
            return empty_on_cpu(shape, strides, getattr(torch, dtype))
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    def is_on_npu(self, array: Tensor) -> bool:
        return array.device.type == "npu"

    def stream(self, like: Tensor) -> int:
        if self.is_on_npu(like):
            # Asking for the handle also hands ACL the operators that still wait in torch_npu's own queue.
            return int(torch.get_device_module("npu").current_stream(like.device).npu_stream)
        return cuda_stream(like.get_device())

    def upload(self, like: Tensor, values: Any) -> object:
        return torch.as_tensor(from_list(values), device=like.device)
