"""OpenVINO's PagedAttention, which is always causal, and its ScaledDotProductAttention for the other problems."""

# ruff: noqa: E402
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Importing OpenVINO reports on its use through this package, unless that cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov
from openvino import opset13 as ops
from openvino._pyopenvino.op import _PagedAttentionExtension  # It has no public name.

import fourstroke as fs
from fourstroke._tools.accuracy import as_bshd
from fourstroke._tools.bench.problem import Form, Problem, aligned_copy
from fourstroke._tools.bench.trial import Call
from fourstroke._tools.workload import Tensor, aligned_empty

version = str(ov.__version__).partition("-")[0]

_PAGE_SIZE = 32  # The CPU plug-in has no other.
_TYPES = {
    "float32": ov.Type.f32,
    "bfloat16": ov.Type.bf16,
    "float16": ov.Type.f16,
    "int32": ov.Type.i32,
    "uint8": ov.Type.u8,
}
_core = ov.Core()


def forms(problem: Problem) -> dict[str, Callable[[], Form]]:
    shape = problem.shape
    if _is_causal(problem):
        # Its float32 arithmetic reads no bfloat16 cache. A float16 one has as many bytes.
        cache = "float16" if (shape.dtype, _arithmetic(shape.dtype)) == ("bfloat16", "float32") else shape.dtype
        return {"PagedAttention": lambda: _paged(problem, {"KV_CACHE_PRECISION": _TYPES[cache]})}
    if problem.has_room_for_scores() and not shape.v_in_k:
        return {"ScaledDotProductAttention": lambda: _unpaged(problem)}
    return {}


def eight_bit_forms(problem: Problem) -> dict[str, Callable[[], Form]]:
    """It quantizes K and V itself, as it writes them into its cache."""
    return {
        f"PagedAttention, u8, K {mode.lower().replace('_', ' ')}": functools.partial(
            _paged, problem, {"KV_CACHE_PRECISION": ov.Type.u8, "KEY_CACHE_QUANT_MODE": mode}
        )
        for mode in ("BY_CHANNEL", "BY_TOKEN")
    }


def _is_causal(problem: Problem) -> bool:
    return problem.mask is None and (problem.causal or problem.shape.q_len == 1)


def _arithmetic(dtype: str) -> str:
    """Left to itself, it would take bfloat16 instructions for every type."""
    capability = {"float32": "FP32", "bfloat16": "BF16", "float16": "FP16"}[dtype]
    return dtype if capability in _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "float32"


def _share(array: Tensor) -> Any:
    return ov.Tensor(array.reshape(-1).view(np.uint8), ov.Shape(array.shape), _TYPES[array.dtype.name])


def _request(node: Any, parameters: Sequence[Any], dtype: str, settings: dict[str, Any]) -> Any:
    settings = settings | {
        "INFERENCE_PRECISION_HINT": _TYPES[_arithmetic(dtype)],
        "INFERENCE_NUM_THREADS": fs.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # No other contender pins its threads.
    }
    return _core.compile_model(ov.Model([node.output(0)], parameters), "CPU", settings).create_infer_request()


def _binder(request: Any, inputs: Sequence[Tensor], first_cache: int, out: Tensor) -> Callable[..., Call]:
    """From K and V to a call that copies nothing, and returns `out`."""
    for index, array in enumerate(inputs):
        request.set_input_tensor(index, _share(array))
    request.set_output_tensor(0, _share(out))

    def run(k: Any, v: Any, _kept_alive: object) -> Tensor:
        request.set_input_tensor(first_cache, k)
        request.set_input_tensor(first_cache + 1, v)
        request.infer(share_outputs=True)
        return out

    return lambda k, v: functools.partial(run, _share(k), _share(v), (k, v, inputs))


