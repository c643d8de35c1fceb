"""The private names of transformers and PyTorch that the adapter uses. Without one, it takes a slower way."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin


def implementation(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: Any, name: str) -> None:
    """Of this config alone, and not of those inside it."""
    config._attn_implementation = {"": name}


def supports_sdpa(model: type) -> bool:
    return getattr(model, "_supports_sdpa", False)


def supports_masks_of_other_forms(model: type) -> bool:
    """Flash attention, flex attention and serving engines each give the layers something other than a matrix."""
    flags = ("_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")
    return any(getattr(model, flag, False) for flag in flags)


def version(tensor: Tensor) -> int | None:
    """Counts the changes in place to the tensor and to its views."""
    return getattr(tensor, "_version", None)


def assert_in_graph(condition: Tensor, message: str) -> bool:
    """Has a compiled graph check the condition on each run. False if it cannot."""
    if not hasattr(torch, "_assert_async"):
        return False
    torch._assert_async(condition, message)
    return True


def on_new_cache(callback: Callable[[Any, Any], None]) -> None:
    """Calls back with the model and the cache, whenever generate() makes its default one."""
    prepare = getattr(GenerationMixin, "_prepare_cache_for_generation", None)
    if prepare is None:
        return

    @functools.wraps(prepare)
    def prepare_and_tell(model: Any, settings: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        by_default = inputs.get("cache") is None and settings.cache_implementation is None
        result = prepare(model, settings, inputs, *arguments, **keywords)
        if by_default and inputs.get("cache") is not None:
            callback(model, inputs["cache"])
        return result

    GenerationMixin._prepare_cache_for_generation = prepare_and_tell  # type: ignore[method-assign, assignment]
