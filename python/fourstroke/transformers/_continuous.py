"""Joins transformers' continuous batching, which has no hook for an attention function of ours.

Two of its methods are wrapped, and they do as before for any other implementation. Every private name that this
takes is in this module. If a release of transformers drops one that leads to the pages, it gathers the keys for us,
which is slower. If it drops another, the call is refused.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fourstroke.transformers._batches import KEYWORD
from fourstroke.transformers._limits import why_not_here
from fourstroke.transformers._models import is_ours
from fourstroke.transformers._paged import Pools, Step, Update, refusal
from fourstroke.transformers._private import supports_sdpa


class _Session:
    """What we keep for one paged cache."""

    def __init__(self) -> None:
        self._tables: object = None  # transformers makes them anew for each step
        self._steps: dict[str, Step] = {}
        self._awaits_attention = False
        #: For each layer, whether its attention has always received just what update() returned. MLA, for one, expands
        #: that first, and so needs all keys gathered. The first step shows which kind a layer is.
        self._passes_on: dict[int, bool] = {}

    def update(self, gather: Callable[..., Any], cache: Any, k: Tensor, v: Tensor, layer: int, keywords: Any) -> Any:
        try:
            step = self._step(cache, layer, keywords)
        except (AttributeError, KeyError) as error:
            raise refusal(cache.config.model_type, f"this version of transformers lacks {error}") from error
        if self._awaits_attention:
            raise refusal(cache.config.model_type, "its layers do not pass the batch on to the attention function")
        self._awaits_attention = True
        pools = _pools(cache, layer) if step.is_paged and self._passes_on.get(layer) else None
        returned = (k, v) if pools else gather(cache, k, v, layer, keywords)
        keywords[KEYWORD] = Update(step, returned, pools, functools.partial(self._attended, layer))
        return returned

    def _attended(self, layer: int, untouched: bool) -> None:
        self._awaits_attention = False
        self._passes_on[layer] = untouched and self._passes_on.get(layer, True)

    def _step(self, cache: Any, layer: int, keywords: Any) -> Step:
        if keywords["write_index"] is not self._tables:
            self._tables, self._steps, self._awaits_attention = keywords["write_index"], {}, False
        allocator = cache.layer_to_allocator[layer]
        if (kind := allocator.layer_type) not in self._steps:
            window = {"full_attention": None, "sliding_attention": getattr(cache.config, "sliding_window", None)}[kind]
            self._steps[kind] = Step(keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"][kind], window)
            with contextlib.suppress(AttributeError):
                _find_pages(self._steps[kind], allocator, keywords, is_ring=window is not None)
        return self._steps[kind]


def _find_pages(step: Step, allocator: Any, keywords: Any, is_ring: bool) -> None:
    read_slots, write_slots = keywords["read_index"][allocator.index], keywords["write_index"][allocator.index]
    if len(read_slots) == 0 or not read_slots.is_cpu:  # If no request has a past, there is nothing to gather.
        return
    if not is_ring:
        step.find_pages(read_slots, write_slots, allocator.tokens_per_page)
    elif keywords["max_length_q"] == 1:  # Several new tokens would overwrite keys that the first of them still needs.
        # The window starts anywhere in its ring, so each slot counts as a page. A sentinel stands for the new token.
        step.find_pages(read_slots.masked_scatter(read_slots == allocator.sentinel_index, write_slots), write_slots, 1)


def _pools(cache: Any, layer: int) -> Pools | None:
    # get_cache_for_block_table() returns these views, but not for layers with a window.
    pools: Pools | None = getattr(cache.layer_to_allocator[layer], "_kv_page_views", {}).get(layer)
    return pools


def install() -> None:
    try:
        from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache

        switch, gather = ContinuousBatchingManager.switch_to_cb_friendly_attn, PagedAttentionCache.update
    except (ImportError, AttributeError):
        return
    sessions: weakref.WeakKeyDictionary[Any, _Session] = weakref.WeakKeyDictionary()

    @functools.wraps(switch)
    def keep_ours(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if is_ours(model.config) and why_not_here(model.device, model.dtype):
            model.set_attn_implementation("sdpa" if supports_sdpa(type(model)) else "eager")
        if not is_ours(model.config):
            switch(manager, model, *arguments, **keywords)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any) -> Any:
        if not is_ours(cache.config):
            return gather(cache, key_states, value_states, layer_idx, kwargs)
        session = sessions.get(cache) or sessions.setdefault(cache, _Session())
        return session.update(gather, cache, key_states, value_states, layer_idx, kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_ours  # type: ignore[assignment, method-assign]
    PagedAttentionCache.update = update  # type: ignore[method-assign]
