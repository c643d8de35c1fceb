"""Registers Fourstroke with PyTorch's dispatcher, for as long as a patch lasts."""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.library import Library

from fourstroke._arrays.torch_internals import forget_kernels, hold_kernel, jagged_attention_through
from fourstroke.torch import _kernels, _router
from fourstroke.torch._flex.router import flex_attention_routed

_lock = threading.RLock()
_open_patches = 0
_undo = contextlib.ExitStack()
#: PyTorch frees a kernel as it is unregistered, even if another thread is in it and waits for the GIL.
_recent_kernels: collections.deque[object] = collections.deque(maxlen=4096)


def patch() -> contextlib.ExitStack:
    """Routes PyTorch's scaled_dot_product_attention, varlen_attn and flex_attention on the CPU to Fourstroke.

    It does so in the whole process. A call that Fourstroke does not take, such as one in float64, goes to PyTorch, with
    one warning for each reason. In a `with` statement the patch ends with the block; otherwise close() on the result
    ends it.
    """
    global _open_patches
    with _lock:
        if _open_patches == 0:
            _register_varlen_backward()
            _undo.enter_context(_kernels_registered())
            _undo.enter_context(jagged_attention_through(_router.route_jagged))
            _undo.enter_context(flex_attention_routed())
            _undo.enter_context(_router.compiled_graphs_kept_apart())
            # In inference, nn.MultiheadAttention and nn.TransformerEncoderLayer would take a fused path of their own.
            _undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        _open_patches += 1
    handle = contextlib.ExitStack()
    handle.callback(_close)
    return handle


def _close() -> None:
    global _open_patches
    with _lock:
        _open_patches -= 1
        if _open_patches == 0:
            _undo.close()


@contextlib.contextmanager
def _kernels_registered() -> Iterator[None]:
    library: Any = Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    aten = torch.ops.aten

    def register(operator: Any, kernel: Any, key: str) -> None:
        library.impl(operator, kernel, key, with_keyset=key == "BackendSelect")
        _recent_kernels.append(hold_kernel(operator, key))

    register(_router.OPERATOR, _router.route, "AutogradCPU")
    # BackendSelect comes just before CPU. So PyTorch's kernels stay in place, for the calls that we leave, and tracers
    # still take the operator apart, which they would not if it had a CPU kernel.
    register(_router.OPERATOR, _router.route_without_autograd, "BackendSelect")
    register(aten._scaled_dot_product_flash_attention_for_cpu.default, _kernels.dense_forward, "BackendSelect")
    register(
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default, _kernels.dense_backward, "BackendSelect"
    )
    register(aten._flash_attention_forward.default, _kernels.varlen_forward, "CPU")
    if hasattr(aten, "_flash_attention_forward_no_dropout_inplace"):
        register(aten._flash_attention_forward_no_dropout_inplace.default, _kernels.varlen_forward_into, "CPU")
    forget_kernels(_router.OPERATOR)
    yield
    library = None  # Its kernels go with it.
    forget_kernels(_router.OPERATOR)


@functools.cache
def _register_varlen_backward() -> object:
    """For good: the backward pass may come after the patch has ended, and PyTorch has no CPU kernel for it."""
    library: Any = Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl("_flash_attention_backward", _kernels.varlen_backward, "CPU")
    return library
