"""Every private name of PyTorch that Fourstroke uses, each beside what stands in for it if PyTorch drops it.

The stand-ins are public, or give the cautious answer, which sends a call the slower way through the operators.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


def _find(path: str, stand_in: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return stand_in


def _perhaps(*arguments: object) -> bool:
    return True


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


#: What compiled graphs allocate with. It skips the dispatcher, and so takes a third of the time of new_empty().
empty_on_cpu: Callable[..., Tensor] = _find("_C._dynamo.guards._empty_strided_cpu", _empty_strided)
cuda_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
is_flash_enabled: Callable[[], bool] = _find("_C._get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
is_profiling: Callable[[], bool] = _find("_C._autograd._profiler_enabled", _perhaps)
may_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", _perhaps)
may_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _perhaps)
#: A handle that keeps a registered kernel alive. It is public from PyTorch 2.9 on.
hold_kernel: Callable[..., object] = _find("library.get_kernel", _perhaps)
#: Negative outside forward-mode differentiation.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level", 0)

_is_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
_has_dispatch_mode = _find("_C._len_torch_dispatch_stack", _perhaps)
_has_function_mode = _find("_C._is_torch_function_mode_enabled", _perhaps)
_transforms = _find("_C._functorch.get_interpreter_stack", list)


def is_traced() -> bool:
    """Whether PyTorch must see the call, to compile, export, batch, count or record it."""
    return (
        is_dynamo_compiling()
        or _has_dispatch_mode()
        or may_transform()
        or _is_jit_tracing()
        or (_has_function_mode() and _is_fx_tracing())  # Export's tracer is not among the dispatch modes.
    )


def is_recorded() -> bool:
    """Whether a tracer is building a graph, which would hold the extension's result as a constant."""
    return bool(_is_jit_tracing() or ((_has_dispatch_mode() or _has_function_mode()) and _is_fx_tracing()))


def _is_fx_tracing() -> bool:
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    current = getattr(module, "get_proxy_mode", None) or getattr(module, "get_innermost_proxy_mode", None)
    return current is not None and current() is not None


def is_functionalizing() -> bool:
    """Whether torch.func.functionalize is among the transforms. It has no rule for an autograd.Function."""
    return any(transform.key().name == "Functionalize" for transform in _transforms() or ())


def is_transforming() -> bool:
    """Whether a torch.func transform is known to be active. may_transform() errs the other way."""
    return bool(_transforms())


def may_break_graph() -> bool:
    """While the compiler traces: whether it may leave a call out of its graph. Export and fullgraph=True may not."""
    try:
        tracer = _find("_dynamo.symbolic_convert.InstructionTranslator", None).current_tx()
        return not (tracer.one_graph or tracer.export or getattr(tracer, "error_on_graph_break", False))
    except AttributeError:
        return False


def assume_constant(function: Callable[[], bool]) -> Callable[[], bool]:
    """torch.compiler.assume_constant_result, which sets this mark too, but only after it has imported the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def has_memory_budget() -> bool:
    """Whether the compiler has been told to recompute in the backward pass what it would normally save."""
    return bool(_find("_functorch.config.activation_memory_budget", 0) < 1)


def jagged_view(values: Tensor, offsets: Tensor, lengths: Tensor | None, **known: Any) -> Tensor:
    """The public function refuses to run while a compiled graph is traced for its gradients."""
    view: Callable[..., Tensor] = torch.nested.nested_tensor_from_jagged
    if not is_dynamo_compiling():
        view = _find("nested._internal.nested_tensor.nested_view_from_values_offsets_lengths", view)
    return view(values, offsets, lengths, **known)


def ragged_axis(x: Tensor) -> int:
    axis: int | None = getattr(x, "_ragged_idx", None)
    return axis or [isinstance(size, torch.SymInt) for size in x.shape].index(True, 1)


def known_lengths(x: Tensor) -> dict[str, Any]:
    """The least and greatest length that a jagged tensor has on record. A compiled graph cannot work them out."""
    lengths = {name: getattr(x, f"_maybe_{name}", None) for name in ("min_seqlen", "max_seqlen")}
    return {name: length for name, length in lengths.items() if length is not None}


def forget_kernels(aten_operator: object) -> None:
    """The compiler's own dispatcher remembers which kernel an operator had, and does not notice a new one."""
    getattr(aten_operator, "_dispatch_cache", {}).clear()


@contextlib.contextmanager
def jagged_attention_through(route: Callable[..., Tensor]) -> Iterator[None]:
    """Has route(PyTorch's function, ...) take attention on jagged tensors, which never reaches the dispatcher.

    If the name is gone, those calls stay with PyTorch.
    """
    try:
        from torch.nested._internal import ops

        names, name = vars(ops), "jagged_scaled_dot_product_attention"
        original = names[name]
    except (ImportError, KeyError):
        yield
        return
    names[name] = functools.partial(route, original)
    try:
        yield
    finally:
        names[name] = original
