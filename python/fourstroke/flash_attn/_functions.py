"""The plain, packed and variable-length functions.

`deterministic` and `max_seqlen` change nothing: gradients always repeat bit for bit, and the offsets hold the lengths.
"""

from typing import Any

import torch
from torch import Tensor

from fourstroke._attention import attention
from fourstroke._options import Options
from fourstroke.flash_attn._conventions import Window, check_heads, flash_lse, refuse_backward, score_options
from fourstroke.torch._errors import check_one_type


def attend(qkv: tuple[Tensor, ...], dropout_p: float, return_attn_probs: bool, options: Options) -> Any:
    q, k, v = qkv
    check_heads(q, k)
    check_one_type(q, k, v)
    options["dropout_p"] = dropout_p
    if options.get("block_table") is not None:
        with torch.no_grad():
            results = attention(q, k, v, return_lse=True, **options)
        out, lse = refuse_backward("a call with block_table", results, (*qkv, options["alibi_slopes"]))
    elif return_attn_probs:
        out, lse = attention(q, k, v, return_lse=True, **options)
    else:
        return attention(q, k, v, **options)
    return (out, flash_lse(lse), out.new_empty(0)) if return_attn_probs else out


def unpack(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """Views of the tensors that `name` spells out, one a letter."""
    if packed.ndim != rank or packed.shape[-3] != len(name):
        tokens = "B, S" if rank == 5 else "T"
        raise ValueError(f"{name} has shape {list(packed.shape)}; expected [{tokens}, {len(name)}, H, D]")
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D].

    With return_attn_probs, gives (out, lse [B, Hq, Sq], an empty tensor): the probabilities are never held.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend((q, k, v), dropout_p, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func on qkv [B, S, 3, H, D]."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(unpack("qkv", qkv, 5), dropout_p, return_attn_probs, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func on kv [B, Sk, 2, Hkv, D]."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend((q, *unpack("kv", kv, 5)), dropout_p, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within each sequence of q [Tq, Hq, D] and k, v [Tk, Hkv, D]. The lse is [Hq, Tq].

    With block_table, k and v are [pages, page, Hkv, D], and there is no gradient.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"layout": "thd", "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "block_table": block_table}
    return attend((q, k, v), dropout_p, return_attn_probs, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func on qkv [T, 3, H, D]."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"layout": "thd", "cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    return attend(unpack("qkv", qkv, 4), dropout_p, return_attn_probs, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func on kv [Tk, 2, Hkv, D]."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"layout": "thd", "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return attend((q, *unpack("kv", kv, 4)), dropout_p, return_attn_probs, options)
