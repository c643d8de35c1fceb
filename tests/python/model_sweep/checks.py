"""Each check is a function of a model, which gives tensors. Ours must give those of eager attention, or of sdpa."""

import copy
import inspect
from unittest import mock

import numpy as np
import torch
from fourstroke.transformers import Cache, _mask


class DoesNotApply(Exception):
    pass


def _require(condition):
    if not condition:
        raise DoesNotApply


def _floats(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    if isinstance(output, dict):
        output = output.values()
    elif not isinstance(output, list | tuple):
        return []
    return [x for part in output for x in _floats(part)]


def _padded(model, inputs, side):
    """The second sequence loses three tokens, or a quarter of its sound."""
    _require("attention_mask" in inspect.signature(model.forward).parameters)
    first = next(inputs[name] for name in ("input_ids", "input_values", "input_features", *inputs) if name in inputs)
    _require(first.ndim <= 3)
    mask = torch.ones(first.shape[:2], dtype=torch.long)
    lost = 3 if "input_ids" in inputs else mask.shape[1] // 4
    mask[1, slice(lost) if side == "left" else slice(-lost, None)] = 0
    return inputs | {"attention_mask": mask}


def outputs_of(model, inputs):
    """Without the padded positions, at which a query may see no key."""
    torch.manual_seed(0)
    np.random.seed(0)
    mask, outputs = inputs.get("attention_mask"), _floats(model(**copy.deepcopy(inputs)))
    outputs = [x[mask.bool()] if mask is not None and x.shape[:2] == mask.shape else x for x in outputs]
    return [x.masked_fill(x < -1e30, 0) for x in outputs[:3]]


def _gradients(model, inputs):
    model.zero_grad()
    outputs = [x for x in outputs_of(model, inputs) if x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    sum((x * torch.randn(x.shape, generator=generator)).sum() for x in outputs).backward()
    return [*outputs, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])]


def _as_if_long():
    """Short texts always get their mask as a matrix, and long ones as rules."""
    return mock.patch.object(_mask, "MATRIX_KEYS", 0)


def _padded_if_possible(model, inputs):
    try:
        return _padded(model, inputs, "right")
    except DoesNotApply:
        return inputs


@torch.no_grad()
def forward(model, inputs):
    """In place of `plain`, for a model that has no gradients."""
    return outputs_of(model, inputs)


def plain(model, inputs):
    return _gradients(model, inputs)


@torch.no_grad()
def padded(model, inputs):
    return outputs_of(model, _padded(model, inputs, "right"))


@torch.no_grad()
def long_and_padded(model, inputs):
    with _as_if_long():
        return outputs_of(model, _padded(model, inputs, "left" if model.can_generate() else "right"))


def checkpointed(model, inputs):
    _require(model.supports_gradient_checkpointing)
    model.gradient_checkpointing_enable()
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        with _as_if_long():
            return _gradients(model.train(), _padded_if_possible(model, inputs))
    finally:
        model.eval().gradient_checkpointing_disable()
        for name, buffer in model.named_buffers():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffer.copy_(buffers[name])


def _is_decoder(model, inputs):
    return model.can_generate() and "input_ids" in inputs and not model.config.is_encoder_decoder


@torch.no_grad()
def packed(model, inputs):
    """As DataCollatorWithFlattening packs the rows of the batch."""
    _require(_is_decoder(model, inputs) and "position_ids" in inspect.signature(model.forward).parameters)
    length = inputs["input_ids"].shape[1]
    offsets = torch.tensor([0, length, 2 * length], dtype=torch.int32)
    inputs = {name: x.view(1, -1) if x.shape == (2, length) else x for name, x in inputs.items()}
    inputs.pop("attention_mask", None)
    inputs |= {"position_ids": torch.arange(length).repeat(1, 2), "use_cache": False}
    inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": length, "max_length_k": length}
    with _as_if_long():
        return outputs_of(model, inputs)[:1]


def apart(model, inputs):
    """What `packed` may give as well: some models ignore the offsets unless their attention is flash attention."""
    positions = torch.arange(inputs["input_ids"].shape[1]).repeat(2, 1)
    return [x.flatten(0, -2)[None] for x in outputs_of(model, inputs | {"position_ids": positions})[:1]]


def _generate(model, inputs, **settings):
    _require(model.can_generate())
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    if _is_decoder(model, inputs):
        inputs = _padded(model, inputs, "left")
    settings |= {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    torch.manual_seed(0)
    with _as_if_long():
        return [torch.stack(model.generate(**copy.deepcopy(inputs), **settings).logits).nan_to_num(neginf=0)]


def generation(model, inputs):
    return _generate(model, inputs)


def with_our_cache(model, inputs):
    """The rival keeps its default cache."""
    _require(_is_decoder(model, inputs) and "cache" in inspect.signature(model.forward).parameters)
    _require(model._supports_default_dynamic_cache())
    ours = model.config._attn_implementation == "fourstroke"
    return _generate(model, inputs, **({"cache": Cache(model.config)} if ours else {}))


def with_a_quantized_cache(model, inputs):
    """The rival gets the same codes as floats."""
    _require(_is_decoder(model, inputs) and model._supports_default_dynamic_cache())
    return _generate(model, inputs, cache=Cache(model.config, k_format="q8_0", v_format="q8_0"))


@torch.no_grad()
def compiled(model, inputs):
    """The rival runs as it is."""
    inputs = _padded_if_possible(model, inputs)
    if model.config._attn_implementation != "fourstroke":
        return outputs_of(model, inputs)
    torch.compiler.reset()
    with _as_if_long():
        return outputs_of(torch.compile(model, backend="eager"), inputs)


CHECKS = [
    plain,
    padded,
    long_and_padded,
    packed,
    generation,
    with_our_cache,
    with_a_quantized_cache,
    checkpointed,
    compiled,
]
