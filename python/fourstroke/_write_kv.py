"""New tokens into pages that the caller owns."""

from fourstroke import _core
from fourstroke._options import ArrayLike, Layout


def write_kv(
    k: ArrayLike,
    v: ArrayLike | None,
    k_pool: ArrayLike,
    v_pool: ArrayLike | None,
    slots: ArrayLike,
    *,
    layout: Layout = "bshd",
) -> None:
    """Converts or quantizes k and v into the pools, in place. All arrays are on the CPU, or on one CUDA device.

    Args:
        k, v: [T, Hkv, D], of any float type. A latent cache has neither v nor v_pool.
        k_pool, v_pool: Pages as attention() takes them with a block_table, plain or Quantized. A scale that belongs to
            one row, and an MX scale, is fitted to the new values. One that several rows share is used as it is.
        slots: [T]; token t goes to page * page_size + offset. A negative slot skips its token, and of several tokens
            for one slot the last stays. On CUDA, a slot beyond the pool is skipped too, and is no error.
        layout: Of the pools.

    Raises:
        ValueError, TypeError: On bad input, before anything is written.
    """
    _core.write_kv(k, v, k_pool, v_pool, slots, layout)
