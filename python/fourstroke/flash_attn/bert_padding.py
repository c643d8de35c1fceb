"""Between padded batches and the packed tokens that the variable-length functions take."""

import torch
from torch import Tensor

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of input that indices names."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """first_axis_dim rows of zeros, with values in those that indices names."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of hidden_states [B, S, ...] that either mask [B, S] marks.

    Returns:
        The tokens [T, ...]; their indices among the B * S; cu_seqlens; the greatest length; and each sequence's
        count of tokens in attention_mask alone.
    """
    for name, mask in (("attention_mask", attention_mask), ("unused_mask", unused_mask)):
        if mask is not None and mask.shape != hidden_states.shape[:2]:
            raise ValueError(f"{name} has shape {list(mask.shape)}; expected {list(hidden_states.shape[:2])}")
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    lengths = torch.nn.functional.pad(kept.sum(1), (1, 0))
    return (
        hidden_states[kept],
        kept.flatten().nonzero()[:, 0],
        lengths.cumsum(0, dtype=torch.int32),
        int(lengths.max()),
        used.sum(1, dtype=torch.int32),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes unpad_input: [T, ...] becomes [batch, seqlen, ...], with zeros for padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *hidden_states.shape[1:])
