"""How far a result is from float64, judged on a sample of its rows so that the check costs less than the work."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import fourstroke as fs
from fourstroke._tools.workload import Tensor, has_indices_by_head

_FLOAT32_TOLERANCE = 5e-6
_ROWS = (8, 64)
_ELEMENTS_TO_READ = 50_000_000  # about a third of a second of the reference
_PLAIN_OPTIONS = ("scale", "causal", "window", "keep_first", "chunk", "softcap", "block_size")


def relative_error(values: Tensor, exact: Tensor) -> float:
    """Relative L2 error. A NaN or an infinity counts as right exactly where `exact` has it too."""
    values = values.astype(np.float64)
    with np.errstate(invalid="ignore"):
        differences = np.where((values == exact) | (np.isnan(values) & np.isnan(exact)), 0, values - exact)
    return float(np.linalg.norm(differences) / (np.linalg.norm(exact[np.isfinite(exact)]) or 1))


def tolerance(exact: Tensor, dtype: np.dtype[Any]) -> float:
    """What Fourstroke promises on normal random data: for 16-bit types, twice the error of rounding `exact`."""
    rounding = relative_error(exact.astype(dtype), exact) if dtype.itemsize == 2 else 0
    return max(2 * rounding, _FLOAT32_TOLERANCE)


def as_bshd(tensor: Tensor, layout: str) -> Tensor:
    """A view. Packed sequences come as a batch of one."""
    return tensor.swapaxes(1, 2) if layout == "bhsd" else tensor[None] if tensor.ndim == 3 else tensor


class Sample:
    """Some rows of attention(q, k, v, **options) in float64. The call has to be valid."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> None:
        problem = _Rows(q, k, v, options)
        total = problem.q_starts[-1] - problem.q_starts[0]
        heads = problem.q.shape[2]
        affordable = _ELEMENTS_TO_READ // max(problem.capacity * (q.shape[-1] + v.shape[-1]), 1)
        count = min(int(np.clip(affordable, *_ROWS)), total * heads)
        tokens, self._heads = np.divmod(np.random.default_rng(0).choice(total * heads, count, replace=False), heads)
        self._tokens = tokens + problem.q_starts[0]
        rows = [problem.exact(token, head) for token, head in zip(self._tokens, self._heads, strict=True)]
        self._exact = np.reshape(rows, (count, v.shape[-1]))
        self.rows = count
        self.tolerance = tolerance(self._exact, q.dtype)

    def error(self, out: Tensor, layout: str) -> float:
        out = as_bshd(out, layout)
        batches, tokens = np.divmod(self._tokens, max(out.shape[1], 1))
        return relative_error(out[batches, tokens, self._heads], self._exact)


class _Rows:
    """Restates one row of a call as a call of its own: one query, one head, and its sequence's keys in order."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> None:
        self.options = options
        self.packed = options.get("layout") == "thd"
        self.q, self.k, self.v = (as_bshd(tensor, options.get("layout", "bshd")) for tensor in (q, k, v))
        self.q_starts = np.asarray(options.get("cu_seqlens_q", np.arange(len(self.q) + 1) * self.q.shape[1]), np.int64)
        self.group = self.q.shape[2] // self.k.shape[2]
        self.batch = len(self.q_starts) - 1
        self.capacity = self.k.shape[1] * (options["block_table"].shape[1] if "block_table" in options else 1)
        stored = np.diff(options["cu_seqlens_k"]) if "cu_seqlens_k" in options else self.capacity
        self.kv_lens = np.broadcast_to(options.get("kv_lens", stored), self.batch)

    def exact(self, token: int, head: int) -> Tensor:
        """Tokens are counted through all sequences."""
        sequence = int(np.searchsorted(self.q_starts, token, "right")) - 1
        q = self.q[(*divmod(token, self.q.shape[1]), head)]
        kv_head = head // self.group
        k, v = (
            self._keys(cache[:, :, kv_head], sequence).astype(np.float64)[None, :, None] for cache in (self.k, self.v)
        )
        options = self._row_options(sequence, token, head)
        row: Tensor = fs.attention(q.astype(np.float64)[None, None, None], k, v, backend="reference", **options)
        return row.ravel()

    def _keys(self, cache: Tensor, sequence: int) -> Tensor:
        length = self.kv_lens[sequence]
        if "block_table" in self.options:
            pages = self.options["block_table"][sequence, : -(-length // cache.shape[1])]
            # The ids of pages before kv_starts may be anything.
            return np.reshape(cache[np.clip(pages, 0, len(cache) - 1)], (-1, cache.shape[2]))[:length]
        return cache[0, self.options["cu_seqlens_k"][sequence] :][:length] if self.packed else cache[sequence, :length]

    def _row_options(self, sequence: int, token: int, head: int) -> dict[str, Any]:
        given = self.options
        query, length = token - self.q_starts[sequence], self.kv_lens[sequence]
        options = {name: given[name] for name in _PLAIN_OPTIONS if name in given}
        default_offset = length - (self.q_starts[sequence + 1] - self.q_starts[sequence])
        options["q_offset"] = int(_pick(given.get("q_offset", default_offset), sequence)) + int(query)
        for name, place in (("kv_starts", [sequence]), ("sinks", [head]), ("alibi_slopes", [sequence, head])):
            if name in given:
                options[name] = _pick(given[name], *place)[None]
        if "mask" in given:
            options["mask"] = _pick(given["mask"], sequence, head, query, slice(length))
        if "block_mask" in given:
            rows, keys = given["block_size"]
            options["block_mask"] = _pick(given["block_mask"], sequence, head, query // rows, slice(-(-length // keys)))
        if "indices" in given:
            kv_head = [head // self.group] if has_indices_by_head(given) else []
            place = [*kv_head, token] if self.packed else [sequence, *kv_head, query]
            chosen = _pick(given["indices"], *place, slice(None))
            options["indices"] = np.where(chosen < length, chosen, -1)[None, None]
        return options


def _pick(table: Any, *place: Any) -> Tensor:
    """table[place], for a table that broadcasts."""
    table = np.asarray(table)
    table = table.reshape((1,) * (len(place) - table.ndim) + table.shape)
    index = (
        0 if extent == 1 and not isinstance(at, slice) else at for at, extent in zip(place, table.shape, strict=True)
    )
    return np.asarray(table[tuple(index)])
