"""The error and the work that run and bench report, against whole results of the reference."""

import fourstroke as fs
import numpy as np
import pytest
from fourstroke._tools.accuracy import Sample, relative_error, tolerance
from fourstroke._tools.workload import Shape, normal, visible_flops


def random_call(seed):
    """Any mix of options. V has one column for each key, so that a result shows which keys each row saw."""
    rng = np.random.default_rng(seed)
    layout = ["bshd", "bhsd", "thd"][seed % 3]
    batch, heads, queries, keys = 3, 4, 5, 12
    shape = Shape(batch, heads, 2, queries, keys, 8, keys, "float32", layout)
    q, k, v = shape.random(seed)
    one_hot = np.eye(keys, dtype=np.float32)
    v[...] = {"bshd": one_hot[:, None], "bhsd": one_hot, "thd": np.tile(one_hot, (batch, 1))[:, None]}[layout]
    options = shape.layout_options()
    if rng.random() < 0.4:
        if layout == "thd":
            k, v = (cache.reshape(batch, keys, 2, -1) for cache in (k, v))
            del options["cu_seqlens_k"]
        options["block_table"] = rng.permutation(batch)[:, None]
    elif layout == "thd":
        options["cu_seqlens_k"] = np.array([2, 9, 21, 33])
    if layout == "thd":
        options["cu_seqlens_q"] = np.array([1, 6, 6, 9])
    additive = np.where(rng.random((heads, 1, keys)) < 0.2, -np.inf, rng.standard_normal((heads, 1, keys)))
    by_head = [2] if seed % 2 else []
    index_axes = [*by_head, len(q)] if layout == "thd" else [batch, *by_head, queries]
    extras = [
        {"causal": True},
        {"q_offset": rng.integers(0, 8, batch) if seed % 2 else 4},
        {"window": (3, 2), "keep_first": 1},
        {"chunk": 6},
        {"mask": additive if seed % 2 else rng.random((batch, 1, queries, keys)) < 0.8},
        {"scale": 0.2, "softcap": 2.0},
        {"alibi_slopes": rng.random((batch, heads))},
        {"sinks": rng.standard_normal(heads)},
        {"kv_lens": np.array([7, 2, 11]), "kv_starts": np.array([0, 2, 3])},
        {"block_mask": rng.random((heads, 3, 3)) < 0.8, "block_size": (2, 4)},
        {"indices": np.argsort(rng.random((*index_axes, keys)))[..., :8] - 1},
    ]
    for extra in extras:
        options |= extra if rng.random() < 0.3 else {}
    return (q, k, v), options


@pytest.mark.parametrize("seed", range(90))
def test_sampled_rows_and_counted_work_agree_with_the_reference(seed):
    tensors, options = random_call(seed)
    exact = fs.attention(*(tensor.astype(np.float64) for tensor in tensors), backend="reference", **options)
    sample = Sample(*tensors, options)
    assert sample.error(exact, options["layout"]) < 1e-14
    assert sample.error(exact + 1e-3, options["layout"]) > 1e-3
    assert visible_flops(*tensors, options) == 2 * np.count_nonzero(exact) * (8 + 12)


def test_a_nan_is_right_only_where_the_reference_has_one():
    exact = np.array([3.0, 4.0, np.nan, -np.inf])
    assert relative_error(np.array([3.0, 4.5, np.nan, -np.inf]), exact) == pytest.approx(0.1)
    assert np.isnan(relative_error(np.array([np.nan, 4.0, np.nan, -np.inf]), exact))
    assert np.isnan(relative_error(np.array([3.0, 4.0, 0.0, -np.inf]), exact))


def test_tolerances():
    exact = np.array([1 + 2**-12])
    assert tolerance(exact, np.dtype("float32")) == 5e-6
    assert tolerance(exact, np.dtype("float16")) == pytest.approx(2 * 2**-12, rel=1e-3)


def test_generated_values_are_normal_aligned_and_not_repeated_between_tensors():
    rng = np.random.default_rng(0)
    first, second = (normal((300, 1000), "float32", rng) for _ in range(2))
    assert first.ctypes.data % 64 == 0
    assert (first.mean(), first.std(), np.mean(first * second)) == pytest.approx((0, 1, 0), abs=0.01)
