"""Jagged nested tensors, whose values and offsets are a packed batch."""

from typing import Any

import torch
from torch import Tensor

from fourstroke._arrays.torch_internals import jagged_view, known_lengths, ragged_axis
from fourstroke.torch._autograd import attention
from fourstroke.torch._errors import InvalidArguments, check_head_counts


def check(q: Any, k: Any, v: Any, mask: Tensor | None) -> None:
    if any(x.layout is not torch.jagged for x in (q, k, v)):
        raise InvalidArguments("an input is nested; expected query, key and value all with layout=torch.jagged")
    if mask is not None:
        raise InvalidArguments("attn_mask is given with nested tensors; expected None")
    forms = [(x.ndim, ragged_axis(x)) for x in (q, k, v)]
    if forms.count(forms[0]) != 3 or not (forms[0] == (4, 2) or (q.ndim >= 3 and ragged_axis(q) == 1)):
        raise InvalidArguments(
            f"query, key and value have shapes {[tuple(x.shape) for x in (q, k, v)]}; "
            "expected (batch, heads, ragged tokens, width) for each"
        )
    # Tensors that were nested one by one have ragged sizes that PyTorch tells apart, so the lengths must be compared.
    axis = ragged_axis(q)
    for name, x in (("value", v),) if has_ragged_tokens(q) else (("value", v), ("query", q)):
        if x.shape[axis] != k.shape[axis] and not torch.compiler.is_compiling() and _spans(x) != _spans(k):
            raise InvalidArguments(f"{name} and key have different offsets or lengths; expected the same")


def _spans(x: Any) -> tuple[list[int], list[int]]:
    return x.offsets().tolist(), (x.offsets().diff() if x.lengths() is None else x.lengths()).tolist()


def has_ragged_tokens(x: Tensor) -> bool:
    """Otherwise the ragged axis is one more batch axis."""
    return ragged_axis(x) == x.ndim - 2


def like(x: Any, values: Tensor) -> Tensor:
    """Other values on the ragged axis of x, so that the two can be added."""
    return jagged_view(values, x.offsets(), x.lengths(), **known_lengths(x))


def attend(q: Any, k: Any, v: Any, enable_gqa: bool, options: dict[str, Any]) -> Tensor:
    """On [B, H, ragged, D], or on [B, ragged, D] for one head."""
    queries, keys, values = (x.transpose(1, 2).values() if x.ndim == 4 else x.values()[:, None] for x in (q, k, v))
    check_head_counts(queries.shape[1], keys.shape[1], enable_gqa)
    if q.lengths() is not None:
        # The gaps between the sequences are computed as queries too, and a NaN there would reach the keys' gradients.
        queries = queries.where(_is_inside(q.offsets(), q.lengths(), len(queries))[:, None, None], 0)
    options |= {"layout": "thd", "cu_seqlens_q": q.offsets(), "cu_seqlens_k": k.offsets(), "kv_lens": k.lengths()}
    out = attention(queries, keys, values, None, False, options)
    return like(q, out).transpose(1, 2) if q.ndim == 4 else like(q, out[:, 0])


def _is_inside(offsets: Tensor, lengths: Tensor, count: int) -> Tensor:
    tokens = torch.arange(count, device=offsets.device)
    sequences = torch.searchsorted(offsets[1:-1], tokens, right=True)
    return tokens < (offsets[:-1] + lengths)[sequences]
