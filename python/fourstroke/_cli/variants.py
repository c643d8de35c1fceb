"""The flags of plan and simulate that need made-up arrays: a page table, a block mask."""

import argparse
import dataclasses
from typing import Any

import numpy as np

from fourstroke._cli import shape

_MOST_ENTRIES = 2**26


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shape.add_arguments(parser)
    variants = parser.add_argument_group("variants")
    variants.add_argument("--page-size", type=shape.count, metavar="N", help="K and V lie in shuffled pages of N keys")
    variants.add_argument("--block-mask", type=float, metavar="SHARE", help="a random mask that keeps this share of the blocks")
    variants.add_argument("--block-size", type=shape.count, default=128, metavar="N", help="queries and keys a block; default: 128")


def read_problem(args: argparse.Namespace) -> tuple[tuple[Any, Any, Any], dict[str, Any]]:
    """q, k and v with no memory behind them, and the keywords of attention()."""
    sizes = shape.read_shape(args)
    options = shape.read_options(args) | sizes.layout_options()
    q, k, v = sizes.placeholders()
    rng = np.random.default_rng(0)
    if args.page_size is not None:
        pages = _pieces("--page-size", sizes.kv_len, args.page_size)
        _check_entries("--page-size", sizes.batch * pages)
        pool = dataclasses.replace(sizes, batch=sizes.batch * pages, q_len=0, kv_len=args.page_size, layout=sizes.layout.replace("thd", "bshd"))
        _, k, v = pool.placeholders()
        options["block_table"] = rng.permutation(pool.batch).reshape(sizes.batch, pages)
        options["kv_lens"] = np.full(sizes.batch, sizes.kv_len)
    if args.block_mask is not None:
        if not 0 <= args.block_mask <= 1:
            raise ValueError(f"--block-mask is {args.block_mask}; expected 0 to 1")
        capacity = sizes.kv_len if args.page_size is None else pages * args.page_size
        rows, keys = (_pieces("--block-size", length, args.block_size) for length in (sizes.q_len, capacity))
        _check_entries("--block-size", rows * keys)
        options["block_mask"] = rng.random((rows, keys), np.float32) < args.block_mask
        options["block_size"] = (args.block_size, args.block_size)
    return (q, k, v), options


def _pieces(flag: str, length: int, size: int) -> int:
    if size == 0:
        raise ValueError(f"{flag} is 0; expected 1 or more")
    return -(-length // size)


def _check_entries(flag: str, entries: int) -> None:
    if entries > _MOST_ENTRIES:
        raise ValueError(f"{flag} would make a table of {entries} entries; expected at most 2^26")
