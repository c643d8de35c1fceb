"""npu_fusion_attention, the operator for training."""

from typing import Any

import torch
from torch import Tensor

from fourstroke.torch._autograd import needs_gradient
from fourstroke.torch._errors import InvalidArguments, check_one_type
from fourstroke.torch_npu import _alibi, _call, _layouts, _masks
from fourstroke.torch_npu._checks import check_choice, check_numbers, check_optional_tensors, refuse, wrong_shape
from fourstroke.torch_npu._lengths import Integers, Lengths, check_range, integers, packed_lengths, token_places
from fourstroke.torch_npu._masks import UNLIMITED, Mode

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_PADDED_MODES = (0, 1, 2, 3, 4, 5, 6)
_PACKED_MODES = (0, 1, 2, 3, 4, 6, 7, 8)
#: The vendor's statistics hold each number this many times, on their last axis.
_COPIES = 8


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    prefix: Integers = None,
    actual_seq_qlen: Integers = None,
    actual_seq_kvlen: Integers = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """softmax(scale * (query key^T + pse)) value, over the keys that atten_mask and sparse_mode leave visible.

    True in atten_mask hides a key. Without atten_mask every key is visible, whatever sparse_mode is.

    Returns:
        (out, softmax_max, softmax_sum, an empty tensor, 0, 0, 0). softmax_max + log(softmax_sum) is each row's
        log-sum-exp, but softmax_max is not the row's maximum: it is the whole log-sum-exp, and softmax_sum is 1.

    Raises:
        ValueError, TypeError: On bad input, and on an argument that is not supported.
    """
    refuse("it, nor does torch_npu", padding_mask=padding_mask)
    refuse("the vendor's random numbers", dropout_mask=dropout_mask, seed=seed or None, offset=offset or None)
    check_optional_tensors(pse=pse, atten_mask=atten_mask, sink=sink)
    check_numbers(scale=scale, keep_prob=keep_prob, pre_tockens=pre_tockens, next_tockens=next_tockens)
    check_choice("input_layout", input_layout, _LAYOUTS)
    packed = input_layout == "TND"
    check_choice(f"sparse_mode in {input_layout}", sparse_mode, _PACKED_MODES if packed else _PADDED_MODES)
    check_choice(f"softmax_layout in {input_layout}", softmax_layout, ("", "TND") if packed else ("",))
    check_choice("inner_precise", inner_precise, range(4))
    if not 0 < keep_prob <= 1:
        raise InvalidArguments(f"keep_prob is {keep_prob}; expected more than 0, and at most 1")
    if sink is not None and sink.shape != (head_num,):
        raise wrong_shape("sink", sink, f"[head_num] = [{head_num}]")

    q, k, v = _operands(query, key, value, head_num, input_layout)
    lengths = _read_lengths(q, k, actual_seq_qlen, actual_seq_kvlen)
    scores = (len(lengths.queries), head_num, *(lengths.longest() if packed else (q.shape[1], k.shape[1])))
    mode = Mode.ALL if atten_mask is None else sparse_mode
    hidden = None if atten_mask is None else _full_mask(atten_mask, mode, scores, packed)
    positions = _masks.position_options(mode, pre_tockens, next_tockens, lengths)
    options = {"scale": scale, "sinks": sink, "dropout_p": 1 - keep_prob} | (lengths.packed_options() if packed else {})

    if pse is not None and _is_compressed_pse(pse, scores, packed):
        _check_causal_self_attention(mode, pre_tockens, next_tockens, hidden, lengths)
        out, lse = _alibi.attend_with_alibi(q, k, v, pse[:, :, -1].float() * scale, lengths.queries, options)
    else:
        options |= positions | {"mask": _masks.joined_mask(hidden, None if pse is None else pse.float() * scale)}
        if mode in (Mode.PREFIX, Mode.COMPRESSED_PREFIX):
            out, lse = _attend_with_prefixes(q, k, v, _read_prefixes(prefix, lengths), lengths, options)
        else:
            if not needs_gradient(q, k, v, options):
                options["out"] = _layouts.empty_result(q, v.shape[-1], input_layout)
            out, lse = _call.attend(q, k, v, return_lse=True, **options)

    if packed:
        lse = lse.T if softmax_layout == "TND" else _by_sequence(lse, lengths.queries)
    # With -inf for a row that sees no key, the merge of two such rows would be NaN.
    softmax_max = lse.clamp(min=torch.finfo(lse.dtype).min)[..., None].expand(*lse.shape, _COPIES).contiguous()
    return _layouts.laid_out(out, input_layout), softmax_max, torch.ones_like(softmax_max), q.new_empty(0), 0, 0, 0


