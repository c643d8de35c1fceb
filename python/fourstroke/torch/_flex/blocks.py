"""PyTorch's BlockMask, whose lists of blocks become two boolean arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

#: PyTorch's block size for a mask that has a single block, whatever the lengths are.
_ONE_BLOCK = 1 << 30


class Blocks(NamedTuple):
    """Both arrays are [B, H, row blocks, key blocks]."""

    size: tuple[int, int]
    live: NDArray[np.bool_]  #: Full or partial.
    partial: NDArray[np.bool_]  #: Only these are subject to mask_mod.


def read_blocks(block_mask: Any, batch: int, heads: int, queries: int, keys: int) -> Blocks:
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; expected a BlockMask, as from create_block_mask")
    size = tuple(block_mask.BLOCK_SIZE)
    lengths = getattr(block_mask, "seq_lengths", None)
    if lengths is not None and size != (_ONE_BLOCK, _ONE_BLOCK) and tuple(lengths) != (queries, keys):
        raise ValueError(f"block_mask was made for lengths {tuple(lengths)}; expected {(queries, keys)}")
    if len(size) != 2 or min(size) < 1:
        raise ValueError(f"block_mask has BLOCK_SIZE {size}; expected two positive integers")
    shape = batch, heads, -(-queries // size[0]), -(-keys // size[1])
    live = partial = _listed_blocks(block_mask.kv_num_blocks, block_mask.kv_indices, shape)
    if block_mask.full_kv_num_blocks is not None:
        live = partial | _listed_blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, shape)
    return Blocks(size, live, np.broadcast_to(partial, shape))


def _listed_blocks(counts: Tensor, indices: Tensor, shape: tuple[int, int, int, int]) -> NDArray[np.bool_]:
    if not indices.is_cpu:
        raise ValueError(f"block_mask is on device {indices.device}; expected the CPU: use block_mask.to('cpu')")
    *leading, rows, columns = shape
    extents = (1,) * (3 - counts.ndim) + tuple(counts.shape)
    fits = len(extents) == 3 and all(own in (1, wanted) for own, wanted in zip(extents, leading, strict=False))
    if not fits or extents[2] < rows or indices.shape[:-1] != counts.shape:
        raise ValueError(
            f"block_mask has lists of blocks of shape {list(indices.shape)}; "
            f"expected ones that broadcast to [B, H, row blocks] = {list(shape[:3])}"
        )
    lists = indices.numpy().reshape(*extents, indices.shape[-1])[:, :, :rows]
    used = np.arange(lists.shape[-1]) < counts.numpy().reshape(*extents, 1)[:, :, :rows]
    # Unused entries hold anything, and go to a spare column.
    blocks = np.zeros((*lists.shape[:-1], columns + 1), np.bool_)
    if columns and (outside := used & ((lists < 0) | (lists >= columns))).any():
        raise ValueError(f"block_mask lists key block {lists[outside][0]}; expected 0 to {columns - 1}")
    np.put_along_axis(blocks, np.where(used & (columns > 0), lists, columns), True, axis=-1)
    return blocks[..., :columns]
