"""Runs the layers of an encoder on its real tokens alone.

The embeddings are made as always, so that each family keeps its own positions. Then the tokens are packed into one row,
which the layers take for a batch of one, and only attention knows where the sequences end.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fourstroke._arrays.torch_internals import is_traced
from fourstroke.torch._autograd import attention, autocast
from fourstroke.transformers._batches import KEYWORD, tokens_first
from fourstroke.transformers._encoders import find_encoders, layers_of
from fourstroke.transformers._limits import why_not_here
from fourstroke.transformers._models import NAME, is_ours

Model = TypeVar("Model", bound=nn.Module)

#: With any of these, the mask is not the whole story of who sees whom.
_BEYOND_PADDING = ("cache", "past_key_values", "encoder_hidden_states", "cu_seq_lens_q", "sequence_id")


def unpad(model: Model) -> Model:
    """Makes an encoder skip padding in all its layers, and sets its attention to "fourstroke". Returns the model.

    Results are as before, except at padded positions, whose hidden states mean nothing.

    Args:
        model: An encoder with or without a head, or a module that holds some, such as a SentenceTransformer.

    Raises:
        ValueError: For a model that is not known to give the same results. It is then unchanged.
    """
    for holder, encoder in find_encoders(model):
        holder.set_attn_implementation(NAME)
        if getattr(encoder, "is_unpadded", False):
            continue
        layers = layers_of(encoder)
        for layer in layers:
            layer.register_forward_pre_hook(_pack_inputs, with_kwargs=True)
        layers[-1].register_forward_hook(_unpack_output, with_kwargs=True)
        # Not a hook, because sentence-transformers calls forward() itself. Unlike a closure, this can be copied.
        forward = functools.partial(_forward, encoder, encoder.forward)
        encoder.forward, encoder.is_unpadded = functools.update_wrapper(forward, encoder.forward), True
    return model


class Packing:
    """The Batch of one call: where its tokens lie in the padded [B, S]."""

    def __init__(self, real: Tensor) -> None:
        # Classifiers read position 0 even where it is padding. There it stays as a query, but is no key.
        self._kept = real.clone()
        self._kept[:, 0] = True
        self._places = self._kept.flatten().nonzero().squeeze(1)
        offsets = nn.functional.pad(self._kept.sum(1).cumsum(0), (1, 0))
        self._rules = {"layout": "thd", "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        if not real[:, 0].all():
            self._rules["kv_starts"] = (~real[:, 0]).long()
        self.reached_attention = False

    def saves_work(self) -> bool:
        return len(self._places) < self._kept.numel()

    def keeps_distances(self) -> bool:
        return not (self._kept[:, 1:] & ~self._kept[:, :-1]).any()

    def is_packed(self, x: Tensor) -> bool:
        return x.shape[:2] == (1, len(self._places))

    def pack(self, x: Tensor) -> Tensor:
        """From [B or 1, S, width] to [1, T, width]."""
        places = self._places if len(x) > 1 else self._places % x.shape[1]
        return x.flatten(0, 1).index_select(0, places)[None]

    def unpack(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(self._kept.numel(), x.shape[-1]).index_copy_(0, self._places, x[0])
        return padded.view(*self._kept.shape, -1)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Any, keywords: Any) -> Tensor:
        self.reached_attention = True
        del keywords["attention_mask"]
        if (size := keywords.pop("sliding_window", None)) is not None:
            options["window"] = size - 1, size - 1  # The size counts the query.
        q, k, v = tokens_first(q, autocast(k), autocast(v))
        out: Tensor = attention(q, k, v, None, False, options | self._rules)
        return out[None]


def _forward(encoder: Any, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if is_traced() or not is_ours(encoder.config):
        return forward(*arguments, **keywords)
    if arguments:
        keywords = dict(**inspect.signature(forward).bind_partial(*arguments).arguments, **keywords)
    # Under `fourstroke exec` these calls go to the model's default attention, which knows nothing of packing.
    is_left = why_not_here(encoder.device, encoder.dtype) or keywords.get("output_attentions")
    if is_left or (packing := _packing_for(encoder.config, keywords)) is None:
        return forward(**keywords)
    if encoder.config.model_type != "esm":  # whose embeddings count the real tokens
        keywords["attention_mask"] = None
    outputs = forward(**keywords, **{KEYWORD: packing})
    if not packing.reached_attention:
        raise RuntimeError(f"{type(encoder).__name__} did not hand its keywords down; load it again without unpad()")

    def unpacked(output: Any) -> Any:
        """Of the outputs, only the tuple of hidden states can still be packed."""
        if not isinstance(output, tuple):
            return output
        return tuple(packing.unpack(x) if x is not None and packing.is_packed(x) else x for x in output)

    if isinstance(outputs, tuple):
        return tuple(map(unpacked, outputs))
    outputs.hidden_states = unpacked(outputs.hidden_states)
    return outputs


def _packing_for(config: Any, keywords: dict[str, Any]) -> Packing | None:
    """None for a call that has to run padded, or that has no padding."""
    mask = keywords.get("attention_mask")
    tokens = keywords.get("input_ids") if keywords.get("inputs_embeds") is None else keywords["inputs_embeds"]
    if not isinstance(mask, Tensor) or tokens is None or mask.shape != tokens.shape[:2] or mask.numel() == 0:
        return None
    if any(keywords.get(name) is not None for name in _BEYOND_PADDING):
        return None
    packing = Packing(mask.to(tokens.device, torch.bool))
    has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    return packing if packing.saves_work() and (not has_window or packing.keeps_distances()) else None


def _pack_inputs(layer: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    if (packing := keywords.get(KEYWORD)) is None:
        return None
    if keywords.get("position_embeddings") is not None:
        keywords["position_embeddings"] = tuple(map(packing.pack, keywords["position_embeddings"]))
    hidden, *others = arguments or [keywords.pop("hidden_states")]
    return (hidden if packing.is_packed(hidden) else packing.pack(hidden), *others), keywords


def _unpack_output(layer: nn.Module, arguments: Any, keywords: dict[str, Any], output: Any) -> Any:
    if (packing := keywords.get(KEYWORD)) is None:
        return None
    if isinstance(output, Tensor):
        return packing.unpack(output)
    output.last_hidden_state = packing.unpack(output.last_hidden_state)
    return output
