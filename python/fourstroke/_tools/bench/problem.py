"""A dense problem with its data, as we and the peers see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fourstroke._tools.accuracy import Sample, as_bshd
from fourstroke._tools.bench.trial import Call
from fourstroke._tools.workload import Shape, Tensor, aligned_empty

_MOST_DECODE_TOKENS = 8
_MOST_HELD_SCORES = 1 << 27


def aligned_copy(tensor: Tensor) -> Tensor:
    copy = aligned_empty(tensor.size, tensor.dtype.name).reshape(tensor.shape)
    copy[...] = tensor
    return copy


class Problem:
    def __init__(
        self,
        shape: Shape,
        causal: bool = False,
        window: int | None = None,
        mask: Tensor | None = None,
        kv_lens: Tensor | None = None,
    ) -> None:
        """A window counts the query's own position, and implies `causal`. A mask is boolean, [Sq, Sk]."""
        self.shape, self.causal, self.window = shape, causal or window is not None, window
        self.mask, self.ragged = mask, kv_lens is not None
        self.kv_lens = np.array([shape.kv_len]) if kv_lens is None else kv_lens
        self.options: dict[str, Any] = {"layout": shape.layout, "causal": self.causal}
        extras = {"window": (window - 1, 0) if window else None, "mask": mask, "kv_lens": kv_lens}
        self.options |= {name: value for name, value in extras.items() if value is not None}
        #: Every query sees every key; or the keys up to its own index, which is what the peers mean by causal.
        self.full = not self.causal and mask is None and not self.ragged
        self.triangular = causal and not window and mask is None and shape.q_len == shape.kv_len
        self.q, self.k, self.v = shape.random()
        self.sample = Sample(self.q, self.k, self.v, self.options)
        self.cold = shape.q_len <= _MOST_DECODE_TOKENS  #: Each call finds K and V in memory, not in a CPU's caches.
        self.group = shape.heads // shape.kv_heads

    def _key_ranges(self) -> tuple[Tensor, Tensor]:
        """[B or 1, Sq]: for each query, its first visible key and the one after its last."""
        behind = np.arange(self.shape.q_len)[::-1] if self.causal else np.zeros(self.shape.q_len, int)
        ends = self.kv_lens[:, None] - behind
        return np.maximum(ends - (self.window or self.shape.kv_len), 0), ends

    def flops(self) -> float:
        shape = self.shape
        begins, ends = self._key_ranges()
        pairs = np.sum(ends - begins if self.mask is None else self.visible()) / len(self.kv_lens)
        return 2.0 * shape.batch * shape.heads * float(pairs) * (shape.head_dim + shape.v_head_dim)

    def has_room_for_scores(self) -> bool:
        """For a peer that holds them all in memory."""
        shape = self.shape
        return shape.batch * shape.heads * shape.q_len * shape.kv_len <= _MOST_HELD_SCORES

    def kv_bytes(self) -> float:
        begins, ends = self._key_ranges()
        keys = float(np.mean(ends[:, -1] - begins[:, 0]))
        return sum(cache.nbytes for cache in self.caches()) * keys / self.shape.kv_len

    def visible(self, folded: bool = False) -> Tensor:
        """[B or 1, 1, Sq, Sk], or for the rows of folded_q()."""
        begins, ends = self._key_ranges()
        keys = np.arange(self.shape.kv_len)
        visible = (begins[..., None] <= keys) & (keys < ends[..., None]) & (True if self.mask is None else self.mask)
        return np.tile(visible[:, None], (self.group if folded else 1, 1))

    def caches(self, layout: str | None = None) -> list[Tensor]:
        """[k, v], or [k] where V is a part of K; contiguous in `layout`."""
        return [self.arranged(cache, layout) for cache in ((self.k,) if self.shape.v_in_k else (self.k, self.v))]

    def arranged(self, tensor: Tensor, layout: str | None) -> Tensor:
        return tensor if layout in (None, self.shape.layout) else aligned_copy(tensor.swapaxes(1, 2))

    def folded_q(self) -> Tensor:
        """[B, Hkv, group * Sq, D]: the heads of a group as more queries, so that K and V are read once for all."""
        shape = self.shape
        return self.arranged(self.q, "bhsd").reshape(shape.batch, shape.kv_heads, -1, shape.head_dim)

    def unfolded(self, out: Tensor) -> Tensor:
        """Any result whose elements are in the order of bhsd, as bshd."""
        shape = self.shape
        return as_bshd(out.reshape(shape.batch, shape.heads, shape.q_len, -1), "bhsd")[..., : shape.v_head_dim]


@dataclass(frozen=True)
class Form:
    """One way for a peer to compute a problem. Whatever it needs rearranged is rearranged off the clock."""

    caches: list[Tensor]
    bind: Callable[..., Call]  #: From the caches, or stand-ins for them, to a call.
    as_bshd: Callable[[Any], Tensor]  #: From what the call returns.
    own_threads: bool = False