class _PagedAttention:
    """The operator for some sequences' newest tokens, which come as [tokens, heads, width]. It stores their K and V."""

    def __init__(self, problem: Problem, heads: int, settings: dict[str, Any]) -> None:
        shape = self._shape = problem.shape
        widths = (heads * shape.head_dim, shape.kv_heads * shape.head_dim, shape.kv_heads * shape.v_head_dim)
        parameters = [
            *(ops.parameter([-1, width], _TYPES[shape.dtype]) for width in widths),
            *(ops.parameter([-1] * 4, ov.Type.dynamic, name=f"{name}_cache.0") for name in ("key", "value")),
            *(ops.parameter([-1], ov.Type.i32) for _ in range(4)),
        ]
        zero, no_ints, no_floats = np.int32(0), np.empty(0, np.int32), np.empty(0, np.float32)
        constants = [
            *(np.float32(shape.head_dim**-0.5), np.int32(problem.window or 0), no_floats, np.int32(shape.kv_len)),
            # These turn off its other features: scores, rotation, XAttention, sinks, eviction, token types, tree masks.
            *(*[no_ints] * 3, no_floats, no_floats, zero, zero, no_floats, zero, *[no_ints] * 4),
            *(np.empty(0, np.uint8), no_ints),
        ]
        inputs = [*parameters, *(ops.constant(np.array(value)) for value in constants)]
        node = _PagedAttentionExtension([each.output(0) for each in inputs])
        for role, width in (("k", shape.head_dim), ("v", shape.v_head_dim)):
            node.get_rt_info()[f"num_{role}_heads"] = shape.kv_heads
            node.get_rt_info()[f"{role}_head_size"] = width
        self._request = _request(node, parameters, shape.dtype, settings)

    def empty_caches(self, pages: int) -> list[Tensor]:
        """The plug-in chooses their type, and the shape of a page."""
        caches = []
        for port in self._request.model_inputs[3:5]:
            dtype = next(name for name, kind in _TYPES.items() if kind == port.element_type)
            extents = (pages, *(extent.get_length() for extent in list(port.partial_shape)[1:]))
            caches.append(aligned_empty(int(np.prod(extents)), dtype).reshape(extents))
            caches[-1][...] = 0
        return caches

    def binder(
        self, tokens: Sequence[Tensor], caches: list[Tensor], past: Tensor, new: Tensor, first_pages: Tensor
    ) -> Callable[..., Call]:
        """Each sequence has `past` tokens in consecutive pages of the caches, and `new` ones in `tokens`: q, k, v."""
        page_counts = -(-(past + new) // _PAGE_SIZE)
        pages = np.concatenate([first + np.arange(n) for first, n in zip(first_pages, page_counts, strict=True)])
        tables = (past, np.r_[0, np.cumsum(new)], pages, np.r_[0, np.cumsum(page_counts)])
        rows = [aligned_copy(tensor).reshape(len(tensor), -1) for tensor in tokens]
        out = aligned_copy(tokens[0][..., : self._shape.v_head_dim]).reshape(len(rows[0]), -1)
        return _binder(self._request, [*rows, *caches, *(table.astype(np.int32) for table in tables)], 3, out)


def _paged(problem: Problem, settings: dict[str, Any]) -> Form:
    """It takes no strides, so in MLA it gets a V of its own."""
    shape = problem.shape
    q, k, v = (as_bshd(tensor, shape.layout) for tensor in (problem.q, problem.k, problem.v))
    past = np.broadcast_to(problem.kv_lens, shape.batch) - shape.q_len
    pages = -(-shape.kv_len // _PAGE_SIZE)
    operator = _PagedAttention(problem, shape.heads, settings)
    caches = operator.empty_caches(shape.batch * pages)

    # Only the operator knows how a page is encoded. With each page as a sequence of its own, filling takes linear time.
    counts = np.clip(past[:, None] - np.arange(pages) * _PAGE_SIZE, 0, _PAGE_SIZE).ravel()
    if (filled := np.flatnonzero(counts)).size:
        old_k, old_v = (cache[np.arange(shape.kv_len) < past[:, None]] for cache in (k, v))
        filler = _PagedAttention(problem, shape.kv_heads, settings)
        filler.binder((old_k, old_k, old_v), caches, np.zeros_like(filled), counts[filled], filled)(*caches)()

    newest = np.arange(shape.batch)[:, None], past[:, None] + np.arange(shape.q_len)
    tokens = [tensor.reshape(-1, *tensor.shape[2:]) for tensor in (q, k[newest], v[newest])]
    bind = operator.binder(tokens, caches, past, np.full(shape.batch, shape.q_len), np.arange(shape.batch) * pages)
    return Form(caches, bind, lambda out: out.reshape(*q.shape[:3], -1), own_threads=True)


def _unpaged(problem: Problem) -> Form:
    """With the heads of a group folded into the queries."""
    q, caches = problem.folded_q(), problem.caches("bhsd")
    masks = [] if problem.full else [np.where(problem.visible(folded=True), 0, -np.inf).astype(q.dtype)]
    inputs = [q, *caches, *masks]
    parameters = [ops.parameter(array.shape, _TYPES[array.dtype.name]) for array in inputs]
    request = _request(ops.scaled_dot_product_attention(*parameters), parameters, problem.shape.dtype, {})
    return Form(caches, _binder(request, inputs, 1, aligned_copy(q)), problem.unfolded, own_threads=True)
