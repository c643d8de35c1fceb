"""Batches whose tokens lie in one row: those of unpad() and of continuous batching.

A model hands unknown keywords down to its attention function. One of them carries the object that knows the batch.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fourstroke.torch._autograd import autocast
from fourstroke.transformers._keywords import refuse_unknown, score_options

KEYWORD = "fourstroke_batch"


class Batch(Protocol):
    def attend(self, layer: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Any, keywords: Any) -> Tensor:
        """From [1, H, T, D] to [1, T, H, Dv]. It removes those of the layer's `keywords` that it accounts for."""


def with_batches(attention_forward: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*arguments: Any, **keywords: Any) -> Any:
        batch = keywords.pop(KEYWORD, None)
        return attention_forward(*arguments, **keywords) if batch is None else _attend(batch, *arguments, **keywords)

    return forward


def _attend(
    batch: Batch,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    options = score_options(dropout, scaling, softcap, s_aux)
    others["attention_mask"] = attention_mask
    out = batch.attend(module, autocast(query), key, value, options, others)
    refuse_unknown(module, others)
    return out, None


def tokens_first(*tensors: Tensor) -> list[Tensor]:
    """[1, H, T, D] as [T, H, D]."""
    return [x.squeeze(0).transpose(0, 1) for x in tensors]
