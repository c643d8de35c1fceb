"""What the plug-in declines, how it fails, and how it is loaded."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import test_group_query_attention
import test_multi_head_attention
import test_standard_attention
from nodes import OURS, PLUGIN, SEEDS, STOCK, Node, session_options, taken_by
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(values):
    return np.array(values, np.int32)


def changed(node, attributes=None, outputs=None, **inputs):
    """An input of None is taken away."""
    inputs = {name: x for name, x in (node.inputs | inputs).items() if x is not None}
    return replace(
        node, inputs=inputs, attributes=node.attributes | (attributes or {}), outputs=outputs or node.outputs
    )


TOKENS, CACHE, TABLE = floats(1, 3, 32), floats(1, 2, 8, 16), floats(8, 8)
PAST = {"past_key": CACHE, "past_value": CACHE}
QKV = {"query": TOKENS, "key": TOKENS, "value": TOKENS}
GQA = Node(
    "GroupQueryAttention",
    QKV | PAST | {"seqlens_k": integers([4]), "total_sequence_length": integers(5)},
    {"num_heads": 2, "kv_num_heads": 2},
    3,
)
ROTARY = changed(GQA, {"do_rotary": 1}, cos_cache=TABLE, sin_cache=TABLE)
MHA = Node("MultiHeadAttention", QKV, {"num_heads": 2})
STANDARD = Node("Attention", {"Q": CACHE, "K": CACHE, "V": CACHE})
WIDE, CODES, ONE = floats(1, 3, 2080), CACHE.astype(np.int8), np.ones(1, np.float32)
QUANTIZED = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}

DECLINED = [
    (changed(GQA, {"qk_output": 1}, outputs=4), "attribute qk_output"),
    (changed(GQA, {"sliding_window_cache": 1, "local_window_size": 4}), "attribute sliding_window_cache"),
    (changed(GQA, QUANTIZED, past_key=CODES, past_value=CODES, k_scale=ONE, v_scale=ONE), "attribute k?v?_"),
    (changed(GQA, query_seqlens=integers([3])), "input 16"),
    (changed(GQA, {"local_window_size": 0}), "window is empty"),
    (changed(GQA, {"softcap": -1.0}), "attribute softcap"),
    # The runtime itself rejects an attribute that it does not know, unless the name begins like this one.
    (changed(GQA, {"__future": 0}), "attribute __future is unknown"),
    (changed(MHA, **PAST), "a past but no present"),
    (changed(MHA, outputs=4), "output 3"),
    (changed(MHA, outputs=3, past_sequence_length=integers([2]), **PAST), "input 8"),
    (replace(changed(MHA, query=WIDE, key=WIDE, value=WIDE), static=True), "too wide"),
    (changed(STANDARD, outputs=4), "output 3"),
    (changed(STANDARD, {"softmax_precision": 11}), "attribute softmax_precision"),
]


@pytest.mark.parametrize(("node", "reason"), DECLINED)
def test_a_declined_node_runs_as_without_us_and_says_why(node, reason, capfd):
    session = ort.InferenceSession(node.model(), session_options(OURS), enable_fallback=False)
    assert re.search(f"Fourstroke leaves {node.op} to the runtime: .*{reason}", capfd.readouterr().err)
    assert taken_by(session, OURS) == []
    assert taken_by(session, STOCK) == [node.op]
    if reason != "a past but no present":  # The runtime's own result for that node differs from run to run.
        np.testing.assert_array_equal(session.run(None, node.inputs)[0], node.run(STOCK)[0])


BAD = [
    (changed(GQA, query=floats(1, 3, 33)), "query has shape"),
    (changed(GQA, query=floats(1, 3, 2, 1, 16)), "more than 4 axes"),
    (changed(GQA, query=floats(1, 3, 4096)), "head_dim from 1 to 1024"),
    (changed(GQA, key=floats(1, 2, 32)), "key has shape"),
    (changed(GQA, past_value=floats(1, 2, 7, 16)), "past_value has shape"),
    (changed(GQA, seqlens_k=integers([8])), "seqlens_k holds 8"),
    (changed(GQA, seqlens_k=integers([1])), "seqlens_k holds 1"),
    (changed(GQA, seqlens_k=integers([2**31 - 1])), "seqlens_k holds"),
    (changed(GQA, seqlens_k=integers([4, 4])), "one number for each sequence"),
    (changed(GQA, total_sequence_length=integers(2**31 - 1)), "total_sequence_length is"),
    (changed(GQA, total_sequence_length=integers([])), "total_sequence_length is"),
    (changed(GQA, attention_bias=floats(1, 1, 3, 4)), "attention_bias has shape"),
    (changed(GQA, attention_bias=floats(1, 1, 3, 5), seqlens_k=integers([6])), "beyond attention_bias"),
    (changed(GQA, head_sink=floats(3)), "head_sink has shape"),
    (changed(ROTARY, sin_cache=None), "sin_cache is missing"),
    (changed(ROTARY, sin_cache=floats(4, 8)), "a position lies outside"),
    (changed(ROTARY, cos_cache=floats(8, 9), sin_cache=floats(8, 9)), "cos_cache needs"),
    (changed(ROTARY, position_ids=np.array([[0, -1, 2]])), "a position lies outside"),
    (changed(ROTARY, position_ids=np.array([[0, 1, 2**63 - 1]])), "a position lies outside"),
    (changed(ROTARY, position_ids=np.array([[0, 1]])), "position_ids has fewer"),
    (changed(MHA, bias=floats(95)), "bias has shape"),
    (changed(MHA, key_padding_mask=integers([[1, 1]])), "key_padding_mask has shape"),
    (changed(MHA, key_padding_mask=integers([1, 1])), "key_padding_mask has shape"),
    (changed(MHA, attention_bias=floats(1, 3, 3, 3)), "attention_bias has shape"),
    (changed(STANDARD, attn_mask=floats(8, 9)), "mask"),
    (changed(STANDARD, Q=floats(1, 3, 8, 16)), "heads"),
    (changed(STANDARD, Q=TOKENS, K=TOKENS, V=TOKENS), "Q has shape"),
    (changed(STANDARD, nonpad_kv_seqlen=np.array([9])), "nonpad_kv_seqlen holds 9"),
]


@pytest.mark.parametrize(("node", "message"), BAD)
def test_a_bad_tensor_is_an_error_that_names_it(node, message):
    session = node.session()
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, node.inputs)


def damaged(x, rng):
    if x.dtype.kind == "i" and rng.random() < 0.5:
        return np.array(rng.choice([-(2**31), -1, 0, 1, 7, 400, 2**31 - 1], x.shape), x.dtype)
    shape = list(x.shape)
    if shape and rng.random() < 0.8:
        axis = rng.integers(len(shape))
        shape[axis] = rng.choice([0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis]])
    else:
        shape = shape[1:] if rng.random() < 0.5 else [*shape, 1]
    return np.zeros(shape, x.dtype)


@pytest.mark.parametrize("tests", [test_group_query_attention, test_multi_head_attention, test_standard_attention])
@pytest.mark.parametrize("seed", SEEDS[::10])
def test_damaged_inputs_leave_the_session_whole(tests, seed):
    node, rng = tests.random_node(seed), np.random.default_rng(seed)
    session, quiet = node.session(), ort.RunOptions()
    quiet.log_severity_level = 4
    before, errors = session.run(None, node.inputs), 0
    for name in list(node.inputs) * 6:
        try:
            session.run(None, node.inputs | {name: damaged(node.inputs[name], rng)}, quiet)
        except InvalidArgument:
            errors += 1
    assert errors > 0
    np.testing.assert_equal(session.run(None, node.inputs), before)


@pytest.mark.parametrize(("queries", "keys"), [((0, 3), (0, 3)), ((1, 0), (1, 3)), ((1, 3), (1, 0))])
def test_empty_tensors(queries, keys):
    node = changed(MHA, query=floats(*queries, 32), key=floats(*keys, 32), value=floats(*keys, 32), bias=floats(96))
    for outputs in 1, 3:
        padded = changed(node, outputs=outputs, key_padding_mask=np.ones(keys, np.int32))
        np.testing.assert_array_equal(padded.run()[0], np.zeros((*queries, 32), np.float32), strict=True)


def test_a_present_that_overlaps_its_past_is_refused():
    node = changed(STANDARD, outputs=3, **PAST)
    session, memory = node.session(), floats(1, 2, 16, 16)
    binding = session.io_binding()
    for name, x in (node.inputs | {"past_key": memory.reshape(2, 2, 8, 16)[:1]}).items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("present_key", "cpu", 0, np.float32, memory.shape, memory.ctypes.data)
    binding.bind_output("output")
    with pytest.raises(RuntimeError, match="past and present overlap"):
        session.run_with_iobinding(binding)


def run_with_little_memory():
    """Raises the limit until the run succeeds. The output takes 16 MB, and so does each tensor with its bias added."""
    import resource

    x = np.ones((2048, 2, 1024), np.float32)
    node = changed(MHA, query=x, key=x, value=x, bias=np.zeros(3072, np.float32))
    session, unlimited = node.session(threads=1), resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for megabytes in range(4, 400, 8):
        resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), unlimited[1]))
        try:
            (out,) = session.run(None, node.inputs)
        except (Fail, RuntimeException, MemoryError) as error:
            print("failed:", error)
        else:
            return print("mean:", out.mean())


def in_new_process(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, cwd=Path(__file__).parent, env=os.environ | environment, capture_output=True, text=True
    )


def test_a_failed_allocation_is_an_error_and_the_session_recovers():
    result = in_new_process("import nodes, test_provider; test_provider.run_with_little_memory()")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Failed to allocate") > 4
    assert result.stdout.endswith("mean: 1.0\n")


def test_an_unknown_instruction_set_fails_the_registration():
    result = in_new_process("import nodes", FOURSTROKE_ISA="abacus")
    assert result.returncode == 1
    assert "abacus" in result.stderr


def test_the_two_lines_of_the_readme(tmp_path):
    code = re.search(r"```python.*?\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "model.onnx").write_bytes(MHA.model())
    code = code.replace("/path/to/fourstroke", str(PLUGIN.parents[2]))
    result = in_new_process(f"import os; os.chdir({str(tmp_path)!r})\n{code}print(session.get_providers())")
    assert result.stdout == f"{[OURS, STOCK]}\n", result.stderr


def long_node():
    x = floats(2, 300, 256)
    return changed(MHA, {"unidirectional": 1}, query=x, key=x, value=x, bias=floats(768))


@pytest.mark.parametrize("threads", [2, 5])
def test_bits_do_not_depend_on_the_size_of_the_pool(threads):
    np.testing.assert_equal(long_node().run(threads=threads), long_node().run(threads=1))


def test_it_starts_no_thread():
    node = long_node()
    session = node.session()
    before = set(os.listdir("/proc/self/task"))
    session.run(None, node.inputs)
    assert set(os.listdir("/proc/self/task")) <= before


def test_one_session_runs_on_several_threads_at_once():
    node = long_node()
    session = node.session()
    feeds = [node.inputs | {"value": node.inputs["value"] + shift} for shift in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    np.testing.assert_equal(results, [session.run(None, feed) for feed in feeds])


def test_only_the_entry_points_are_exported():
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", PLUGIN], text=True)
    assert symbols.split() == ["CreateEpFactories", "ReleaseEpFactory"]
