"""Tells the keywords that are meant for the attention function from those that merely reach it.

A model hands its own keywords down through every layer, so all sorts arrive: labels, image sizes, a trainer's counts.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from fourstroke.transformers import _models

#: These change no result of attention.
HARMLESS = frozenset(
    {
        "cache_position",
        "deterministic",
        "image_grid_thw",
        "image_sizes",
        "labels",
        "layer_idx",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",  # The mask holds what they say about packing.
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)
#: transformers' own layers and attention functions give these a meaning that we do not have.
REFUSED = frozenset({"block_indices", "block_table", "cache", "head_mask", "output_attentions"})


def score_options(dropout: float, scaling: float | None, softcap: float | None, s_aux: object) -> dict[str, Any]:
    """As options of attention(). To transformers, a dropout or a soft cap of 0 is none."""
    return {"scale": scaling, "softcap": softcap or None, "sinks": s_aux, "dropout_p": dropout or None}


def refuse_unknown(layer: torch.nn.Module, keywords: Mapping[str, object]) -> None:
    """`keywords` are those that we do not honour."""
    if (name := first_unknown(layer, keywords)) is not None:
        raise ValueError(f'Fourstroke does not take {name}; use attn_implementation="eager" for this call')


def first_unknown(layer: torch.nn.Module, keywords: Mapping[str, object]) -> str | None:
    for name, value in keywords.items():
        if name in HARMLESS or value is None or value is False:
            continue
        if name in REFUSED or _is_named_by_eager(type(layer), name):
            return name
        # What a layer from elsewhere means by a tensor or a number cannot be known.
        if not _models.is_built_in(layer) and not isinstance(value, str):
            return name
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_named_by_eager(layer: type, name: str) -> bool:
    return name in _parameters_of_eager(layer)


@functools.cache
def _parameters_of_eager(layer: type) -> frozenset[str]:
    function = _models.eager_attention(layer)
    return frozenset(inspect.signature(function).parameters if function else ())
