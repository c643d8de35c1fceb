"""Attention by its definition, in NumPy and float64, with the whole score matrix. Shares nothing with the library."""

from itertools import pairwise

import numpy as np


def attention(q, k, v, *, layout="bshd", **options):
    """Takes the options of fourstroke.attention, and returns (out, lse) in float64."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    if layout == "bhsd":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    out = np.zeros(q.shape[:-1] + v.shape[-1:])
    lse = np.full(q.shape[:-1], -np.inf)
    places = [slice(*ends) for ends in pairwise(options["cu_seqlens_q"])] if layout == "thd" else range(len(q))
    for b, place in enumerate(places):
        own = _options_of_sequence(b, place, options)
        out[place], lse[place] = _one_sequence(q[place], _stored(k, b, options), _stored(v, b, options), **own)
    return (out.swapaxes(1, 2) if layout == "bhsd" else out), lse.swapaxes(-1, -2)


def _stored(cache, b, options):
    """The keys or values of sequence b, as [keys, Hkv, D]."""
    table, offsets = options.get("block_table"), options.get("cu_seqlens_k")
    if table is not None:
        gathered = cache[np.clip(table[b], 0, len(cache) - 1)].reshape(-1, *cache.shape[2:])
        return gathered if offsets is None else gathered[: offsets[b + 1] - offsets[b]]
    return cache[b] if offsets is None else cache[offsets[b] : offsets[b + 1]]


def _options_of_sequence(b, place, options):
    ranks = {"q_offset": 1, "kv_lens": 1, "kv_starts": 1, "alibi_slopes": 2, "mask": 4, "block_mask": 4}
    own = {}
    for name, value in options.items():
        if value is None or name in ("cu_seqlens_q", "cu_seqlens_k", "block_table"):
            continue
        if name in ranks:
            batched = np.array(value, ndmin=ranks[name])
            value = batched[b if len(batched) > 1 else 0]
        own[name] = np.asarray(value)[place] if name == "indices" else value
    return own


def _one_sequence(q, k, v, *, scale=None, softcap=None, alibi_slopes=None, mask=None, sinks=None, **rules):
    queries, heads, width = q.shape
    k, v = (x.repeat(heads // x.shape[1], axis=1) for x in (k, v))
    rules.setdefault("kv_lens", len(k))
    position = np.arange(queries)[:, None] + rules.pop("q_offset", rules["kv_lens"] - queries)
    key = np.arange(len(k))

    scores = np.einsum("ihd,jhd->hij", q, k) * (width**-0.5 if scale is None else scale)
    visible = np.broadcast_to(_visible(position, key, **rules), scores.shape)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.astype(np.float64)[:, None, None] * abs(position - key)
    if mask is not None:
        mask = mask[:, :queries, : len(k)]
        added = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
        scores, visible = scores + added, visible & (added != -np.inf)

    sink = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    logits = np.dstack([np.where(visible, scores, -np.inf), np.broadcast_to(sink[:, None, None], (heads, queries, 1))])
    peak = np.nan_to_num(logits.max(-1, keepdims=True), neginf=0)
    weights = np.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    weights = weights[..., :-1] / np.where(total == 0, 1, total)
    out = np.einsum("hij,jhd->ihd", weights, np.where(visible.any(1).T[..., None], v, 0))
    with np.errstate(divide="ignore"):
        return out, (peak + np.log(total))[..., 0].T


def _visible(
    position,
    key,
    *,
    kv_lens,
    kv_starts=0,
    causal=False,
    window=(None, None),
    keep_first=0,
    chunk=None,
    block_mask=None,
    block_size=None,
    indices=None,
):
    left, right = (np.inf if side is None else side for side in window)
    visible = ((position - left <= key) & (key <= position + right)) | (key < keep_first)
    visible = visible & (kv_starts <= key) & (key < kv_lens)
    if causal:
        visible = visible & (key <= position)
    if chunk is not None:
        visible = visible & (key // chunk == position // chunk)
    if indices is not None:
        visible = visible & (indices[:, :, None] == key).any(1)
    if block_mask is not None:
        elements = block_mask
        for axis, (size, length) in enumerate(zip(block_size, visible.shape, strict=True), start=1):
            if elements.shape[axis] > 1:
                elements = elements.take(np.arange(length) // size, axis)
        visible = visible & elements
    return visible


def rotary_tables(positions, pairs):
    angles = np.arange(positions)[:, None] * 100 ** -(np.arange(pairs) / pairs)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def rotated(x, first_position, cos, sin, interleaved):
    """x is bshd. Each pair of columns is a complex number, and is multiplied by its angle's."""
    turns = (cos + 1j * sin)[first_position : first_position + x.shape[1], None]
    pairs = np.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    x = x.astype(np.float64)
    turned = (x[..., real] + 1j * x[..., imaginary]) * turns
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def relative_error(actual, exact):
    return np.linalg.norm(actual.astype(np.float64) - exact) / np.linalg.norm(exact)


def assert_close(actual, exact):
    """The documented accuracy: relative L2 error of 5e-6 in float32; in 16 bits, twice that of rounding."""
    assert actual.shape == exact.shape
    if actual.itemsize == 2:
        allowed = 2 * np.linalg.norm(exact.astype(actual.dtype).astype(np.float64) - exact)
    else:
        allowed = (5e-6 if actual.itemsize == 4 else 1e-12) * np.linalg.norm(exact)
    assert np.linalg.norm(actual.astype(np.float64) - exact) <= allowed


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def qkv(queries=5, keys=40, dtype=np.float32):
    """A small problem in the default layout, with two sequences and groups of two."""
    return (
        normal(2, queries, 4, 16, dtype=dtype),
        normal(2, keys, 2, 16, dtype=dtype, seed=1),
        normal(2, keys, 2, 24, dtype=dtype),
    )
