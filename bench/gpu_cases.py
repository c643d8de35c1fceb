"""The calls that bench/gpu.py checks and times, each with its targets, its rivals and its float64 result."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import fourstroke as fs
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}

#: For each backend that takes a case: its least speed, as a multiple of a peer's or of the ceiling's.
Targets: TypeAlias = dict[str, dict[str, float]]


@dataclass
class Case:
    """q, k and v are bshd and dense, as the peers get them. The other fields say how we get the same values."""

    name: str
    q: Tensor
    k: Tensor
    v: Tensor
    targets: Targets
    causal: bool = False
    softcap: float | None = None
    page_size: int = 0  #: The pages are shuffled.
    packed: bool = False
    int8: bool = False  #: Then k and v are whole multiples of INT8_SCALE.
    profiled: bool = False  #: It stands for its kernel under Nsight Compute.

    @property
    def decodes(self) -> bool:
        return self.q.shape[1] == 1

    @property
    def v_in_k(self) -> bool:
        return self.v.data_ptr() == self.k.data_ptr()

    def work(self) -> float:
        """For decode the bytes of K and V, and otherwise the FLOPs of the visible pairs."""
        if self.decodes:
            elements = self.k.numel() + (0 if self.v_in_k else self.v.numel())
            return elements * (1 + 4 / self.k.shape[-1] if self.int8 else 2)
        batch, tokens, heads, width = self.q.shape
        return 2 * batch * heads * (width + self.v.shape[-1]) * tokens * ((tokens + 1) / 2 if self.causal else tokens)


INT8_SCALE = 2**-5


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def prefill_cases(shrink: int) -> Iterator[Case]:
    def qkv(batch: int, tokens: int, heads: int, kv_heads: int, width: int, v_width: int) -> list[Tensor]:
        shapes = ((heads, width), (kv_heads, width), (kv_heads, v_width))
        return [normal(batch, tokens // shrink, max(count // shrink, 1), size) for count, size in shapes]

    # PyTorch's flash backend uses mma.sync, as `cuda` does. cuDNN uses wgmma, as `cuda:hopper` does.
    plain: Targets = {"cuda": {"flash": 0.9}, "cuda:hopper": {"cuDNN": 0.95}}
    for tokens, width in ((4096, 128), (8192, 128), (16384, 128), (8192, 64), (8192, 96), (8192, 256)):
        q, k, v = qkv(16384 // tokens, tokens, 2048 // width, 2048 // width, width, width)
        for causal in (False, True):
            name, profiled = f"prefill {tokens} x {width}{', causal' * causal}", causal and tokens == 4096
            yield Case(name, q, k, v, plain, causal, profiled=profiled)
    q, k, v = qkv(2, 8192, 16, 16, 192, 128)
    yield Case("prefill 8192 x 192/128, causal", q, k, v, plain | {"cuda": {}}, causal=True)

    q, k, v = qkv(2, 8192, 32, 8, 128, 128)
    yield Case("GQA prefill", q, k, v, plain, causal=True)
    paged: Targets = {"cuda": {"flash": 0.8}, "cuda:hopper": {"cuDNN": 0.85}}
    yield Case("GQA prefill, pages of 16", q, k, v, paged, causal=True, page_size=16, profiled=True)
    yield Case("GQA prefill, softcap", q, k, v, {"cuda": {}, "cuda:hopper": {}}, causal=True, softcap=50.0)
    q, k, v = qkv(16, 1000, 32, 8, 128, 128)
    yield Case("GQA prefill, 16 x 1000 packed", q, k, v, paged, causal=True, packed=True)


def decode_cases(shrink: int) -> Iterator[Case]:
    """K and V are several times as large as L2."""

    def case(name: str, q: Tensor, k: Tensor, v: Tensor, share: float, int8: bool = False) -> Case:
        return Case(name, q, k, v, {"cuda": {"ceiling": share}}, page_size=64, int8=int8, profiled=len(q) > 1)

    batch, keys = max(32 // shrink, 2), 8192 // shrink
    q, k, v = normal(batch, 1, 32, 128), normal(batch, keys, 8, 128), normal(batch, keys, 8, 128)
    yield case("GQA decode", q, k, v, 0.88)
    k, v = ((x / INT8_SCALE).round().clamp(-127, 127) * INT8_SCALE for x in (k, v))
    yield case("GQA decode, int8", q, k, v, 0.6, int8=True)
    yield case("GQA decode, one sequence", q[:1], normal(1, 8 * keys, 8, 128), normal(1, 8 * keys, 8, 128), 0.75)
    k = normal(2 * batch, keys // 2, 1, 576)
    yield case("MLA decode", normal(2 * batch, 1, 16, 576), k, k[..., :512], 0.75)


def cases(backend: str, shrink: int) -> Iterator[Case]:
    for kind in (prefill_cases, decode_cases):
        yield from (case for case in kind(shrink) if backend in case.targets)


def ours(case: Case, backend: str) -> Callable[[], Tensor]:
    q = case.q
    k: Any = case.k
    v: Any = case.v
    batch, keys = k.shape[:2]
    options: dict[str, Any] = {"causal": case.causal, "softcap": case.softcap, "backend": backend}
    if case.page_size:
        order = torch.randperm(batch * keys // case.page_size)
        k = k.reshape(-1, case.page_size, *k.shape[2:])[order]
        v = k[..., : v.shape[-1]] if case.v_in_k else v.reshape(-1, case.page_size, *v.shape[2:])[order]
        options |= {"block_table": order.argsort().view(batch, -1).int(), "kv_lens": torch.full([batch], keys)}
    if case.int8:
        scales = torch.full([*k.shape[:3], 1], INT8_SCALE)
        k = fs.Quantized((k / INT8_SCALE).to(torch.int8), scales, format="int8", role="k", dtype="bfloat16")
        v = fs.Quantized((v / INT8_SCALE).to(torch.int8), scales.clone(), format="int8", role="v", dtype="bfloat16")
    if case.packed:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        starts = keys * torch.arange(batch + 1, dtype=torch.int32)
        options |= {"layout": "thd", "cu_seqlens_q": starts, "cu_seqlens_k": starts}
    return functools.partial(fs.attention, q, k, v, **options)


def peer(case: Case, backend: SDPBackend) -> Callable[[], Tensor]:
    """In its best form: dense 16-bit K and V, and for decode each KV head's group folded into the query axis."""
    q = case.q.view(len(case.q), case.k.shape[2], -1, case.q.shape[-1]) if case.decodes else case.q.transpose(1, 2)
    k, v = case.k.transpose(1, 2), case.v.transpose(1, 2)
    attend, grouped = torch.nn.functional.scaled_dot_product_attention, q.shape[1] != k.shape[1]

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return attend(q, k, v, is_causal=case.causal, enable_gqa=grouped)

    return call


