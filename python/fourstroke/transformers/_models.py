"""What a model does with its attention function, by its own declarations and by lists that the sweep keeps true."""

import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from fourstroke.transformers import _private

NAME = "fourstroke"

#: They look their attention layer up in a table that has only transformers' own names.
_CHOOSE_FROM_A_TABLE = frozenset(
    {
        "bark",
        "coarse_acoustics",
        "data2vec-vision",
        "deepseek_ocr2_sam_vision_model",
        "fine_acoustics",
        "git",
        "gpt_neo",
        "sam_hq_vision_model",
        "sam_vision_model",
        "semantic",
        "superglue",
        "unlimited_ocr_sam_vision_model",
    }
)
#: Other models in their module use the attention function, but they do not.
_BESIDE_OTHERS = frozenset({"Gemma4AudioModel"})
#: Their layers compute with the keys or values that the cache returns. So do those with latent attention.
_COMPUTE_WITH_CACHED_STATES = frozenset(
    {
        "deepseek_v4",
        "diffllama",
        "doge",
        "gemma3n_text",
        "gemma4_text",
        "gemma4_unified_text",
        "jetmoe",
    }
)


def is_ours(config: object) -> bool:
    return _private.implementation(config) == NAME


def passes_mask_on(config: object) -> bool:
    """Whether the mask that is made for this config goes straight to the attention function."""
    passes_on, _ = _facts(type(config))
    return bool(passes_on)


def passes_cached_states_on(config: PreTrainedConfig) -> bool:
    """Whether what the cache returns goes straight to our attention function, which reads it quantized."""
    return (
        is_ours(config)
        and config.model_type not in _COMPUTE_WITH_CACHED_STATES
        and not hasattr(config, "kv_lora_rank")
        and passes_mask_on(config)
    )


def defaults_to_sdpa(config: object) -> bool:
    _, supports_sdpa = _facts(type(config))
    return bool(supports_sdpa)


def is_built_in(layer: torch.nn.Module) -> bool:
    return type(layer).__module__.startswith("transformers.models.")


def eager_attention(layer: type) -> Any:
    """The function that transformers' convention puts beside the layer's class, or None."""
    return getattr(sys.modules.get(layer.__module__), "eager_attention_forward", None)


def chooses_from_a_table(config: PreTrainedConfig) -> bool:
    return config.model_type in _CHOOSE_FROM_A_TABLE


def uses_the_interface(model: type) -> bool:
    found = any(isinstance(thing, AttentionInterface) for _, thing in _neighbours(model))
    return found and model.__name__ not in _BESIDE_OTHERS


def has_attention_of_its_own(model: type) -> bool:
    layers = (
        name for name, thing in _neighbours(model) if isinstance(thing, type) and issubclass(thing, torch.nn.Module)
    )
    return not uses_the_interface(model) and any("Attention" in name for name in layers)


_checked: weakref.WeakValueDictionary[int, PreTrainedConfig] = weakref.WeakValueDictionary()


def check_new_model(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    """A hook for each module that gets a child. transformers has none for a model that is being built."""
    config = getattr(parent, "config", None) if isinstance(parent, PreTrainedModel) else None
    if config is None or not is_ours(config) or id(config) in _checked:
        return
    model = type(parent)
    remedy = 'load it without attn_implementation, and call fourstroke.torch.patch() if it supports "sdpa"'
    if chooses_from_a_table(config):
        raise ValueError(f'{model.__name__} takes only transformers\' own attention, such as "eager": {remedy}')
    if has_attention_of_its_own(model):
        _checked[id(config)] = config
        warnings.warn(f"{model.__name__} has attention of its own, and will not call Fourstroke", stacklevel=3)


def _neighbours(model: type) -> Iterator[tuple[str, object]]:
    """What the modules that define a model's class and its bases hold."""
    for base in model.__mro__:
        is_general = base.__module__ == PreTrainedModel.__module__
        if issubclass(base, PreTrainedModel) and not is_general and base.__module__ in sys.modules:
            yield from list(vars(sys.modules[base.__module__]).items())


def _subclasses(base: type[PreTrainedModel]) -> Iterator[type[PreTrainedModel]]:
    for model in base.__subclasses__():
        yield model
        yield from _subclasses(model)


_known: dict[type, tuple[bool, bool]] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _facts(config: type) -> tuple[bool, bool]:
    """Whether the models of a config's class pass on masks that are no matrix, and whether they support sdpa."""
    if config not in _known:
        kinds = [kind for kind in config.__mro__ if kind is not PreTrainedConfig]
        models = [model for model in _subclasses(PreTrainedModel) if model.config_class in kinds]
        if not models:  # The config of a part that is no model by itself.
            package = config.__module__.rpartition(".")[0]
            models = [model for model in _subclasses(PreTrainedModel) if model.__module__.startswith(f"{package}.")]
        if not models:
            return False, False
        _known[config] = (
            any(_private.supports_masks_of_other_forms(model) and uses_the_interface(model) for model in models),
            any(map(_private.supports_sdpa, models)),
        )
    return _known[config]
