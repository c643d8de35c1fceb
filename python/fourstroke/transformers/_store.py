"""The keys or the values of one layer, in memory that has room for more."""

import contextlib
import math
import mmap
from typing import Any

import torch
from torch import Tensor

from fourstroke._options import Format
from fourstroke._quantized import Quantized, Role, quantize

#: The address space that a store takes for tokens that may never come.
_RESERVED_BYTES = 64 << 20
_MX_GROUP = 32


class Store:
    """Holds tokens `start` to `stop` of arrays [B, H, capacity, width]: the values, or their codes and scales.

    Args:
        expected: How many tokens to keep room for.
        bounded: Whether old tokens are dropped, so that the arrays should stay at that size.
    """

    def __init__(self, role: Role, format: Format | None, expected: int, bounded: bool) -> None:
        self.role, self.format, self.expected, self.bounded = role, format, expected, bounded
        #: The tokens that share an entry of the last array. `start` is a multiple of it.
        self.group = _MX_GROUP if (role, format) == ("v", "mxfp8") else 1
        self.arrays: list[Tensor] = []
        self.start = self.stop = 0
        self.head_dim, self.dtype = 0, torch.float32

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts(self.start, self.stop))

    def append(self, states: Tensor) -> None:
        if self.format is None:
            self._write([states], self.stop)
        else:
            self._append_quantized(states, self.format)

    def last(self, count: int) -> Tensor | Quantized:
        """A view of the newest tokens."""
        if self.format is None:
            return self.arrays[0].narrow(-2, self.stop - count, count)
        tokens: Quantized = self._quantized(count, self.format)
        return tokens

    def floats(self, count: int) -> Tensor:
        """The newest tokens, dequantized if need be."""
        tokens = self.last(count)
        result: Tensor = tokens if isinstance(tokens, Tensor) else _dequantize(tokens, self.dtype)
        return result

    def drop_last(self, count: int) -> None:
        self.stop -= count
        if count and self.arrays and not self.arrays[0].requires_grad and not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(self.arrays[0])  # The next append overwrites what it may have saved.

    def clear(self) -> None:
        self.arrays, self.start, self.stop = [], 0, 0

    def keep_last(self, count: int) -> None:
        self.start = self.stop - count
        if self.bounded and self.arrays and self.arrays[0].shape[-2] > self._capacity(self.arrays, count):
            self._move(self._parts(self.start, self.stop), count)

    def select(self, rows: Tensor) -> None:
        """Makes a new batch of these rows."""
        self._move([part[rows] for part in self._parts(self.start, self.stop)], self.length)

    def copy_rows(self, targets: Tensor, sources: Tensor, count: int) -> None:
        """Overwrites the newest tokens of some rows with those of others."""
        for part in self._parts(max(self.start, self.stop - count), self.stop):
            part[targets] = part[sources]

    def __getstate__(self) -> dict[str, Any]:
        """For pickle, which would write a view's whole storage."""
        arrays = [part.clone() for part in self._parts(self.start, self.stop)]
        return {**vars(self), "arrays": arrays, "start": 0, "stop": self.length}

    def __deepcopy__(self, memo: object) -> "Store":
        twin = Store.__new__(Store)
        vars(twin).update(vars(self), arrays=[])
        if self.arrays:
            twin.start, twin.stop = self.start, self.stop
            twin._move(self._parts(self.start, self.stop), self.length)
        return twin

    def _parts(self, start: int, stop: int) -> list[Tensor]:
        start -= start % self.group
        parts = [array[..., start:stop, :] for array in self.arrays]
        if self.group > 1 and parts:
            parts[-1] = self.arrays[-1][..., start // self.group : -(-stop // self.group), :]
        return parts

    def _write(self, parts: list[Tensor], position: int) -> None:
        """Makes `parts` the tokens from `position` on."""
        new = parts[0]
        count = new.shape[-2]
        if not self.arrays:
            self.arrays = [part[..., :0, :] for part in parts]
        array = self.arrays[0]
        if new.shape[:-2] != array.shape[:-2] or new.shape[-1] != array.shape[-1]:
            held = (*array.shape[:-2], self.length, array.shape[-1])
            raise ValueError(f"the cache holds tokens of shape {held}, and cannot append some of {tuple(new.shape)}")
        if new.requires_grad or array.requires_grad:
            # Autograd has saved the old tensor, which must not change.
            self.arrays = [torch.cat([array[..., self.start : position, :], new], -2)]
            self.start, self.stop = 0, self.length + count
            return
        if position + count > array.shape[-2]:
            position -= self.start
            self._move(self._parts(self.start, self.stop), position + count)
        self.stop = position + count
        if self.format is None:
            # Autograd may have saved the earlier tokens for q's gradient. They stay as they are, so the write goes
            # through .data, which autograd does not count as a change.
            unseen = torch.is_grad_enabled() and not torch.compiler.is_compiling()
            (self.arrays[0].data if unseen else self.arrays[0]).narrow(-2, position, count).copy_(new)
        else:
            for target, part in zip(self._parts(position, self.stop), parts, strict=True):
                target.copy_(part)

    def _move(self, parts: list[Tensor], tokens: int) -> None:
        """Copies all that is held to the start of new arrays, which have room for at least `tokens`."""
        self.start, self.stop = 0, self.length
        if parts[0].requires_grad:
            self.arrays = [part.clone() for part in parts]
            return
        capacity = self._capacity(parts, tokens)
        self.arrays = [_reserve(part, capacity) for part in parts[:-1]]
        self.arrays.append(_reserve(parts[-1], -(-capacity // self.group)))
        for target, part in zip(self._parts(0, self.stop), parts, strict=True):
            target.copy_(part)

    def _capacity(self, parts: list[Tensor], tokens: int) -> int:
        if self.bounded:  # The window moves back to the start once it has used up the extra quarter.
            return max(tokens, self.expected) * 5 // 4 + _MX_GROUP
        if not _is_committed_lazily(parts[0]):
            return 2 * tokens + 256
        token_bytes = math.prod(parts[0].shape[:-2]) * parts[0].shape[-1] * parts[0].itemsize
        return max(2 * tokens, min(self.expected, _RESERVED_BYTES // max(token_bytes, 1)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _append_quantized(self, states: Tensor, format: Format) -> None:
        if states.requires_grad:
            raise ValueError("a quantized Cache gives no gradients; run the model under torch.no_grad()")
        self.head_dim, self.dtype = states.shape[-1], states.dtype
        unfinished = self.stop % self.group
        if unfinished:  # Its scale has to fit the new tokens too.
            states = torch.cat([self.floats(unfinished), states], -2)
        new = quantize(states, format, role=self.role, layout="bhsd")
        parts = [new.data] if new.scales is None else [new.data, new.scales]
        # PyTorch can neither index nor pickle 8-bit floats.
        parts = [x.view(torch.uint8) if x.is_floating_point() and x.itemsize == 1 else x for x in parts]
        self._write(parts, self.stop - unfinished)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _quantized(self, count: int, format: Format) -> Quantized:
        parts = self._parts(self.stop - count, self.stop)
        return Quantized(*parts, format=format, role=self.role, layout="bhsd", dtype=self.dtype, head_dim=self.head_dim)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _dequantize(tokens: Quantized, dtype: torch.dtype) -> Any:
    return tokens.dequantize().to(dtype)


def _is_committed_lazily(like: Tensor) -> bool:
    return not torch.compiler.is_compiling() and type(like) is Tensor and like.is_cpu


def _reserve(like: Tensor, capacity: int) -> Tensor:
    """An array for `capacity` tokens. On the CPU, only the pages that tokens are written to take memory."""
    shape = (*like.shape[:-2], capacity, like.shape[-1])
    if not _is_committed_lazily(like) or 0 in shape:
        return like.new_empty(shape)
    memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Otherwise the first token of each head could take 2 MB.
        with contextlib.suppress(OSError):  # from a kernel without huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    with torch.inference_mode(False):  # so that it can also be written outside that mode
        return torch.frombuffer(memory, dtype=like.dtype).view(shape).detach()
