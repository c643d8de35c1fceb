"""The types of the options that attention() and its relatives share."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

#: A NumPy array, a PyTorch tensor or any other DLPack producer. For lengths, slopes and the like, also a list.
ArrayLike: TypeAlias = Any
Array = TypeVar("Array")
Format: TypeAlias = Literal["mxfp8", "int8", "fp8_e4m3", "q8_0", "q4_0"]
Layout: TypeAlias = Literal["bshd", "bhsd", "thd", "BSND", "BNSD", "TND"]


class ScoreOptions(TypedDict, total=False):
    """Which keys a query sees, and how they are scored."""

    layout: Layout
    causal: bool
    q_offset: int | ArrayLike | None
    window: tuple[int | None, int | None] | None
    keep_first: int
    chunk: int | None
    mask: ArrayLike | None
    softcap: float | None
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None
    kv_starts: ArrayLike | None
    cu_seqlens_q: ArrayLike | None
    block_mask: ArrayLike | None
    block_size: tuple[int, int] | None
    indices: ArrayLike | None
    out_format: Format | None
    backend: str
    precision: Literal["exact", "fast"]


class StorageOptions(ScoreOptions, total=False):
    """Also where the keys are."""

    kv_lens: ArrayLike | None
    cu_seqlens_k: ArrayLike | None
    block_table: ArrayLike | None


class CacheOptions(ScoreOptions, total=False):
    scale: float | None


class Options(StorageOptions, total=False):
    scale: float | None
    dropout_p: float
    seed: int | None
    q_rope: ArrayLike | None
    k_rope: ArrayLike | None


class RunOptions(TypedDict, total=False):
    """What a run of a plan may replace."""

    mask: ArrayLike | None
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None
    block_table: ArrayLike | None
    block_mask: ArrayLike | None
    indices: ArrayLike | None
    seed: int | None
    q_offset: int | ArrayLike | None
    kv_lens: ArrayLike | None
    kv_starts: ArrayLike | None
    cu_seqlens_q: ArrayLike | None
    cu_seqlens_k: ArrayLike | None
    q_rope: ArrayLike | None
    k_rope: ArrayLike | None


_DEFAULTS = {
    "layout": "bshd",
    "causal": False,
    "keep_first": 0,
    "dropout_p": 0.0,
    "backend": "auto",
    "precision": "exact",
}


def spell_out_options(function: Callable[..., object]) -> None:
    """Shows each option in help() and inspect. As real parameters, they would cost a tiny call a fifth of its time."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    named += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name), annotation=kind)
        for name, kind in Options.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=named)
