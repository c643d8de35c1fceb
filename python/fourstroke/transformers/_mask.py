"""The mask function that transformers calls. It gives the very matrix of eager attention, or rules in its place."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_torchdynamo_exporting, is_tracing

from fourstroke._arrays.torch_internals import is_traced
from fourstroke.transformers import _models, _private
from fourstroke.transformers._rules import Request, find_rules, visible

#: Up to this many keys a matrix is no larger than a layer's activations, so every caller gets one.
MATRIX_KEYS = 512

Shape = tuple[int, ...]


class Rules:
    """Takes the place of a long mask, on its way to the attention function.

    It is a plain object, so a compiler follows what is done with it. Whoever computes with it gets the real matrix,
    which from then on is the mask.
    """

    ndim = 4

    def __init__(self, options: dict[str, Any], shape: Shape, dtype: torch.dtype, device: torch.device | str) -> None:
        self.options, self.shape, self.dtype, self.device = options, torch.Size(shape), dtype, torch.device(device)
        self.made: Tensor | None = None

    def matrix(self) -> Tensor:
        if self.made is None:
            self.made = _matrix(self.options, self.shape, self.dtype, self.device, is_traced() or is_tracing())
        return self.made

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.matrix(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return function(*_with_matrices(arguments), **{name: _with_matrices(x) for name, x in (keywords or {}).items()})


def _with_matrices(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(_with_matrices(part) for part in x)
    return x.matrix() if isinstance(x, Rules) else x


def _on_the_matrix(name: str) -> Callable[..., Any]:
    return lambda rules, *arguments: getattr(rules.matrix(), name)(*_with_matrices(arguments))


_OPERATORS = "getitem setitem len neg add radd iadd sub rsub isub mul rmul imul truediv eq ne lt le gt ge"
for _name in _OPERATORS.split():
    setattr(Rules, f"__{_name}__", _on_the_matrix(f"__{_name}__"))


#: For each matrix that we made: its state then, which shows later edits, and its rules, which the kernel runs faster.
#: The key is its storage, which the detached copy that activation checkpointing makes has too.
_origins: weakref.WeakKeyDictionary[Any, tuple[object, dict[str, Any]]] = weakref.WeakKeyDictionary()


def _state(matrix: Tensor) -> object:
    return _private.version(matrix), matrix.shape, matrix.stride(), matrix.storage_offset(), matrix.dtype


def options_of(mask: Tensor | Rules, shape: Shape) -> dict[str, Any]:
    """The options of attention() that apply a mask to scores of shape [B, 1, Sq, Sk]."""
    if isinstance(mask, Rules) and mask.made is not None:
        mask = mask.made
    if isinstance(mask, Rules):
        if mask.shape[2:] != shape[2:]:
            raise ValueError(f"the mask has shape {mask.shape}; expected {shape[2]} queries and {shape[3]} keys")
        return dict(mask.options)
    if not is_traced() and type(mask) is Tensor and mask.shape == shape:
        state, rules = _origins.get(mask.untyped_storage(), (None, {}))
        if state is not None and state == _state(mask):
            return dict(rules)
    return {"mask": mask}


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), torch.finfo(dtype).min)


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Rules | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: object = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,
    **others: Any,
) -> Tensor | Rules | None:
    if isinstance(attention_mask, Rules):  # An outer model, or generate(), has made the mask already.
        return attention_mask
    if torch.device(device).type not in ("cpu", "cuda"):
        raise ValueError(f'the model is on device {device}; expected the CPU, CUDA, or attn_implementation="sdpa"')
    traced = is_traced() or is_tracing(attention_mask)
    may_be_none = mask_function is masking_utils.bidirectional_mask_function and allow_is_bidirectional_skip
    if may_be_none and (attention_mask is None or (not traced and attention_mask.all())):
        return None

    shape = batch_size, 1, q_length, kv_length
    skippable = allow_is_causal_skip or bool(allow_is_bidirectional_skip)
    # An exported program must serve every length in one way.
    as_rules = (is_torchdynamo_exporting() or kv_length > MATRIX_KEYS) and _models.passes_mask_on(config)
    rules = None
    if not use_vmap and (as_rules or not traced or mask_function is masking_utils.bidirectional_mask_function):
        causal = allow_is_bidirectional_skip is None
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        rules = find_rules(
            Request(*sizes, mask_function, attention_mask, causal, local_size, skippable, config, device, traced)
        )
    if rules is None:
        matrix = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,  # type: ignore[arg-type]
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        rules, as_rules = {"mask": matrix}, as_rules and not use_vmap
    elif not skippable and q_length > 1 and "row_offsets" not in rules:
        as_rules = False  # Nothing in the pattern forbids the skip, so the caller has, and wants the matrix.
    return Rules(rules, shape, dtype, device) if as_rules else _matrix(rules, shape, dtype, device, traced)


def _matrix(
    rules: dict[str, Any], shape: Shape, dtype: torch.dtype, device: torch.device | str, traced: bool
) -> Tensor:
    mask = visible(rules, torch.arange(shape[2], device=device), shape[3])
    # With padding alone, one row could serve all queries, but then an edit of one query's row would change them all.
    mask = mask.expand(shape[0], -1, -1, -1) if is_torchdynamo_exporting() else mask.expand(shape)
    if traced:
        return _additive(mask, dtype).expand(shape)
    with torch.inference_mode(False):  # In that mode a tensor would not count its changes.
        matrix = _additive(mask, dtype).expand(shape)
    if _private.version(matrix) is not None:
        _origins[matrix.untyped_storage()] = _state(matrix), rules
    return matrix
