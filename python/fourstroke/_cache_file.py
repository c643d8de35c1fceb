"""A cache's contents as named arrays, and those in a safetensors file. docs/formats.md describes the format."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy

from fourstroke import _core
from fourstroke._files import replacing
from fourstroke._quantized import Quantized

FORMAT = "fourstroke.KVCache"
VERSION = 1

Config: TypeAlias = dict[str, Any]  # KVCache's arguments
Arrays: TypeAlias = dict[str, Any]


def _pools(cache: _core.Cache, config: Config) -> Iterator[tuple[str, Any, int]]:
    """Each array's name, its bytes as [pages, kv_heads, rows, bytes], and the tokens that a row serves."""
    for role in "k" if config["latent"] else "kv":
        pool = cache.pool(role == "v")
        for part, array in (pool._arrays() if isinstance(pool, Quantized) else {"data": pool}).items():
            along_keys = (role, part, config["v_format"]) == ("v", "scales", "mxfp8")
            yield f"{role}.{part}", array.view(np.uint8), 32 if along_keys else 1


def _pages_in_use(tables: Arrays, page_size: int) -> tuple[Any, Any]:
    """Each page that a sequence holds, ascending, and the most tokens that any has in it."""
    lengths = tables["lengths"][tables["lengths"] > 0]
    tokens = np.full(len(tables["pages"]), page_size)
    tokens[np.cumsum(-(-lengths // page_size)) - 1] = (lengths - 1) % page_size + 1
    pages, places = np.unique(tables["pages"], return_inverse=True)
    most = np.zeros(len(pages), tokens.dtype)
    np.maximum.at(most, places, tokens)
    return pages, most


def contents(cache: _core.Cache, config: Config) -> Arrays:
    """A copy of the cache at one moment, whatever other threads do to it meanwhile."""

    def copy(tables: Arrays) -> Arrays:
        arrays = {name: np.asarray(table) for name, table in tables.items()}
        pages, tokens = _pages_in_use(arrays, config["page_size"])
        for name, pool, span in _pools(cache, config):
            arrays[name] = pool[pages]
            # The rest of a page may hold tokens that were dropped, or those of whoever had the page before.
            arrays[name].swapaxes(1, 2)[span * np.arange(pool.shape[2]) >= tokens[:, None]] = 0
        return arrays

    return cache.with_snapshot(copy)


def fill(cache: _core.Cache, config: Config, arrays: Arrays) -> None:
    """Writes the pages of a cache that was made from the same arrays' tables."""
    pages = np.unique(arrays["pages"])
    for name, pool, _ in _pools(cache, config):
        shape = (len(pages), *pool.shape[1:])
        if (arrays[name].dtype, arrays[name].shape) != (np.uint8, shape):
            raise ValueError(f"{name} is {arrays[name].dtype} of shape {arrays[name].shape}; expected uint8 of {shape}")
        pool[pages] = arrays[name]


def check_version(version: int) -> None:
    if version != VERSION:
        advice = ": upgrade Fourstroke" if version > VERSION else ""
        raise ValueError(f"its format is of version {version}, and this release reads version {VERSION}{advice}")


def _checksum(config: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(config.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {array.dtype} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8))
    return digest.hexdigest()


def write(path: str | os.PathLike[str], config: Config, arrays: Arrays) -> None:
    text = json.dumps(config)
    header = {"format": FORMAT, "version": str(VERSION), "config": text, "sha256": _checksum(text, arrays)}
    with replacing(Path(path)) as scratch:
        try:
            safetensors.numpy.save_file(arrays, scratch, header)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def read(path: str | os.PathLike[str]) -> tuple[Config, Arrays]:
    """Trusts no size in the file before its checksum has matched, so it takes only the file's size in memory."""
    with safetensors.safe_open(path, framework="np") as file:
        header = file.metadata() or {}
        if header.get("format") != FORMAT:
            raise ValueError("it is a safetensors file, but not one that KVCache.save wrote")
        check_version(int(header["version"]))
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # It is not a dict.
    if _checksum(header["config"], arrays) != header["sha256"]:
        raise ValueError("its checksum does not match, so it was damaged or altered")
    return json.loads(header["config"]), arrays
