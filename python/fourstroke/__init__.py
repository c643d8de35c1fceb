"""Exact attention that never holds the score matrix."""

from fourstroke import _core
from fourstroke._attention import Plan, attention, merge, plan
from fourstroke._runtime import get_num_threads, info, set_num_threads

__version__ = _core.version

__all__ = ["Plan", "attention", "get_num_threads", "info", "merge", "plan", "set_num_threads"]
