"""The flags of plan, simulate and export that need made-up arrays: a page table, a block mask, codes and scales."""

import argparse
import dataclasses
import functools
from typing import Any, get_args

import numpy as np

import fourstroke as fs
from fourstroke._options import Format
from fourstroke._quantized import Role
from fourstroke._tools.cli import shape, spellings
from fourstroke._tools.workload import placeholder

_MOST_ENTRIES = 2**26
_FORMATS: dict[str, Format] = {name: name for name in get_args(Format)} | {"antiquant": "int8"}
_BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shape.add_arguments(parser)
    variants = parser.add_argument_group("variants")
    variants.add_argument(
        "--quantize",
        type=spellings.format,
        choices=_FORMATS,
        help="mxfp8 and int8: q, k and v; the others: a plain q over k and v in that format, for antiquant in int8",
    )
    variants.add_argument("--out-format", type=spellings.format, choices=("mxfp8", "int8"), help="quantize the result")
    variants.add_argument(
        "--rope-dim", type=spellings.count, metavar="N", help="N more columns of q and k, in tensors of their own"
    )
    variants.add_argument("--sinks", action="store_true", help="each head has a sink")
    variants.add_argument(
        "--page-size", type=spellings.count, metavar="N", help="K and V lie in shuffled pages of N keys"
    )
    variants.add_argument(
        "--block-mask", type=float, metavar="SHARE", help="a random mask that keeps this share of the blocks"
    )
    variants.add_argument(
        "--block-size", type=spellings.count, default=128, metavar="N", help="queries and keys a block; default: 128"
    )


def read_problem(args: argparse.Namespace) -> tuple[tuple[Any, Any, Any], dict[str, Any], list[str]]:
    """q, k and v with no memory behind them, the keywords of attention(), and notes for the user."""
    sizes, options, notes = shape.describe(args, shape.given_model(args))
    options |= sizes.layout_options()
    q, k, v = sizes.placeholders()
    rng = np.random.default_rng(0)
    if args.page_size is not None:
        pages = _pieces("--page-size", sizes.kv_len, args.page_size)
        _check_entries("--page-size", sizes.batch * pages)
        pool = dataclasses.replace(
            sizes, batch=sizes.batch * pages, q_len=0, kv_len=args.page_size, layout=sizes.layout.replace("thd", "bshd")
        )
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
    if args.rope_dim is not None:
        _check_entries("--rope-dim", args.rope_dim)
        for name, tensor in (("q_rope", q), ("k_rope", k)):
            options[name] = placeholder((*tensor.shape[:-1], args.rope_dim), sizes.dtype)
    if args.sinks:
        _check_entries("--sinks", sizes.heads)
        options["sinks"] = rng.standard_normal(sizes.heads, np.float32)
    if args.out_format:
        options["out_format"] = args.out_format
    if not args.quantize:
        return (q, k, v), options, notes
    format = _FORMATS[args.quantize]
    kv_layout = sizes.layout if args.page_size is None else pool.layout
    keys_in_codes, values_in_codes = _quantized(k, format, "k", kv_layout), _quantized(v, format, "v", kv_layout)
    if sizes.v_in_k and format != "mxfp8":  # MX scales run along another axis for V, so that cannot be a view.
        leading = keys_in_codes.data[..., : values_in_codes.data.shape[-1]]
        values_in_codes = dataclasses.replace(keys_in_codes, data=leading, role="v", head_dim=sizes.v_head_dim)
    queries = _quantized(q, format, "q", sizes.layout) if args.quantize in ("mxfp8", "int8") else q
    return (queries, keys_in_codes, values_in_codes), options, notes


def _quantized(values: Any, format: Format, role: Role, layout: Any) -> fs.Quantized:
    """With the shapes that quantize() would give."""
    *rows, width = values.shape
    wrap = functools.partial(fs.Quantized, format=format, role=role, layout=layout, dtype=values.dtype)
    if format in _BLOCK_BYTES:
        return wrap(placeholder((*rows, -(-width // 32) * _BLOCK_BYTES[format]), "uint8"), head_dim=width)
    scales = list(values.shape)
    if format != "mxfp8":
        scales[-1] = 1
    else:
        axis = -1 if role != "v" else -2 if layout == "bhsd" else -3
        scales[axis] = -(-scales[axis] // 32)
    code_type, scale_type = "int8" if format == "int8" else "uint8", "uint8" if format == "mxfp8" else "float32"
    return wrap(placeholder(values.shape, code_type), placeholder(tuple(scales), scale_type))


def _pieces(flag: str, length: int, size: int) -> int:
    if size == 0:
        raise ValueError(f"{flag} is 0; expected 1 or more")
    return -(-length // size)


def _check_entries(flag: str, entries: int) -> None:
    if entries > _MOST_ENTRIES:
        raise ValueError(f"{flag} would make a table of {entries} entries; expected at most 2^26")
