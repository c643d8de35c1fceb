"""PyTorch's varlen_attn in terms of attention()."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fourstroke.torch._autograd import attention
from fourstroke.torch._errors import InvalidArguments, check_head_counts, check_one_type


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """torch.nn.attention.varlen.varlen_attn: attention within each sequence of query [Tq, Hq, D] and key [Tk, Hkv, D].

    Args:
        cu_seq_q, cu_seq_k: [B + 1]; where each sequence starts.
        max_q, max_k, num_splits: Not needed.
        return_aux: With AuxRequest(lse=True), also returns the lse [Hq, Tq].
        window_size: (left, right), ends included; -1 for an open side. (-1, 0) is causal. The last query of a sequence
            lines up with its last key.
        seqused_k: [B]; how many of each sequence's keys are valid.
        block_table: [B, pages]; key and value are then [pages, page, Hkv, D], and there is no gradient.

    Raises:
        ValueError, TypeError: On bad input.
    """
    if not all(isinstance(x, Tensor) for x in (query, key, value)):
        raise TypeError("query, key or value is not a tensor; expected tensors, or call fourstroke.attention")
    if query.ndim != 3 or key.ndim != (3 if block_table is None else 4):
        raise InvalidArguments(
            f"query and key have shapes {tuple(query.shape)} and {tuple(key.shape)}; "
            "expected (tokens, heads, width), or (pages, page, heads, width) for key with a block_table"
        )
    check_one_type(query, key, value)
    check_head_counts(query.shape[1], key.shape[-2], enable_gqa)
    options = packed_options(cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table)
    return attention(query, key, value, None, return_aux is not None and return_aux.lse, options)


def packed_options(
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    scale: float | None,
    window_size: Sequence[int | None],
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
) -> dict[str, Any]:
    if len(window_size) != 2:
        raise InvalidArguments(f"window_size is {window_size}; expected (left, right), with -1 for an open side")
    left, right = (None if side is None or side < 0 else side for side in window_size)
    causal = left is None and right == 0
    return {
        "layout": "thd",
        "cu_seqlens_q": cu_seq_q,
        "cu_seqlens_k": cu_seq_k if block_table is None or seqused_k is None else None,
        "scale": scale,
        "causal": causal,
        "window": None if causal or (left is None and right is None) else (left, right),
        "kv_lens": seqused_k,
        "block_table": block_table,
    }
