"""PyTorch's scaled_dot_product_attention in terms of attention(): its broadcasting, its checks and its autocast."""

import sys
from typing import Any

import torch
from torch import Tensor

from fourstroke._arrays.torch_internals import is_traced, may_autocast
from fourstroke.torch import _jagged
from fourstroke.torch._autograd import attention, autocast, needs_gradient
from fourstroke.torch._errors import InvalidArguments, check_one_type
from fourstroke.torch._fused import FOLLOWS_QUERY, empty_result, is_fused, with_strides_of

_LAYOUT = ". The layout is (..., heads, tokens, width): if tokens come first, use transpose(-3, -2)"


def is_causal_bias(mask: object) -> bool:
    """Whether it was made by causal_upper_left() or causal_lower_right()."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, for float32, bfloat16 and float16 tensors on the CPU.

    As there, the layout is (..., heads, tokens, width), leading axes broadcast, and is_causal lets query i see the
    keys j <= i. K and V are neither copied nor repeated. The tokens may be the ragged axis of jagged nested tensors.

    Raises:
        ValueError, TypeError: On bad input, and on input that only PyTorch takes, such as float64.
    """
    if type(query) is not Tensor and not isinstance(query, Tensor):
        raise TypeError(f"query is of type {type(query).__name__}; expected a tensor, or call fourstroke.attention")
    options: dict[str, Any] = {"layout": "bhsd", "scale": scale}
    if is_causal:
        if attn_mask is not None:
            raise InvalidArguments("attn_mask is given and is_causal is True; expected at most one of them")
        options["causal"], options["q_offset"] = True, 0
    elif attn_mask is not None and is_causal_bias(attn_mask):
        bias: Any = attn_mask
        options["causal"] = True
        options["q_offset"] = 0 if bias.variant.name == "UPPER_LEFT" else bias.seq_len_kv - bias.seq_len_q
        attn_mask = None
    if dropout_p:
        options["dropout_p"] = dropout_p
    if may_autocast():
        query, key, value = autocast(query), autocast(key), autocast(value)
        attn_mask = None if attn_mask is None else autocast(attn_mask)
    check_one_type(query, key, value)
    if query.is_nested or key.is_nested or value.is_nested:
        return _attend_nested(query, key, value, attn_mask, enable_gqa, options)
    q, k, v = query.shape, key.shape, value.shape
    plain = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    plain = plain and (q[1] == k[1] or (enable_gqa and q[1] % (k[1] or 1) == 0))
    # Callers rely on PyTorch's strides when they view() the result.
    contiguous = FOLLOWS_QUERY and query.is_contiguous()
    like_query = not contiguous and is_fused(query, key, value, attn_mask, dropout_p, enable_gqa)
    if not plain:
        out = _broadcast_and_attend(query, key, value, attn_mask, enable_gqa, options)
        return with_strides_of(torch.empty_like(query), out) if like_query else out
    options["mask"] = attn_mask
    if like_query:
        return _attend_like_query(query, key, value, options)
    result: Tensor = attention(query, key, value, None, False, options)
    return result


def _attend_like_query(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    out = empty_result(q)
    if not (is_traced() or needs_gradient(q, k, v, options) or type(q) is not Tensor):
        attention(q, k, v, out, False, options)
        return out
    # Such a query nearly always has its tokens before its heads. Then neither pass has anything to copy.
    options["layout"] = "bshd"
    result = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, False, options)
    return with_strides_of(out, result.transpose(1, 2))


def _attend_nested(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    _jagged.check(q, k, v, mask)
    if _jagged.has_ragged_tokens(q):
        return _jagged.attend(q, k, v, enable_gqa, options)
    return _jagged.like(q, _broadcast_and_attend(q.values(), k.values(), v.values(), None, enable_gqa, options))


def _broadcast_and_attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    def invalid(expected: str) -> InvalidArguments:
        return InvalidArguments(f"query, key and value have shapes {shapes}; expected {expected}")

    shapes = [tuple(x.shape) for x in (q, k, v)]
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise invalid("at least two axes each")
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (q, k, v))
    broadcast: Any = torch.broadcast_shapes
    try:
        batch = broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        kv_heads = broadcast(k.shape[-3:-2], v.shape[-3:-2])
        heads = q.shape[-3:-2] if enable_gqa else broadcast(q.shape[-3:-2], kv_heads)
    except RuntimeError:
        raise invalid(f"leading axes that broadcast, or fewer KV heads with enable_gqa=True{_LAYOUT}") from None
    if heads[0] % (kv_heads[0] or 1):
        raise invalid(f"the {heads[0]} heads of query to be a multiple of the {kv_heads[0]} of key{_LAYOUT}")
    if mask is not None:
        if mask.ndim > rank:
            raise invalid(f"as many axes as attn_mask has, {mask.ndim}")
        mask = _with_rank(mask, q.ndim)
    q = q.expand(*batch, *heads, -1, -1)
    k, v = k.expand(*batch, *kv_heads, -1, -1), v.expand(*batch, *kv_heads, -1, -1)
    out = _attend_batches(q, k, v, mask, options)
    return out.view(out.shape[-rank:])


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.ndim)]


def _attend_batches(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Joins batch axes where a view can, and loops over them where it would take a copy."""
    if q.ndim == 4:
        out: Tensor = attention(q, k, v, None, False, {**options, "mask": mask})
        return out
    if mask is not None and mask.shape[:2] != (1, 1):
        mask = mask.expand(*q.shape[:2], *mask.shape[2:])
    if all(x is None or min(x.shape[:2]) <= 1 or x.stride(0) == x.shape[1] * x.stride(1) for x in (k, v, mask)):
        joined = None if mask is None else mask.flatten(0, 1)
        out = _attend_batches(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), joined, options)
        return out.view(*q.shape[:2], *out.shape[1:])
    masks = [None] * len(q) if mask is None else mask.expand(len(q), *mask.shape[1:]).unbind()
    entries = zip(q.unbind(), k.unbind(), v.unbind(), masks, strict=True)
    return torch.stack([_attend_batches(*entry, options) for entry in entries])
