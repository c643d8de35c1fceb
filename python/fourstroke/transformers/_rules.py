"""Finds the options of attention() that amount to one of transformers' masks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from fourstroke.transformers import _private
from fourstroke.transformers._packing import documents

#: How many pairs of a query and a key are compared at a time.
_PAIRS = 1 << 20


@dataclass
class Request:
    """What transformers says about a mask. Queries and keys are counted from the start of the text."""

    batch: int
    queries: int
    keys: int
    q_offset: int | Tensor
    kv_offset: int
    #: Takes indices of the batch, heads, queries and keys that broadcast, and says which pairs are visible.
    function: Callable[..., Any]
    padding: Tensor | None
    causal: bool
    #: The size of the window or the chunk.
    local_size: int | None
    #: sdpa might do without this mask. transformers allows that only if it has added nothing to the basic pattern.
    skippable: bool
    config: object
    device: torch.device | str
    #: The values of tensors may differ in the next run, so nothing may depend on them.
    traced: bool


def find_rules(request: Request) -> dict[str, Any] | None:
    """Options of attention(), and for packed documents `row_offsets`. None if no rules are sure to give the mask."""
    # As an int, the offset would make torch.compile compile each step of decoding anew.
    q_offset = torch.zeros(1, dtype=torch.int64, device=request.device) + (request.q_offset - request.kv_offset)
    rules: dict[str, Any] | None
    if request.function is masking_utils.causal_mask_function:
        rules = {"causal": True, "q_offset": q_offset}
    elif request.function is masking_utils.bidirectional_mask_function:
        rules = {}
    else:
        rules = _position_rules(request, q_offset)
    return None if rules is None else rules | _padding_rules(request)


def visible(rules: dict[str, Any], queries: Tensor, keys: int) -> Tensor:
    """The boolean mask that rules stand for, for some of the queries. It broadcasts to [B, 1, len(queries), keys]."""
    key = torch.arange(keys, device=queries.device)
    position = queries[:, None] + rules.get("q_offset", 0)
    left, right = rules.get("window", (None, None))
    conditions = [rules["mask"]] if "mask" in rules else []
    if rules.get("causal"):
        conditions.append(key <= position)
    if left is not None:
        conditions.append(key >= position - left)
    if right is not None:
        conditions.append(key <= position + right)
    if "chunk" in rules:
        conditions.append(key // rules["chunk"] == position // rules["chunk"])
    if "row_offsets" in rules:
        document = documents(rules["row_offsets"], keys)[:, None]
        conditions.append(document[:, :, queries, None] == document[:, :, None])
    if "kv_lens" in rules:
        conditions.append((key >= rules["kv_starts"].view(-1, 1, 1, 1)) & (key < rules["kv_lens"].view(-1, 1, 1, 1)))
    result = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=queries.device)
    for condition in conditions:
        result = result & condition
    return result


def _position_rules(request: Request, q_offset: Tensor) -> dict[str, Any] | None:
    """Proposes the rules that transformers usually means, and checks them against the function."""
    rules: dict[str, Any] = {"causal": request.causal, "q_offset": q_offset}
    if (size := request.local_size) is not None:
        if size == getattr(request.config, "attention_chunk_size", None):
            rules["chunk"] = size
        else:
            rules["window"] = (size - 1, None) if request.causal else (size, size)
            if request.skippable and size == getattr(request.config, "sliding_window", None):
                return rules
    may_be_packed = not request.skippable and request.padding is None and request.queries == request.keys
    if request.traced and not (may_be_packed and torch.compiler.is_compiling()):
        return None
    if may_be_packed and (offsets := _document_offsets(request)) is not None:
        rules["row_offsets"] = offsets
        rules.pop("chunk", None)  # Each chunk has become a document.
    queries = torch.arange(request.queries, device=request.device)
    if request.traced:  # The compiler fuses this into one loop, which takes no memory.
        message = "Fourstroke cannot compile this model's mask without an attention_mask; pass one, even of ones"
        return rules if _private.assert_in_graph(_agree(request, rules, queries), message) else None
    blocks = queries.split(max(1, _PAIRS // max(1, request.batch * request.keys)))  # type: ignore[no-untyped-call]
    return rules if all(_agree(request, rules, block) for block in blocks) else None


def _evaluate(request: Request, queries: Tensor, keys: Tensor) -> Tensor:
    rows = torch.arange(request.batch, device=request.device).view(-1, 1, 1, 1)
    result: Tensor = request.function(rows, rows[:1], queries + request.q_offset, keys + request.kv_offset)
    return result


def _agree(request: Request, rules: dict[str, Any], queries: Tensor) -> Tensor:
    keys = torch.arange(request.keys, device=request.device)
    truth = _evaluate(request, queries.view(1, 1, -1, 1), keys.view(1, 1, 1, -1))
    return ~(truth ^ visible(rules, queries, request.keys)).any()


def _document_offsets(request: Request) -> Tensor | None:
    """[B, documents + 1]. A document starts wherever a token cannot see the one before it."""
    tokens = torch.arange(request.keys, device=request.device).view(1, 1, 1, -1)
    joined = _evaluate(request, tokens, (tokens - 1).clamp(min=0))
    numbers = (~joined).expand(request.batch, 1, 1, -1).flatten(1).cumsum(-1)
    if not request.traced and not numbers.any():
        return None
    most = request.keys if request.traced else int(numbers.max()) + 1
    return torch.searchsorted(numbers, torch.arange(most + 1, device=request.device).repeat(request.batch, 1))


def _padding_rules(request: Request) -> dict[str, Tensor]:
    """The range of each sequence's keys, or where there are holes a mask of the keys alone."""
    if request.padding is None:
        return {}
    valid = request.padding[:, request.kv_offset : request.kv_offset + request.keys].bool()
    valid = torch.nn.functional.pad(valid, (0, request.keys - valid.shape[-1]))
    if not request.traced:
        if valid.all():
            return {}
        counts, starts = valid.sum(-1), valid.to(torch.uint8).argmax(-1)
        keys = torch.arange(request.keys, device=valid.device)
        if torch.equal(valid, (keys >= starts[:, None]) & (keys < (starts + counts)[:, None])):
            return {"kv_starts": starts.expand(request.batch), "kv_lens": (starts + counts).expand(request.batch)}
    return {"mask": valid[:, None, None]}
