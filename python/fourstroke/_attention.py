"""Attention, the mass of its keys, and the merge of partial results."""

from collections.abc import Iterable
from typing import Any, Literal, Unpack, overload

import numpy as np
from numpy import ndarray

from fourstroke import _core
from fourstroke._arrays import is_torch_tensor
from fourstroke._options import Array, ArrayLike, Layout, Options, spell_out_options
from fourstroke._plan import Plan as Plan  # Pickled plans name this module.

_autograd: Any = None


def _import_autograd() -> Any:
    """Late, because it imports PyTorch, and once, because the statement takes a tenth of a tiny call."""
    global _autograd
    import fourstroke.torch._autograd

    _autograd = fourstroke.torch._autograd
    return _autograd


@overload
def attention(
    q: Array,
    k: ArrayLike,
    v: ArrayLike,
    *,
    out: Array | None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Array: ...
@overload
def attention(
    q: Array,
    k: ArrayLike,
    v: ArrayLike,
    *,
    out: Array | None = None,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: ArrayLike, v: ArrayLike, *, out: Array | None = None, return_lse: bool, **options: Unpack[Options]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array,
    k: ArrayLike,
    v: ArrayLike,
    *,
    out: Array | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """softmax(scale * q k^T) v, with the array type, dtype and layout of q. Inputs are never copied.

    Query head h reads KV head h // (Hq / Hkv). All restrictions intersect; a row that sees no key gives zeros.
    Each of q, k and v may have its own float type, or be a Quantized. With PyTorch tensors, autograd gives the
    gradients of q, k, v, an additive mask and sinks, through both the result and the lse.

    Args:
        layout: "bshd", "bhsd", or "thd" for packed sequences.
        scale: By default 1 / sqrt(D).
        causal: A query at position p sees keys j <= p.
        q_offset: Query i stands at position i + q_offset; an int or [B]. By default, keys minus queries.
        window: (left, right), ends included; None for an open side.
        keep_first: Keys below this index stay visible outside the window.
        chunk: A query sees only the keys of its own chunk of positions.
        mask: Boolean (True = visible) or additive; broadcasts to [B, Hq, Sq, Sk].
        softcap: A score s becomes softcap * tanh(s / softcap).
        alibi_slopes: [Hq] or [B, Hq]; adds -slope * |p - j|.
        sinks: [Hq]; one more logit in each head's denominator.
        kv_lens, kv_starts: [B]; the valid keys are kv_starts <= j < kv_lens.
        cu_seqlens_q, cu_seqlens_k: [B + 1], with "thd"; where each sequence starts.
        block_table: [B, pages]; the batch axis of k and v then counts pages.
        block_mask, block_size: Boolean, broadcasts to [B, Hq, row blocks, key blocks]; (rows, keys) of one block.
        indices: [B, Sq, n] ("thd": [T, n]); the only keys that each query sees. Negative entries are unused.
            For each KV head, [B, Hkv, Sq, n] ("thd": [Hkv, T, n]).
        dropout_p: The chance that a weight is dropped; the others grow by 1 / (1 - dropout_p).
        seed: Chooses what is dropped. By default it is drawn from PyTorch's generator for its tensors, and from
            NumPy's global one for other arrays.
        q_rope, k_rope: More columns of q and k, in tensors of their own. For Ascend and the reference.
        out: An array to write the result into. It may have a float type of its own.
        out_format: Return a Quantized in this format, with scales for each row.
        return_lse: Also return each row's log-sum-exp: float32, [B, Hq, Sq] ("thd": [Hq, T]).
        backend: "auto", or a name from info()["backends"].
        precision: "exact" keeps the tolerance of the result's type. "fast" lets products run on bfloat16 or integer
            instructions, for a relative L2 error of at most 1e-2 on normal data.

    Raises:
        ValueError, TypeError: On bad input, before anything is written.
    """
    if type(q) is not ndarray and is_torch_tensor(q):
        return (_autograd or _import_autograd()).attention(q, k, v, out, return_lse, options)
    if options.get("dropout_p") and options.get("seed") is None:
        options["seed"] = int(np.random.randint(2**63 - 1, dtype=np.int64))
    return _core.attention(q, k, v, out, return_lse, options)


spell_out_options(attention)


def key_mass(q: Array, k: ArrayLike, **options: Unpack[Options]) -> Array:
    """Each key's softmax weight, summed over the queries: float32 [B, Hq, Sk], with the Sk of a mask.

    It takes the options of attention(), except dropout_p and out_format. Memory is linear, and there is no gradient.
    """
    mass: Array = _core.key_mass(q, k, options)
    return mass


def merge(outs: Iterable[Array], lses: Iterable[Array], *, layout: Layout = "bshd") -> tuple[Array, Array]:
    """Joins results for the same queries over disjoint sets of keys into one (out, lse)."""
    return _core.merge(list(outs), list(lses), layout)
