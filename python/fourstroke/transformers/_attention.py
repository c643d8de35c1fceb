"""The attention function that transformers calls."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fourstroke._quantized import Quantized
from fourstroke.torch._autograd import attention, autocast, needs_gradient
from fourstroke.transformers import _models, _packing
from fourstroke.transformers._keywords import refuse_unknown, score_options
from fourstroke.transformers._mask import Rules, options_of


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Quantized,
    value: Tensor | Quantized,
    attention_mask: Tensor | Rules | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D], and gives [B, S, H, Dv] and no attention weights."""
    refuse_unknown(module, others)
    if torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu"):
        query, key, value = (autocast(x) if isinstance(x, Tensor) else x for x in (query, key, value))  # type: ignore[assignment]
    q, k, v = query.transpose(1, 2), _tokens_first(key), _tokens_first(value)
    batch, keys = k.shape[:2]
    if q.shape[0] != batch:  # learned queries, which the batch shares
        q = q.expand(batch, -1, -1, -1)

    # A mask is the whole truth: parts of it may be bidirectional, or outside the window.
    if attention_mask is None:
        options = _rules_without_mask(module, is_causal, sliding_window)
    else:
        options = options_of(attention_mask, (batch, 1, q.shape[1], keys))
    offsets = None
    if (row_offsets := options.pop("row_offsets", None)) is not None:
        offsets = row_offsets, row_offsets
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k is given; expected both or neither")
        if _packing.are_meant_for(module, q, k, (cu_seq_lens_q, cu_seq_lens_k)):
            offsets = _packing.by_row(cu_seq_lens_q, q, row_offsets), _packing.by_row(cu_seq_lens_k, k, row_offsets)
    if attention_mask is None and offsets is None and options["causal"] and q.shape[1] > 1:
        options["q_offset"] = 0  # Any further keys are the empty slots of a static cache.
    options |= score_options(dropout, scaling, softcap, s_aux)

    if position_bias is not None:
        _add_mask(options, position_bias)
    if indices is not None:
        indices = indices.masked_fill(indices >= keys, -1)  # To transformers, these too are unused.
        if indices.ndim == 3 and not needs_gradient(q, k, v, options):
            options["indices"] = indices
        else:
            _add_mask(options, _selected(indices, keys))
    quantized = isinstance(k, Quantized) or isinstance(v, Quantized)
    if offsets is not None:
        # These options count keys from the start of the row, and the packed layout from that of the document.
        by_position = any(options.get(name) is not None for name in ("mask", "indices", "chunk", "kv_lens"))
        if not by_position and not quantized and sinks is None:
            return _packing.attend_by_row(q, k, v, *offsets, options), None
        q_documents, k_documents = _packing.documents(offsets[0], q.shape[1]), _packing.documents(offsets[1], keys)
        _add_mask(options, q_documents[:, None, :, None] == k_documents[:, None, None, :])
    attend = _attend_outside_the_graph if quantized and torch.compiler.is_compiling() else attention
    if sinks is None:
        return attend(q, k, v, None, False, options), None
    if sinks.ndim != 4 or sinks.shape[-1] != 1:
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}; expected [B, H, Sq, 1], or s_aux with one for a head")
    out, lse = attend(q, k, v, None, True, options)
    share_of_the_keys = torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)
    return (out * share_of_the_keys).to(out.dtype), None


_attend_outside_the_graph = torch.compiler.disable(attention)  # type: ignore[no-untyped-call]


def _tokens_first(x: Tensor | Quantized) -> Any:
    if isinstance(x, Tensor):
        return x.transpose(1, 2)
    return _transpose_quantized(x)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _transpose_quantized(x: Quantized) -> Quantized:
    scales = None if x.scales is None else x.scales.transpose(1, 2)
    return dataclasses.replace(x, data=x.data.transpose(1, 2), scales=scales, layout="bshd")


def _rules_without_mask(layer: torch.nn.Module, causal: bool | None, size: int | tuple[int, int] | None) -> Any:
    """Eager attention reads none of these flags and sdpa only is_causal, so in a model the others may be untrue."""
    if causal is None:
        causal = getattr(layer, "is_causal", False)
    if _models.is_built_in(layer):
        return {"causal": bool(causal) and _models.defaults_to_sdpa(getattr(layer, "config", None))}
    rules: dict[str, Any] = {"causal": causal}
    if isinstance(size, tuple):
        rules["window"] = tuple(None if side < 0 else side for side in size)
    elif size is not None:
        rules["window"] = size - 1, size - 1  # The size counts the query.
    return rules


def _add_mask(options: dict[str, Any], new: Tensor) -> None:
    """Joins two masks, each boolean or additive."""
    old = options.get("mask")
    if old is None:
        options["mask"] = new
    elif old.dtype is torch.bool:
        options["mask"] = old & new if new.dtype is torch.bool else torch.where(old, new, -torch.inf)
    else:
        options["mask"] = torch.where(new, old, -torch.inf) if new.dtype is torch.bool else old + new


def _selected(indices: Tensor, keys: int) -> Tensor:
    """The boolean mask of [B, Sq, n] or [B, H, Sq, n] indices."""
    columns = indices.long().masked_fill(indices < 0, keys)
    mask = columns.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool).scatter_(-1, columns, True)
    return mask[:, None, :, :keys] if indices.ndim == 3 else mask[..., :keys]