def _operands(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    q = _layouts.split_heads("query", query, layout, heads, "head_num")
    _layouts.check_rank("key", key, layout)
    head_dim = q.shape[-1]
    if "H" in layout and (not head_dim or key.shape[-1] % head_dim):
        raise wrong_shape("key", key, f"a last axis that is a multiple of query's D, {head_dim}")
    kv_heads = key.shape[-1] // head_dim if "H" in layout else key.shape[layout.index("N")]
    k = _layouts.split_heads("key", key, layout, kv_heads, "the N of key")
    v = _layouts.split_heads("value", value, layout, kv_heads, "the N of key")
    _layouts.check_operands(q, k, v)
    check_one_type(q, k, v)
    return q, k, v


def _read_lengths(q: Tensor, k: Tensor, q_ends: Integers, k_ends: Integers) -> Lengths:
    if q.ndim == 3:
        queries = packed_lengths("actual_seq_qlen", q_ends, len(q))
        return Lengths(queries, packed_lengths("actual_seq_kvlen", k_ends, len(k), len(queries)))
    for name, ends in (("actual_seq_qlen", q_ends), ("actual_seq_kvlen", k_ends)):
        if integers(name, ends):
            raise InvalidArguments(f"{name} is given; expected it only with input_layout TND")
    return Lengths([q.shape[1]] * len(q), [k.shape[1]] * len(q))


def _full_mask(mask: Tensor, mode: int, scores: tuple[int, ...], packed: bool) -> Tensor | None:
    """The mask as [B or 1, N or 1, Sq, Skv], or None if it is a compressed one."""
    _masks.check_mask_type(mask)
    if mode not in (Mode.DEFAULT, Mode.ALL, Mode.PREFIX):
        _masks.check_compressed(mask, mode)
        return None
    batch, heads, *matrix = scores
    shapes = [matrix] if packed else [matrix, [1, 1, *matrix], [batch, 1, *matrix], [batch, heads, *matrix]]
    if list(mask.shape) not in shapes:
        raise wrong_shape("atten_mask", mask, f"{' or '.join(map(str, shapes))} in sparse_mode {mode}")
    return mask if mask.ndim == 4 else mask[None, None]


def _is_compressed_pse(pse: Tensor, scores: tuple[int, ...], packed: bool) -> bool:
    """Refuses a pse that is neither full nor compressed."""
    _masks.check_bias_type("pse", pse)
    batch, heads, queries, keys = scores
    full = [] if packed else [queries, 1]
    rows = [*full, _alibi.ROWS] if packed or queries > _alibi.ROWS else full
    if pse.shape not in [(entries, heads, count, keys) for entries in (batch, 1) for count in rows]:
        raise wrong_shape("pse", pse, f"[{batch} or 1, {heads}, {' or '.join(map(str, rows))}, {keys}]")
    return pse.shape[2] not in full


def _check_causal_self_attention(
    mode: int, pre_tokens: int, next_tokens: int, hidden: Tensor | None, lengths: Lengths
) -> None:
    causal_band = mode == Mode.DEFAULT and next_tokens == 0 and pre_tokens >= max([0, *lengths.queries])
    if lengths.queries != lengths.keys or not (causal_band or mode in (Mode.TOP_LEFT, Mode.BOTTOM_RIGHT)):
        raise InvalidArguments(
            f"pse is compressed to {_alibi.ROWS} rows; expected as many keys as queries in each sequence, and a causal "
            "atten_mask: sparse_mode 2 or 3, or 0 with next_tockens=0 and no limit in pre_tockens"
        )
    if hidden is not None:
        _masks.check_triangle(hidden, "a compressed pse")


def _read_prefixes(prefix: Integers, lengths: Lengths) -> list[int]:
    prefixes = integers("prefix", prefix)
    if len(prefixes) != len(lengths.keys):
        raise InvalidArguments(
            f"prefix has {len(prefixes)} entries; sparse_mode 5 and 6 expect one for each of {len(lengths.keys)} "
            "sequences"
        )
    check_range("prefix", prefixes, lengths.keys)
    return prefixes


def _attend_with_prefixes(
    q: Tensor, k: Tensor, v: Tensor, prefixes: list[int], lengths: Lengths, options: dict[str, Any]
) -> Any:
    """keep_first is one number for a whole call, so sequences whose prefixes differ get a call each."""
    if len(set(prefixes)) <= 1:
        return _call.attend(q, k, v, keep_first=max(prefixes, default=0), return_lse=True, **options)
    packed = q.ndim == 3
    if packed:  # The last call takes the tokens that are in no sequence.
        qs = torch.split(q, [*lengths.queries[:-1], len(q) - sum(lengths.queries[:-1])])
        ks, vs = (torch.split(x[: sum(lengths.keys)], lengths.keys) for x in (k, v))
    else:
        qs, ks, vs = (torch.split(x, 1) for x in (q, k, v))
    mask = options["mask"]
    results = []
    for index, prefix in enumerate(prefixes):
        own = slice(index, index + 1)
        if packed:
            options |= Lengths(lengths.queries[own], lengths.keys[own]).packed_options()
        elif mask is not None and len(mask) > 1:
            options["mask"] = mask[own]
        results.append(_call.attend(qs[index], ks[index], vs[index], keep_first=prefix, return_lse=True, **options))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, 1 if packed else 0)


def _by_sequence(lse: Tensor, lengths: list[int]) -> Tensor:
    """The vendor's default order for packed statistics: an [N, S] block for each sequence, in the shape [T, N]."""
    heads, tokens = lse.shape
    begin, length, index = token_places(lengths, tokens, lse.device)
    places = begin * heads + torch.arange(heads, device=lse.device)[:, None] * length + index
    return lse.new_empty(lse.numel()).scatter(0, places.flatten(), lse.flatten()).view(tokens, heads)
