"""key_mass, and indices for each KV head."""

import fourstroke as fs
import numpy as np
import oracle
import pytest
from oracle import normal

RANDOM = np.random.default_rng(0)
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "scale": 0.5},
    "window": {"window": (30, 4), "keep_first": 3, "softcap": 2.0},
    "lengths": {"kv_lens": np.array([100, 0]), "kv_starts": np.array([7, 0]), "causal": True},
    "sinks": {"sinks": normal(6), "alibi_slopes": np.abs(normal(6)) / 8},
    "mask": {"mask": np.where(RANDOM.random((2, 1, 45, 150)) < 0.5, normal(150), -np.inf)},
    "blocks": {"block_mask": RANDOM.random((6, 3, 5)) < 0.5, "block_size": (16, 32)},
    "indices": {"indices": RANDOM.integers(-20, 150, (2, 45, 40))},
}


def exact_mass(q, k, **options):
    """With the identity as V, the result is the weights."""
    identity = np.broadcast_to(np.eye(k.shape[1])[None, :, None], (*k.shape[:3], k.shape[1]))
    return oracle.attention(q, k, identity, **options)[0].sum(1)


@pytest.mark.parametrize("backend", ["auto", "cpu:portable", "reference"])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_mass_is_the_sum_of_the_weights(name, backend):
    q, k = normal(2, 45, 6, 16), normal(2, 150, 2, 16)
    oracle.assert_close(fs.key_mass(q, k, backend=backend, **OPTIONS[name]), exact_mass(q, k, **OPTIONS[name]))


def test_other_layouts_types_and_storage():
    q, k = normal(2, 20, 4, 32), normal(2, 48, 2, 32)
    mass = fs.key_mass(q, k)
    np.testing.assert_array_equal(fs.key_mass(q.swapaxes(1, 2), k.swapaxes(1, 2), layout="bhsd"), mass)
    pages = k.reshape(6, 16, 2, 32)[::-1]
    np.testing.assert_array_equal(fs.key_mass(q, pages, block_table=[[5, 4, 3], [2, 1, 0]]), mass)
    packed = {"layout": "thd", "cu_seqlens_q": [0, 20, 40], "cu_seqlens_k": [0, 48, 96]}
    np.testing.assert_array_equal(fs.key_mass(q.reshape(40, 4, 32), k.reshape(96, 2, 32), **packed), mass)
    half, codes = q.astype(np.float16), fs.quantize(k, "int8", role="k")
    oracle.assert_close(fs.key_mass(half, codes), exact_mass(half, codes.dequantize()))
    assert not fs.key_mass(q[:, :0], k).any() and fs.key_mass(q, k[:, :0]).shape == (2, 4, 0)


def test_bad_input_is_named():
    q, k = normal(1, 4, 2, 8), normal(1, 9, 2, 8)
    for message, options in {"dropout_p": {"dropout_p": 0.1}, "out_format": {"out_format": "int8"}}.items():
        with pytest.raises(ValueError, match=message):
            fs.key_mass(q, k, **options)
    with pytest.raises(ValueError, match="has no key_mass"):
        fs.key_mass(q, k, backend="cuda")
    with pytest.raises(ValueError, match="head width"):
        fs.key_mass(q, k[..., :4])


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("queries, group, keys, count", [(1, 4, 3000, 1500), (5, 1, 200, 30), (2, 40, 200, 150)])
def test_each_kv_head_may_have_its_own_indices(queries, group, keys, count, backend):
    q, k, v = normal(2, queries, 3 * group, 16), normal(2, keys, 3, 16), normal(2, keys, 3, 8)
    indices = np.random.default_rng(1).integers(-9, keys, (2, 3, queries, count))
    chosen = (indices[..., None] == np.arange(keys)).any(3).repeat(group, axis=1)
    out = fs.attention(q, k, v, indices=indices, causal=True, backend=backend)
    oracle.assert_close(out, oracle.attention(q, k, v, mask=chosen, causal=True)[0])
    np.testing.assert_allclose(fs.key_mass(q, k, indices=indices), fs.key_mass(q, k, mask=chosen), rtol=1e-5)

    packed = {"layout": "thd", "cu_seqlens_q": [0, queries, 2 * queries], "cu_seqlens_k": [0, keys, 2 * keys]}
    flat = [x.reshape(-1, *x.shape[2:]) for x in (q, k, v)]
    by_head = indices.swapaxes(0, 1).reshape(3, -1, count)
    together = fs.attention(*flat, indices=by_head, causal=True, backend=backend, **packed)
    np.testing.assert_array_equal(together.reshape(out.shape), out)
    shared = [fs.attention(q, k, v, indices=one, backend=backend) for one in (indices[:, :1], indices[:, 0])]
    np.testing.assert_array_equal(*shared)


def test_indices_for_each_head_are_checked():
    q, k, v = oracle.qkv()
    indices = np.zeros((2, 2, 5, 3), np.int32)
    with pytest.raises(ValueError, match=r"expected \[2, 2, 5, 3\]"):
        fs.attention(q, k, v, indices=indices.repeat(2, axis=1))
    with pytest.raises(ValueError, match="differ between KV heads"):
        fs.plan(q, k, v, indices=indices[:, 0]).run(q, k, v, indices=indices)
    indices[1, 1, 4, 2] = 40
    with pytest.raises(ValueError, match="indices holds 40"):
        fs.attention(q, k, v, indices=indices)
