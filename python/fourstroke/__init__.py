"""Exact attention that never holds the score matrix."""

from fourstroke import _core
from fourstroke._attention import Plan, attention, merge, plan
from fourstroke._kv_cache import KVCache, Rotary
from fourstroke._mla import mla_attention
from fourstroke._quantized import Quantized, quantize
from fourstroke._runtime import get_num_threads, info, set_num_threads

__version__ = _core.version

__all__ = [
    "KVCache",
    "Plan",
    "Quantized",
    "Rotary",
    "attention",
    "get_num_threads",
    "info",
    "merge",
    "mla_attention",
    "plan",
    "quantize",
    "set_num_threads",
]
