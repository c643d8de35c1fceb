"""Problems made up from their sizes, and the work that a problem holds: for the command line and the benchmarks."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

import fourstroke as fs

Tensor: TypeAlias = NDArray[Any]

DTYPES = ("float32", "bfloat16", "float16")

_POOL_SIZE = 1 << 21
_LINE_BYTES = 64


@functools.cache
def _pool(dtype: str) -> Tensor:
    return np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32).astype(dtype)


def aligned_empty(size: int, dtype: str) -> Tensor:
    """It begins with a cache line, as PyTorch's tensors do."""
    memory = np.empty(size + _LINE_BYTES, dtype)
    return memory[-memory.ctypes.data % _LINE_BYTES // memory.itemsize :][:size]


def normal(shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> Tensor:
    """Standard normal values at the speed of a copy: runs of one pool, from random starts."""
    values = aligned_empty(math.prod(shape), dtype)
    run = 1 << 14
    for begin in range(0, values.size, run):
        part = values[begin : begin + run]
        part[:] = _pool(dtype)[rng.integers(_POOL_SIZE - run) :][: part.size]
    return values.reshape(shape)


def placeholder(shape: tuple[int, ...], dtype: str) -> Tensor:
    element = np.zeros(1, dtype)
    strides = [element.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(element, shape, strides, writeable=False)


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    v_head_dim: int
    dtype: str = "bfloat16"
    layout: str = "bshd"
    v_in_k: bool = False  #: V is the first v_head_dim columns of K, as in absorbed MLA.

    def __post_init__(self) -> None:
        if self.v_in_k and self.v_head_dim > self.head_dim:
            raise ValueError(f"V of width {self.v_head_dim} cannot be a part of K of width {self.head_dim}")
        for name, extents in zip("qkv", self.extents(), strict=True):
            if math.prod(max(extent, 1) for extent in extents) >= 2**60:
                raise ValueError(f"{name} would have shape {list(extents)}; expected fewer than 2^60 elements")

    def extents(self) -> list[tuple[int, ...]]:
        """Those of q, k and v."""

        def arranged(tokens: int, heads: int, width: int) -> tuple[int, ...]:
            if self.layout == "thd":
                return (self.batch * tokens, heads, width)
            return (self.batch, heads, tokens, width) if self.layout == "bhsd" else (self.batch, tokens, heads, width)

        return [
            arranged(self.q_len, self.heads, self.head_dim),
            arranged(self.kv_len, self.kv_heads, self.head_dim),
            arranged(self.kv_len, self.kv_heads, self.v_head_dim),
        ]

    def layout_options(self) -> dict[str, Any]:
        """What attention() has to know to find the sequences."""
        if self.layout != "thd":
            return {"layout": self.layout}
        starts = np.arange(self.batch + 1)
        return {"layout": "thd", "cu_seqlens_q": starts * self.q_len, "cu_seqlens_k": starts * self.kv_len}

    def random(self, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        rng = np.random.default_rng(seed)
        q_extents, k_extents, v_extents = self.extents()
        q, k = normal(q_extents, self.dtype, rng), normal(k_extents, self.dtype, rng)
        return q, k, k[..., : self.v_head_dim] if self.v_in_k else normal(v_extents, self.dtype, rng)

    def placeholders(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v with true strides but no memory behind them: for plan() alone. Never read or print them."""
        q, k, v = (placeholder(extents, self.dtype) for extents in self.extents())
        return q, k, k[..., : self.v_head_dim] if self.v_in_k else v


def has_indices_by_head(options: Mapping[str, Any]) -> bool:
    """Whether `indices` has an axis for the KV heads."""
    return np.ndim(options.get("indices", ())) == (3 if options.get("layout") == "thd" else 4)


def visible_flops(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> float:
    """The work of the visible query-key pairs. Where every score is 0, a row's lse is the log of their number."""
    counting = {name: value for name, value in options.items() if name not in ("alibi_slopes", "sinks", "backend")}
    if "mask" in options and options["mask"].dtype != bool:
        counting["mask"] = options["mask"] != -np.inf
    head_axis = 1 if options.get("layout") == "bhsd" else -2
    heads = q.shape[head_axis]
    kv_heads = k.shape[head_axis] if has_indices_by_head(options) else 1
    counted_heads = heads if "mask" in options or "block_mask" in options else kv_heads

    def zeros(like: Tensor, heads: int) -> Tensor:
        extents = [*like.shape[:-1], 1]
        extents[head_axis] = heads
        return np.broadcast_to(np.float32(0), extents)

    keys = zeros(k, kv_heads)
    _, lse = fs.attention(zeros(q, counted_heads), keys, keys, return_lse=True, **counting)
    pairs = float(np.exp(lse, dtype=np.float64).round().sum()) * heads / max(counted_heads, 1)
    return float(2 * pairs * (q.shape[-1] + v.shape[-1]))
