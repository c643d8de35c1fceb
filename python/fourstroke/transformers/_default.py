"""Makes Fourstroke the attention of every model that asks for none, for programs that know nothing of it.

Such a program must not meet our refusals, so a call that we cannot take goes to what the model would have used.
"""

import contextlib
import functools
import importlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    DynamicCache,
    EncoderDecoderCache,
    PreTrainedConfig,
    PreTrainedModel,
)

from fourstroke import _calls
from fourstroke.torch._limits import DTYPES, MAX_WIDTH
from fourstroke.transformers import _attention, _models, _private
from fourstroke.transformers._batches import KEYWORD
from fourstroke.transformers._cache import replace_layers
from fourstroke.transformers._keywords import first_unknown
from fourstroke.transformers._limits import why_not_here
from fourstroke.transformers._mask import Rules
from fourstroke.transformers._models import NAME
from fourstroke.transformers._unpad import unpad

_HONOURED = frozenset([*inspect.signature(_attention.attention_forward).parameters, KEYWORD])
#: Unless their attention is "eager" or "sdpa", these model types prepare arguments that only a GPU kernel reads.
_GO_BY_THE_NAME = frozenset({"minimax_m3_vl_text"})
#: The modules of sentence-transformers that never read a padded position.
_SKIP_PADDING = frozenset({"Dense", "Normalize", "Pooling", "Transformer"})


@functools.cache
def take_over() -> None:
    """Holds for the rest of the process. Each model that keeps its attention and is not on sdpa is reported as left."""
    choose = PreTrainedModel.get_correct_attn_implementation
    reported: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.wraps(choose)
    def choose_ours(model: PreTrainedModel, requested_attention: str | None, *arguments: Any, **keywords: Any) -> str:
        chosen = choose(model, requested_attention, *arguments, **keywords)
        reason = _why_not_the_model(model) if requested_attention is None else f'asks for "{chosen}"'
        if reason is None:
            return NAME
        # fourstroke.torch.patch() sees the calls of sdpa. A model and the one inside it have one config.
        if chosen not in (NAME, "sdpa") and id(model.config) not in reported:
            reported[id(model.config)] = model.config
            if _models.uses_the_interface(type(model)) or _models.has_attention_of_its_own(type(model)):
                _calls.left(f"{type(model).__name__}, which {reason}")
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_ours  # type: ignore[method-assign, assignment]
    AttentionInterface.register(NAME, _or_default_attention(AttentionInterface()[NAME]))  # type: ignore[no-untyped-call]
    AttentionMaskInterface.register(NAME, _or_default_mask(AttentionMaskInterface()[NAME]))  # type: ignore[no-untyped-call]
    _private.on_new_cache(_append_in_place)
    _give_way_to_output_attentions()


def _give_way_to_output_attentions() -> None:
    """A config lets a program ask for the weights only if its attention is "eager", as it may have been without us."""
    weights: Any = vars(PreTrainedConfig).get("output_attentions")

    def make_eager(config: PreTrainedConfig) -> None:
        if _models.is_ours(config):
            _private.set_implementation(config, "eager")
        for name in config.sub_configs:
            if (part := getattr(config, name, None)) is not None:
                make_eager(part)

    def ask_for_weights(config: PreTrainedConfig, wanted: bool) -> None:
        if wanted and _models.is_ours(config):
            make_eager(config)
            _calls.left(f"a model with {type(config).__name__}, which returns its attention weights")
        weights.fset(config, wanted)

    if isinstance(weights, property):
        PreTrainedConfig.output_attentions = weights.setter(ask_for_weights)  # type: ignore[method-assign, assignment]


def unpad_sentence_transformers() -> None:
    """Calls unpad() on each new SentenceTransformer. Any other program might read the padded positions."""
    kind = importlib.import_module("sentence_transformers").SentenceTransformer
    build = kind.__init__

    @functools.wraps(build)
    def build_and_unpad(model: Any, *arguments: Any, **keywords: Any) -> None:
        build(model, *arguments, **keywords)
        names = {type(part).__name__ if type(part).__module__.startswith("sentence_") else None for part in model}
        configs = [part.config for part in model.modules() if isinstance(part, PreTrainedModel)]
        if names <= _SKIP_PADDING and all(map(_models.is_ours, configs)):
            with contextlib.suppress(ValueError):  # It then runs padded.
                unpad(model)

    kind.__init__ = build_and_unpad


def _why_not_the_model(model: PreTrainedModel) -> str | None:
    if not _models.uses_the_interface(type(model)) or _models.chooses_from_a_table(model.config):
        return "has attention of its own"
    if getattr(model.config, "output_attentions", False):
        return "returns its attention weights"
    if model.config.model_type in _GO_BY_THE_NAME:
        return "selects its keys for a GPU kernel"
    if not _private.supports_sdpa(type(model)) and _models.eager_attention(type(model)) is None:
        return "has no eager attention to fall back on"
    return None


def _why_not_the_call(layer: torch.nn.Module, query: Tensor, value: Any, keywords: dict[str, Any]) -> str | None:
    if type(query) not in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling():
        return f"tensors of type {type(query).__name__}"
    if max(query.shape[-1], value.shape[-1]) > MAX_WIDTH:
        return f"heads wider than {MAX_WIDTH}"
    others = {name: value for name, value in keywords.items() if name not in _HONOURED}
    return why_not_here(query.device, query.dtype) or first_unknown(layer, others)


def _or_default_attention(ours: Callable[..., Any]) -> Callable[..., Any]:
    def attend(
        module: torch.nn.Module,
        query: Tensor,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        reason = _why_not_the_call(module, query, value, keywords)
        sdpa = _models.defaults_to_sdpa(getattr(module, "config", None))
        if reason is None:
            if attention_mask is None and not _models.is_built_in(module):  # Follow what its default would make of it.
                causal = getattr(module, "is_causal", True) if (given := keywords.get("is_causal")) is None else given
                keywords |= {"is_causal": sdpa and causal, "sliding_window": None}
            return ours(module, query, key, value, attention_mask, *rest, **keywords)
        if not (sdpa and query.is_cpu and query.dtype not in DTYPES):  # patch() will count that call.
            _calls.left(reason)
        if isinstance(attention_mask, Rules):
            attention_mask = attention_mask.matrix()
        default = None if sdpa else _models.eager_attention(type(module))
        return (default or AttentionInterface()["sdpa"])(module, query, key, value, attention_mask, *rest, **keywords)  # type: ignore[no-untyped-call]

    return attend


def _or_default_mask(ours: Callable[..., Any]) -> Callable[..., Any]:
    masks = AttentionMaskInterface()  # type: ignore[no-untyped-call]

    def make_mask(**request: Any) -> Any:
        if why_not_here(request.get("device", "cpu"), request.get("dtype", torch.float32)) is None:
            return ours(**request)
        return masks["sdpa" if _models.defaults_to_sdpa(request.get("config")) else "eager"](**request)

    return make_mask


def _append_in_place(model: PreTrainedModel, cache: Any) -> None:
    """The cache keeps its type, and its layers give tensors as before. They are views, which a crop() can outdate."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    is_ours = _models.is_ours(model.config.get_text_config(decoder=True))
    if is_ours and type(cache) is DynamicCache and model.device.type == "cpu":
        replace_layers(cache, model.config)
