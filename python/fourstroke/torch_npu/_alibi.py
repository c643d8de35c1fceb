"""Compressed ALiBi: a pse that holds only the last 1024 rows of the bias of causal self-attention."""

import math
from typing import Any

import torch
from torch import Tensor

from fourstroke.torch_npu import _call
from fourstroke.torch_npu._lengths import token_places

ROWS = 1024


def attend_with_alibi(
    q: Tensor, k: Tensor, v: Tensor, last_row: Tensor, lengths: list[int], options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Causal attention in which a key at distance d gets the bias last_row[..., -1 - d], in linear memory.

    Such a bias is constant along each diagonal, so a view of the row could be the mask, with a stride of -1 from one
    query to the next. Tensors have no negative strides. So the queries go in reverse order, and the stride is 1.
    """
    longest = last_row.shape[-1]
    if q.ndim == 4:
        lengths = [longest]
    skipped = torch.tensor([longest - length for length in lengths], device=q.device)
    # Beyond the row's end lie the keys that come after the query.
    columns = (skipped[:, None, None] + torch.arange(2 * longest, device=q.device)).clamp(max=longest)
    diagonals = torch.nn.functional.pad(last_row, (0, 1), value=-math.inf).take_along_dim(columns, -1)
    mask = diagonals.unfold(-1, longest, 1)[:, :, :longest]

    begin, length, index = token_places(lengths, q.shape[-3], q.device)
    reverse = begin + length - 1 - index
    out, lse = _call.attend(q.index_select(-3, reverse), k, v, mask=mask, return_lse=True, **options)
    return out.index_select(-3, reverse), lse.index_select(-1, reverse)
