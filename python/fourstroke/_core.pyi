from collections.abc import Callable, Mapping
from typing import Any

version: str
c_library: str

def attention(
    q: object, k: object, v: object, out: object, return_lse: bool, options: Mapping[str, object], /
) -> Any: ...
def attention_backward(
    q: object,
    k: object,
    v: object,
    out: object,
    lse: object,
    d_out: object,
    d_lse: object,
    want_mask: bool,
    options: Mapping[str, object],
    /,
) -> tuple[Any, Any, Any, Any, Any]: ...
def key_mass(q: object, k: object, options: Mapping[str, object], /) -> Any: ...
def flex_attention(
    q: object, k: object, v: object, out: object, options: Mapping[str, object], mask: object, score: object, /
) -> tuple[Any, Any]: ...
def flex_attention_backward(
    q: object,
    k: object,
    v: object,
    out: object,
    lse: object,
    d_out: object,
    d_lse: object,
    options: Mapping[str, object],
    mask: object,
    score: object,
    /,
) -> tuple[Any, Any, Any, Any, Any]: ...
def merge(outs: list[Any], lses: list[Any], layout: str, /) -> tuple[Any, Any]: ...
def plan(
    q: object,
    k: object,
    v: object,
    target: str | None,
    overrides: dict[str, str],
    options: Mapping[str, object],
    out: object = None,
    /,
) -> Plan: ...
def plan_backward(
    q: object, k: object, v: object, mask_gradient: bool, options: Mapping[str, object], out: object, /
) -> BackwardPlan: ...
def write_kv(k: object, v: object, k_pool: object, v_pool: object, slots: object, layout: str, /) -> None: ...
def simulate(
    q: object,
    k: object,
    v: object,
    target: str,
    overrides: dict[str, str],
    options: Mapping[str, object],
    with_values: bool | None,
    with_timeline: bool,
    /,
) -> str: ...
def tune(
    q: object, k: object, v: object, target: str, overrides: dict[str, str], options: Mapping[str, object], /
) -> str: ...
def export_problem(
    q: object,
    k: object,
    v: object,
    target: str,
    overrides: dict[str, str],
    options: Mapping[str, object],
    folder: bytes,
    estimated_us: float,
    /,
) -> None: ...
def info() -> Any: ...
def get_num_threads() -> int: ...
def set_num_threads(count: int, /) -> None: ...
def to_dlpack(array: object, /) -> object: ...
def measure_fma_peak(flops: float, /) -> float: ...
def measure_bfloat16_peak(flops: float, /) -> float: ...
def measure_integer_peak(operations: float, /) -> float: ...
def measure_read_bandwidth(memory: object, streams: int, prefetch: bool, /) -> float: ...
def register_quantized(quantized: type, /) -> None: ...
def quantize(x: object, how: tuple[object, ...], role: str, layout: str, /) -> Any: ...
def quantized_shape(x: object, /) -> tuple[int, ...]: ...
def dequantize(x: object, /) -> Any: ...
def mla_attention(
    tensors: tuple[object, ...],
    latents: object,
    out: object,
    return_lse: bool,
    form: str,
    options: Mapping[str, object],
    /,
) -> Any: ...

class Program:
    def __init__(self, instructions: tuple[tuple[str, tuple[int, ...], int], ...], /) -> None: ...

class Plan:
    def run(
        self, q: object, k: object, v: object, out: object, return_lse: bool, tensors: Mapping[str, object], /
    ) -> Any: ...
    def to_json(self) -> str: ...
    def report(self) -> str: ...

class BackwardPlan:
    def run(
        self,
        q: object,
        k: object,
        v: object,
        out: object,
        lse: object,
        d_out: object,
        d_lse: object,
        tensors: Mapping[str, object],
        /,
    ) -> tuple[Any, Any, Any, Any, Any]: ...
    def to_json(self) -> str: ...

class Cache:
    def __init__(self, settings: dict[str, object], tables: dict[str, Any], /) -> None: ...
    def add_sequence(self) -> int: ...
    def fork(self, sequence: int, /) -> int: ...
    def truncate(self, sequence: int, length: int, /) -> None: ...
    def free(self, sequence: int, /) -> None: ...
    def length(self, sequence: int, /) -> int: ...
    def free_pages(self) -> int: ...
    def pages(self, sequence: int, /) -> list[int]: ...
    def nbytes(self) -> int: ...
    def with_snapshot(self, read: Callable[[dict[str, Any]], dict[str, Any]], /) -> dict[str, Any]: ...
    def pool(self, values: bool, /) -> Any: ...
    def append(
        self, sequences: object, k: object, v: object, layout: str, cu_seqlens: object, rotary: object, /
    ) -> None: ...
    def attend(
        self,
        sequences: object,
        q: object,
        form: str | None,
        out: object,
        return_lse: bool,
        rotary: object,
        share_prefix: bool,
        options: Mapping[str, object],
        /,
    ) -> Any: ...
