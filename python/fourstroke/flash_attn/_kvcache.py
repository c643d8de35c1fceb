"""Attention over a cache that the caller owns."""

from typing import Any

import torch
from torch import Tensor

from fourstroke._attention import attention
from fourstroke._options import Options
from fourstroke.flash_attn._conventions import Window, check_heads, flash_lse, refuse_backward, score_options
from fourstroke.flash_attn._rotation import per_sequence, rotate
from fourstroke.torch._errors import check_one_type


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v, if given, into the caches at cache_seqlens; then attends from q [B, Sq, Hq, D] to all keys.

    The caller advances cache_seqlens. The planner chooses its own splits, whatever num_splits is.

    Raises:
        ValueError, TypeError: On bad input, with the caches unchanged.
    """
    if q.ndim != 4:
        raise ValueError(f"q has shape {list(q.shape)}; expected [B, Sq, Hq, D]")
    check_heads(q, k_cache)
    check_one_type(q, k_cache, v_cache)
    if (k is None) != (v is None):
        raise ValueError("only one of k and v is given; expected both or neither")
    if (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("only one of rotary_cos and rotary_sin is given; expected both or neither")
    if rotary_cos is not None and k is None:
        raise ValueError("rotary_cos is given without k and v; rotation applies only to a call that appends")
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx and block_table are both given; expected at most one")
        # Each row of the cache is then a page that holds a whole sequence.
        block_table = per_sequence("cache_batch_idx", cache_batch_idx, len(q), q.device)[:, None]
    elif block_table is None:  # A cache may have rows to spare.
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]

    inputs = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes
    lengths = None if cache_seqlens is None else per_sequence("cache_seqlens", cache_seqlens, len(q), q.device)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"kv_lens": lengths, "kv_starts": cache_leftpad, "block_table": block_table}
    with torch.no_grad():
        if k is not None and v is not None:
            positions = _reserve(q, k_cache, v_cache, k, v, options)
            if rotary_cos is not None and rotary_sin is not None and lengths is not None:
                steps = torch.arange(q.shape[1] if causal or options["window"] else 1, device=q.device)
                q = rotate(q, rotary_cos, rotary_sin, lengths[:, None] + steps, rotary_interleaved)
                k = rotate(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
            slots = _slots(positions, block_table, page_size=k_cache.shape[1])
            k_cache[slots] = k
            v_cache[slots] = v
        out, lse = attention(q, k_cache, v_cache, return_lse=True, **options)
    out, lse = refuse_backward("flash_attn_with_kvcache", (out, lse), inputs)
    return (out, flash_lse(lse)) if return_softmax_lse else out


def _reserve(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Checks the whole call, lengthens options["kv_lens"] by the new tokens, and returns their positions [B, new]."""
    lengths = options["kv_lens"]
    if lengths is None:
        raise ValueError("k and v are given without cache_seqlens, which says where they go")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if (new.dtype, new.device) != (cache.dtype, cache.device):
            raise TypeError(
                f"{name} is {new.dtype} on {new.device}; its cache is {cache.dtype} on {cache.device}: "
                f"use {name}.to({name}_cache)"
            )
        if new.ndim != 4 or new.shape != (len(q), *k.shape[1:2], *cache.shape[2:]):
            raise ValueError(
                f"{name} has shape {list(new.shape)}; expected [B, new, Hkv, D] "
                f"to match q {list(q.shape)}, k {list(k.shape)} and {name}_cache {list(cache.shape)}"
            )
    # A call without queries computes nothing, but checks every option; on the CPU, also each length and page id.
    for valid in (lengths, lengths + k.shape[1]):
        options["kv_lens"] = valid
        try:
            attention(q[:, :0], k_cache, v_cache, **options)
        except ValueError as error:
            error.add_note(
                "Here kv_lens is cache_seqlens plus the new tokens, kv_starts is cache_leftpad, "
                "and cache_batch_idx is a block_table."
            )
            raise
    positions: Tensor = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
    return positions


def _slots(positions: Tensor, block_table: Tensor | None, page_size: int) -> tuple[Tensor, Tensor]:
    """Indices into the first two axes of a cache."""
    if block_table is None:
        return torch.arange(len(positions), device=positions.device)[:, None], positions
    return block_table.gather(1, positions // page_size).long(), positions % page_size
