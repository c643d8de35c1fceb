"""ONNX Runtime's three attention operators, each where it applies. On the CPU it has none for bfloat16."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # A benchmark has no business on the network.

import onnxruntime  # type: ignore[import-untyped]

import fourstroke as fs
from fourstroke._tools.bench.problem import Form, Problem, aligned_copy
from fourstroke._tools.bench.trial import Call
from fourstroke._tools.workload import Tensor

version = str(onnxruntime.__version__)


def forms(problem: Problem) -> dict[str, Callable[[], Form]]:
    shape = problem.shape
    if shape.dtype == "bfloat16":
        return {}
    found: dict[str, Callable[[], Form]] = {}
    # It takes several new tokens after a past only for a single sequence.
    steps = shape.q_len == 1 or (problem.causal and (shape.batch == 1 or shape.q_len == shape.kv_len))
    if steps and problem.mask is None and not shape.v_in_k:
        found["GroupQueryAttention"] = lambda: _group_query(problem)
    if shape.dtype == "float32" and problem.full and not shape.v_in_k:
        found["MultiHeadAttention"] = lambda: _multi_head(problem)
    if problem.has_room_for_scores():
        found["Attention"] = lambda: _standard(problem)
    return found


class _Operator:
    """A graph of one node."""

    def __init__(self, name: str, inputs: dict[str, Tensor], outputs: Sequence[str], **attributes: Any) -> None:
        helper = onnx.helper

        def declare(name: str, dtype: np.dtype[Any]) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

        domain = "" if name == "Attention" else "com.microsoft"
        node = helper.make_node(name, list(inputs), outputs, domain=domain, **attributes)
        self._inputs = inputs
        graph = helper.make_graph(
            [node],
            name,
            [declare(key, array.dtype) for key, array in self._inputs.items()],
            [declare(key, self._inputs["q"].dtype) for key in outputs],
        )
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = fs.get_num_threads()
        options.log_severity_level = 4
        # Its threads may spin within a call, but not on into the next contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def bind(self, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Call:
        """A call that copies nothing, and returns outputs["out"]."""
        binding = self._session.io_binding()
        inputs = self._inputs | inputs
        for arrays, attach in ((inputs, binding.bind_input), (outputs, binding.bind_output)):
            for name, array in arrays.items():
                attach(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        return functools.partial(self._run, binding, inputs, outputs)

    def _run(self, binding: object, _kept_alive: object, outputs: dict[str, Tensor]) -> Tensor:
        self._session.run_with_iobinding(binding)
        return outputs["out"]


def _merge_heads(tensor: Tensor) -> Tensor:
    return tensor.reshape(*tensor.shape[:2], -1)


def _group_query(problem: Problem) -> Form:
    """As ONNX Runtime GenAI calls it: the new tokens apart, and one buffer for the past and the present."""
    shape = problem.shape
    q = problem.arranged(problem.q, "bshd")
    caches = [aligned_copy(cache) for cache in problem.caches("bhsd")]
    lengths = np.broadcast_to(problem.kv_lens, shape.batch)
    newest = (np.arange(shape.batch)[:, None], slice(None), lengths[:, None] + np.arange(-shape.q_len, 0))
    new_k, new_v = (_merge_heads(aligned_copy(cache[newest])) for cache in caches)
    inputs = {
        "q": _merge_heads(q),
        "new_k": new_k,
        "new_v": new_v,
        "k": caches[0],
        "v": caches[1],
        "last_keys": (lengths - 1).astype(np.int32),
        "capacity": np.array([shape.kv_len], np.int32),
    }
    operator = _Operator(
        "GroupQueryAttention",
        inputs,
        ["out", "present_k", "present_v"],
        num_heads=shape.heads,
        kv_num_heads=shape.kv_heads,
        local_window_size=problem.window or -1,
    )
    out = np.empty_like(inputs["q"])

    def bind(k: Tensor, v: Tensor) -> Call:
        return operator.bind({"k": k, "v": v}, {"out": out, "present_k": k, "present_v": v})

    return Form(caches, bind, lambda out: out.reshape(q.shape), own_threads=True)


def _multi_head(problem: Problem) -> Form:
    """With the heads of a group folded into the queries."""
    folded = aligned_copy(problem.folded_q().swapaxes(1, 2))
    q, caches = _merge_heads(folded), problem.caches("bhsd")
    inputs = {"q": q, "k": caches[0], "v": caches[1]}
    operator = _Operator("MultiHeadAttention", inputs, ["out"], num_heads=problem.shape.kv_heads)
    out = np.empty_like(q)
    return Form(
        caches,
        lambda k, v: operator.bind({"k": k, "v": v}, {"out": out}),
        lambda out: problem.unfolded(out.reshape(folded.shape).swapaxes(1, 2)),
        own_threads=True,
    )


def _standard(problem: Problem) -> Form:
    """Folded too, but for causal prefill. It takes no strides, so in MLA it gets a V of its own."""
    shape = problem.shape
    prefill = problem.triangular
    q = problem.arranged(problem.q, "bhsd") if prefill else problem.folded_q()
    caches = problem.caches("bhsd")
    if shape.v_in_k:
        caches.append(aligned_copy(caches[0][..., : shape.v_head_dim]))
    inputs = {"q": q, "k": caches[0], "v": caches[1]}
    if not problem.full and not prefill:
        inputs["mask"] = problem.visible(folded=True)
    operator = _Operator("Attention", inputs, ["out"], is_causal=int(prefill))
    out = np.empty((*q.shape[:3], shape.v_head_dim), q.dtype)
    return Form(caches, lambda k, v: operator.bind({"k": k, "v": v}, {"out": out}), problem.unfolded, own_threads=True)
