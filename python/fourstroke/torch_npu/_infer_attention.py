"""npu_fused_infer_attention_score, the operator for prefill and decode."""

import math
from typing import Any

import torch
from torch import Tensor

from fourstroke.torch._autograd import needs_gradient
from fourstroke.torch._errors import InvalidArguments, MixedTypes, check_one_type
from fourstroke.torch_npu import _antiquant, _call, _layouts, _masks
from fourstroke.torch_npu._checks import (
    check_choice,
    check_numbers,
    check_optional_tensors,
    check_sizes,
    check_together,
    refuse,
    wrong_shape,
)
from fourstroke.torch_npu._lengths import Integers, Lengths, integers, offsets, packed_lengths, padded_lengths
from fourstroke.torch_npu._masks import UNLIMITED, Mode

#: In a name of two parts, the second is the result's layout.
_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Integers = None,
    actual_seq_lengths_kv: Integers = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Integers = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """softmax(scale * (query key^T + query_rope key_rope^T) + pse_shift) value, over the visible keys.

    True in atten_mask hides a key. With one query for each sequence, no T axis and no rope, sparse_mode, pre_tokens
    and next_tokens have no effect.

    Returns:
        (out, softmax_lse). The lse is [B, N, Sq, 1] or [T, N, 1], and empty without softmax_lse_flag. A row that is
        padding or sees no key gives zeros, and an lse of +inf.

    Raises:
        ValueError, TypeError: On bad input, and on an argument that is not supported.
    """
    refuse("an int8 query", dequant_scale1=dequant_scale1, quant_scale1=quant_scale1, dequant_scale2=dequant_scale2)
    refuse("an int8 result", quant_scale2=quant_scale2, quant_offset2=quant_offset2)
    refuse("left padding", query_padding_size=query_padding_size, kv_padding_size=kv_padding_size)
    refuse(
        "a shared prefix",
        key_shared_prefix=key_shared_prefix,
        value_shared_prefix=value_shared_prefix,
        actual_shared_prefix_len=integers("actual_shared_prefix_len", actual_shared_prefix_len) or None,
    )
    refuse("a quantized key_rope", key_rope_antiquant_scale=key_rope_antiquant_scale)
    check_optional_tensors(pse_shift=pse_shift, atten_mask=atten_mask, block_table=block_table)
    check_numbers(scale=scale, pre_tokens=pre_tokens, next_tokens=next_tokens)
    check_together(query_rope=query_rope, key_rope=key_rope)
    check_choice("input_layout", input_layout, _LAYOUTS)
    check_choice("sparse_mode", sparse_mode, range(5))
    check_choice("inner_precise", inner_precise, range(4))

    layout, _, out_layout = input_layout.partition("_")
    out_layout = out_layout or layout
    paged = block_table is not None
    kv_heads = num_key_value_heads or num_heads

    def like_query(name: str, x: Tensor) -> Tensor:
        return _layouts.split_heads(name, x, layout, num_heads, "num_heads")

    def like_key(name: str, x: Tensor) -> Tensor:
        if paged:
            return _layouts.split_pages(name, x, kv_heads, block_size)
        return _layouts.split_heads(name, x, layout, kv_heads, "num_key_value_heads")

    q, k, v = like_query("query", query), like_key("key", key), like_key("value", value)
    if torch.int32 in (k.dtype, v.dtype):
        raise MixedTypes("key or value is int32, which packs int4; fourstroke.torch_npu supports only int8 AntiQuant")
    _layouts.check_operands(q, k, v, paged)
    if q.dtype is torch.int8:
        raise MixedTypes("query is int8; fourstroke.torch_npu supports int8 only for key and value")
    lengths, options = _read_lengths(q, k, actual_seq_lengths, actual_seq_lengths_kv, block_table)
    options["scale"] = scale
    if query_rope is not None and key_rope is not None:
        options |= _rope_options(q, k, like_query("query_rope", query_rope), like_key("key_rope", key_rope))

    if q.ndim == 4 and q.shape[1] == 1:
        sparse_mode, atten_mask = _rules_of_decode(sparse_mode, atten_mask, has_rope=query_rope is not None)
    if atten_mask is not None:
        _masks.check_mask_type(atten_mask)
        options |= _masks.position_options(sparse_mode, pre_tokens, next_tokens, lengths)
    elif sparse_mode != Mode.DEFAULT:
        raise InvalidArguments(f"sparse_mode is {sparse_mode}; expected an atten_mask with it")
    if atten_mask is not None and sparse_mode not in (Mode.DEFAULT, Mode.ALL):
        _masks.check_compressed(atten_mask, sparse_mode)
        atten_mask = None
    stored_keys = options["block_table"].shape[1] * block_size if paged else k.shape[1]
    options["mask"] = _read_mask(atten_mask, pse_shift, q, stored_keys)

    keys, values = _antiquant.keys_and_values(
        k,
        v,
        _antiquant.Parameters("antiquant_", antiquant_scale, antiquant_offset, antiquant_mode),
        _antiquant.Parameters("key_antiquant_", key_antiquant_scale, key_antiquant_offset, key_antiquant_mode),
        _antiquant.Parameters("value_antiquant_", value_antiquant_scale, value_antiquant_offset, value_antiquant_mode),
        paged,
    )
    check_one_type(q, keys, values)

    out, lse = _attend_to_actual_queries(q, keys, values, lengths.queries, out_layout, softmax_lse_flag, options)
    return _layouts.laid_out(out, out_layout), lse


