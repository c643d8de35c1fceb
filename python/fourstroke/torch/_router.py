"""Under patch(), sends each call of scaled_dot_product_attention to ours, or to PyTorch's with the reason.

Tracers, transforms and tensor subclasses get PyTorch's, and so see what they would see without the patch. Wherever that
comes down to PyTorch's fused operator, now or in a graph that runs later, the kernels of _kernels.py take it there.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fourstroke import _calls
from fourstroke._arrays.torch_internals import (
    has_memory_budget,
    is_flash_enabled,
    is_recorded,
    is_traced,
    may_transform,
)
from fourstroke.torch._autograd import PLAIN_TYPES
from fourstroke.torch._errors import MixedTypes
from fourstroke.torch._fused import is_fused
from fourstroke.torch._limits import DTYPES, leave, why_not
from fourstroke.torch._sdpa import scaled_dot_product_attention

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default

_NOT_FLASH = "calls for which sdpa_kernel() rules out FLASH_ATTENTION"
#: Joins the key of each graph that torch.compile caches on disk under the patch.
_TAG = "+fourstroke"
_CAN_TAG = torch.__version__ >= "2.7"


def route(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> Any:
    """The kernel of aten::scaled_dot_product_attention."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    refusal = None
    if is_traced():
        if torch.compiler.is_dynamo_compiling():  # It has followed code that it could not compile into this kernel.
            return torch.compiler.disable(route)(*arguments, **keywords)  # type: ignore[no-untyped-call]
        ours = _graph_may_hold_our_operator() and not is_fused(*arguments[:5], keywords.get("enable_gqa", False))
        # At this stage of compiling it is too late to keep the seed of dropout from being drawn twice.
        ours = ours and why_not(query, key, value) is None and not (dropout_p and has_memory_budget())
    else:
        ours = PLAIN_TYPES.issuperset((type(query), type(key), type(value))) and query.dtype in DTYPES
    if ours and is_flash_enabled():  # Turning it off is how callers ask for second derivatives.
        try:
            out = scaled_dot_product_attention(*arguments, **keywords)
            # Our backward pass reads the result. PyTorch's unfused one does not, so a program may change it in place.
            unfused = out.requires_grad and not is_fused(*arguments[:5], keywords.get("enable_gqa", False))
            return out.clone() if unfused else out
        except MixedTypes:
            raise
        except (ValueError, TypeError) as error:
            refusal = f"calls in which {error}"
    out = OPERATOR.decompose(*arguments, **keywords)  # If the input is bad, this raises PyTorch's own error.
    if not is_flash_enabled():
        leave(_NOT_FLASH)
    elif not is_fused(*arguments[:5], keywords.get("enable_gqa", False)):
        if reason := why_not(query, key, value) or _why_not_now(query, key, value) or refusal:
            leave(reason)
        else:  # A tracer's user has not asked for speed, and so gets no warning.
            _calls.left("traced calls that PyTorch does not fuse")
    return out


def route_without_autograd(keys: Any, query: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Inference mode skips route(). Its calls arrive here, those on other devices too."""
    if query.is_cpu and not query.is_nested:
        return route(query, *arguments, **keywords)
    return next_kernel(OPERATOR, keys, query, *arguments, **keywords)


def next_kernel(operator: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's own, for a kernel of ours at BackendSelect."""
    return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *arguments, **keywords)


def route_jagged(pytorch: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """Stands in for `pytorch`, which is PyTorch's attention on jagged tensors."""
    query = arguments[0] if arguments else keywords["query"]
    if not query.is_cpu or (is_recorded() and not _graph_may_hold_our_operator()):
        return pytorch(*arguments, **keywords)
    reason = _NOT_FLASH if query.dtype in DTYPES else str(query.dtype)
    if is_flash_enabled() and query.dtype in DTYPES:
        try:
            return scaled_dot_product_attention(*arguments, **keywords)
        except (ValueError, TypeError) as error:
            reason = f"calls in which {error}"
    out = pytorch(*arguments, **keywords)
    leave(reason)
    return out


@contextlib.contextmanager
def compiled_graphs_kept_apart() -> Iterator[None]:
    """torch.compile's cache on disk does not know of the patch, and would hand our graphs to an unpatched program."""
    if not _CAN_TAG:
        yield
        return
    before = torch.compiler.config.cache_key_tag
    torch.compiler.config.cache_key_tag = before + _TAG
    yield
    torch.compiler.config.cache_key_tag = before


def _graph_may_hold_our_operator() -> bool:
    """Only if torch.compile builds it under our tag, which one thread has. An exported one must run anywhere."""
    compiler = torch.compiler
    return (
        _CAN_TAG and compiler.is_compiling() and not compiler.is_exporting() and _TAG in compiler.config.cache_key_tag
    )


def _why_not_now(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if is_traced():
        return "torch.func transforms of calls that PyTorch does not fuse" if may_transform() else None
    subclasses = [f"a {type(x).__name__}" for x in (q, k, v) if type(x) not in PLAIN_TYPES]
    return subclasses[0] if subclasses else None
