"""The types of the options that attention() and its relatives share."""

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
