"""Exact attention that never holds the score matrix."""

from fourstroke import _core
from fourstroke._attention import attention, key_mass, merge
from fourstroke._kv_cache import KVCache, Rotary
from fourstroke._mla import mla_attention
from fourstroke._plan import BackwardPlan, Plan, plan, plan_backward
from fourstroke._quantized import Quantized, quantize
from fourstroke._runtime import get_include, get_library_path, get_num_threads, info, set_num_threads
from fourstroke._write_kv import write_kv

__version__ = _core.version

__all__ = [
    "BackwardPlan",
    "KVCache",
    "Plan",
    "Quantized",
    "Rotary",
    "attention",
    "get_include",
    "get_library_path",
    "get_num_threads",
    "info",
    "key_mass",
    "merge",
    "mla_attention",
    "plan",
    "plan_backward",
    "quantize",
    "set_num_threads",
    "write_kv",
]