def error_over_rounding(case: Case, out: Tensor) -> float:
    """Against float64, on 32 queries of the first and the last sequence. We promise at most 2."""
    out = out.view(*case.q.shape[:-1], -1)
    if not out.isfinite().all():
        return math.inf
    queries = torch.linspace(0, case.q.shape[1] - 1, 32).long().unique()
    q = case.q[[0, -1]][:, queries].double().unflatten(2, (case.k.shape[2], -1))
    scores = torch.einsum("bihgd,bjhd->bhgij", q, case.k[[0, -1]].double()) / math.sqrt(q.shape[-1])
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if case.causal:
        scores.masked_fill_(torch.arange(scores.shape[-1]) > queries[:, None], -math.inf)
    exact = torch.einsum("bhgij,bjhd->bihgd", scores.softmax(-1), case.v[[0, -1]].double()).flatten(2, 3)
    return float((out[[0, -1]][:, queries] - exact).norm() / (exact.to(out.dtype) - exact).norm())


def ceiling(case: Case, shrink: int) -> tuple[Callable[[], object], float]:
    """A copy, whose bytes count once as read and once as written; or a plain matrix product. And its work."""
    if case.decodes:
        source = normal(2**29 // shrink**2)
        return functools.partial(torch.empty_like(source).copy_, source), 2 * source.nbytes
    side = 8192 // shrink
    return functools.partial(torch.matmul, normal(side, side), normal(side, side)), 2 * side**3
