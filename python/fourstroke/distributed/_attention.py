"""Ring attention: queries stay where they are, while keys and values visit every rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from fourstroke import _core
from fourstroke._attention import attention, merge
from fourstroke._options import Options
from fourstroke.distributed._ring import Ring
from fourstroke.distributed._shards import chunks_of

KEYS_CHANNEL, GRADIENTS_CHANNEL = 0, 1


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    zigzag: bool = True,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """This rank's shard of attention over the whole sequence, from its shards of q, k and v. Differentiable.

    Every rank of the group must make the call, and its backward pass, with the same shapes and options.

    Args:
        group: By default, all ranks. Its timeout bounds every wait.
        zigzag: The shards are those of shard(); if False, rank r holds the r-th run of tokens.
        layout, scale, causal, window, softcap, alibi_slopes, return_lse: As for fourstroke.attention, with positions
            counted in the whole sequence.

    Raises:
        ValueError, TypeError: On every rank, if the input of any is bad.
        RuntimeError: If another rank dies, or is silent for longer than the timeout.
    """
    ring = Ring(group)
    options: Options = {"scale": scale, "causal": causal, "window": window, "softcap": softcap}
    tensors = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes}
    ring.check_agreement({"zigzag": zigzag, "layout": layout, **options, **{n: _kind(x) for n, x in tensors.items()}})
    options["alibi_slopes"] = alibi_slopes

    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout is {layout!r}; expected 'bshd' or 'bhsd'")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.ndim != 4:
            raise TypeError(f"{name} is {_kind(x)}; expected a PyTorch tensor with 4 axes")
    if layout == "bhsd":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    _check(q, k, v, zigzag, options)
    out, lse = _RingAttention.apply(q, k, v, _Schedule(ring, zigzag, q.shape[1], options))
    if layout == "bhsd":
        out = out.transpose(1, 2)
    return (out, lse) if return_lse else out


def _kind(x: object) -> str:
    if not isinstance(x, Tensor):
        return f"of type {type(x).__name__}"
    trained = " with a gradient" if x.requires_grad and torch.is_grad_enabled() else ""
    return f"{x.dtype} {list(x.shape)} ({x.device.type}){trained}"


def _check(q: Tensor, k: Tensor, v: Tensor, zigzag: bool, options: Options) -> None:
    """Finds bad input before any transfer is under way."""
    if q.shape[1] != k.shape[1]:
        raise ValueError(f"q has {q.shape[1]} tokens and k has {k.shape[1]}; expected shards of one sequence")
    if zigzag and q.shape[1] % 2:
        raise ValueError(f"the shards have {q.shape[1]} tokens; expected an even number, or zigzag=False")
    attention(q.detach()[:, :0], k.detach(), v.detach(), **options)


@dataclass(frozen=True)
class _Schedule:
    ring: Ring
    zigzag: bool
    tokens: int
    options: Options

    def blocks(self, owner: int) -> Iterator[tuple[slice, slice, Options]]:
        """(queries, keys, options) for each chunk of this rank and chunk of `owner` that it can see."""
        own, visiting = (chunks_of(rank, self.ring.size, self.zigzag) for rank in (self.ring.rank, owner))
        size = self.tokens // len(own)
        left, right = (math.inf if side is None else side for side in self.options["window"] or (None, None))
        if self.options["causal"]:
            right = 0
        for (row, q_chunk), (column, k_chunk) in product(enumerate(own), enumerate(visiting)):
            offset = (q_chunk - k_chunk) * size
            if -right - size < offset < left + size:
                queries, keys = (slice(index * size, (index + 1) * size) for index in (row, column))
                yield queries, keys, self.options | {"q_offset": offset}


def _sums(*likes: Tensor) -> list[Tensor]:
    """Sums run in float32, so that the error does not grow with the number of ranks."""
    return [x.new_zeros(x.shape, dtype=torch.float32) for x in likes]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, schedule: _Schedule) -> tuple[Tensor, Tensor]:
        batch, tokens, heads, _ = q.shape
        out = q.new_zeros(batch, tokens, heads, v.shape[3], dtype=torch.float32)
        lse = out.new_full((batch, heads, tokens), -math.inf)
        for owner, (keys, values) in schedule.ring.circulate((k, v), KEYS_CHANNEL):
            for rows, columns, options in schedule.blocks(owner):
                part, part_lse = attention(q[:, rows], keys[:, columns], values[:, columns], return_lse=True, **options)
                out[:, rows], lse[..., rows] = merge((out[:, rows], part.float()), (lse[..., rows], part_lse))
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.schedule = schedule
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """The gradients of a rank's keys follow one step behind those keys, and end the lap at their owner."""
        q, k, v, out, lse = ctx.saved_tensors
        ring: Ring = ctx.schedule.ring
        (dq,) = _sums(q)
        earlier = None
        for owner, (keys, values) in ring.circulate((k, v), KEYS_CHANNEL):
            dk, dv = _sums(k, v)
            for rows, columns, options in ctx.schedule.blocks(owner):
                # With the out and lse of the whole sequence, a block's gradients are its exact share.
                operands = q[:, rows], keys[:, columns], values[:, columns]
                results = out[:, rows], lse[..., rows], d_out[:, rows], d_lse[..., rows]
                shares = _core.attention_backward(*operands, *results, False, options)
                for total, share in zip((dq[:, rows], dk[:, columns], dv[:, columns]), shares[:3], strict=True):
                    total += share
            if earlier is not None:
                for total, share in zip((dk, dv), earlier(), strict=True):
                    total += share
            earlier = ring.pass_on((dk, dv), GRADIENTS_CHANNEL)
        assert earlier is not None
        dk, dv = earlier()
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None