def _read_lengths(
    q: Tensor, k: Tensor, q_lens: Integers, kv_lens: Integers, block_table: Tensor | None
) -> tuple[Lengths, dict[str, Any]]:
    """The lengths, and the options that say where each sequence is."""
    options: dict[str, Any] = {}
    if q.ndim == 4:
        queries = padded_lengths("actual_seq_lengths", None if q.shape[1] == 1 else q_lens, len(q), q.shape[1])
    else:
        queries = packed_lengths("actual_seq_lengths", q_lens, len(q))
        options = {"layout": "thd", "cu_seqlens_q": offsets(queries)}
    name, batch = "actual_seq_lengths_kv", len(queries)

    if block_table is not None:
        if block_table.dtype not in (torch.int32, torch.int64):
            raise MixedTypes(f"block_table is {block_table.dtype}; expected int32")
        if block_table.ndim != 2 or len(block_table) != batch:
            raise wrong_shape("block_table", block_table, f"[B, pages], where B is {batch}")
        if not (given := integers(name, kv_lens)):
            raise InvalidArguments(f"block_table is given; expected {name} with it")
        keys = padded_lengths(name, given, batch, block_table.shape[1] * k.shape[1])
        # A mask has to span only the pages of the longest sequence.
        pages = math.ceil(max([0, *keys]) / k.shape[1])
        options |= {"block_table": block_table[:, :pages], "kv_lens": keys}
    elif q.ndim == 3:
        keys = packed_lengths(name, kv_lens, len(k), batch)
        options["cu_seqlens_k"] = offsets(keys)
    else:
        keys = padded_lengths(name, kv_lens, batch, k.shape[1])
        if keys != [k.shape[1]] * batch:
            options["kv_lens"] = keys
    return Lengths(queries, keys), options


def _rope_options(q: Tensor, k: Tensor, q_rope: Tensor, k_rope: Tensor) -> dict[str, Tensor]:
    check_sizes("query_rope", q_rope, (*q.shape[:-1], q_rope.shape[-1]), "as query has")
    check_sizes("key_rope", k_rope, (*k.shape[:-1], q_rope.shape[-1]), "to fit key and query_rope")
    if not q.dtype == k.dtype == q_rope.dtype == k_rope.dtype:
        raise MixedTypes(
            f"query, key, query_rope and key_rope are {q.dtype}, {k.dtype}, {q_rope.dtype} and {k_rope.dtype}; "
            "fourstroke.torch_npu supports rope only with one float type for all four"
        )
    return {"q_rope": q_rope, "k_rope": k_rope}


def _rules_of_decode(mode: int, mask: Tensor | None, has_rope: bool) -> tuple[int, Tensor | None]:
    """With one query for each sequence, a full mask counts without the band, and a compressed one only with rope."""
    compressed_mode = mode not in (Mode.DEFAULT, Mode.ALL)
    if compressed_mode and has_rope:
        return mode, mask
    if mask is None or (compressed_mode and _masks.is_compressed(mask)):
        return Mode.DEFAULT, None
    return Mode.ALL, mask


def _read_mask(hidden: Tensor | None, bias: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
    """From a full atten_mask and pse_shift. Both may be padded on their last two axes."""
    if q.ndim == 3:
        refuse("a full mask or bias with a T axis, nor does torch_npu", atten_mask=hidden, pse_shift=bias)
        return None
    batch, queries, heads, _ = q.shape

    def cropped(name: str, given: Tensor, x: Tensor, heads: int) -> Tensor:
        if x.shape[:-2] not in ((batch, heads), (1, heads)) or x.shape[2] < queries or x.shape[3] < keys:
            raise wrong_shape(name, given, f"[{batch} or 1, {heads}, at least {queries}, at least {keys}]")
        return x[:, :, :queries, :keys]

    if hidden is not None:
        if hidden.ndim == 2:
            full = hidden[:, None, None] if queries == 1 else hidden[None, None]
        else:
            full = hidden[:, None] if hidden.ndim == 3 else hidden
        hidden = cropped("atten_mask", hidden, full, heads=1)
    if bias is not None:
        _masks.check_bias_type("pse_shift", bias)
        bias = cropped("pse_shift", bias, bias, heads)
    return _masks.joined_mask(hidden, bias)


def _attend_to_actual_queries(
    q: Tensor, k: Any, v: Any, q_lens: list[int], out_layout: str, with_lse: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """attention() knows no padding among the queries of a batch, so those rows are computed and then cleared."""
    padding = None
    if q.ndim == 4 and q_lens != [q.shape[1]] * len(q):
        rows = torch.arange(q.shape[1], device=q.device)
        padding = (rows >= torch.tensor(q_lens, device=q.device)[:, None])[:, :, None, None]

    ropes = [options[name] for name in ("q_rope", "k_rope") if name in options]
    trained = any(needs_gradient(x, k, v, options) for x in (q, *ropes))
    if not trained:
        options["out"] = _layouts.empty_result(q, v.shape[-1], out_layout)
    elif padding is not None:  # A NaN in the padding would reach the gradients of the keys and values.
        q = q.masked_fill(padding, 0)
        if ropes:
            options["q_rope"] = options["q_rope"].masked_fill(padding, 0)

    result = _call.attend(q, k, v, return_lse=with_lse, **options)
    out, lse = result if with_lse else (result, None)
    if padding is not None:
        out = out.masked_fill(padding, 0) if trained else out.masked_fill_(padding, 0)
    if lse is None:
        return out, q.new_empty(0, dtype=torch.float32)
    lse = (lse.T if q.ndim == 3 else lse)[..., None]
    unused = lse == -math.inf if padding is None else (lse == -math.inf) | padding.transpose(1, 2)
    return out, lse.masked_fill(unused, math.inf).contiguous()
