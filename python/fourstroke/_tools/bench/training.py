"""The backward pass: alone against the limit and the forward pass, and both against PyTorch."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fourstroke as fs
from fourstroke import _core
from fourstroke._tools.accuracy import as_bshd, relative_error, tolerance
from fourstroke._tools.bench import peers
from fourstroke._tools.bench.problem import Problem
from fourstroke._tools.bench.rounds import fastest, timed
from fourstroke._tools.bench.trial import Call, Case, Contender, Setting, Trial, always
from fourstroke._tools.workload import Shape, Tensor, normal

_CHECKED_QUERIES = 16
_BACKWARD_WORK = 5 / 2  # five products, for the two of the forward pass


class _Gradients:
    """A random d_out to time with, and one to check with: zero but for a few queries, so that float64 is cheap."""

    def __init__(self, problem: Problem) -> None:
        shape, rng = problem.shape, np.random.default_rng(1)
        self.d_out = normal(problem.q.shape, shape.dtype, rng)
        self.sparse_d_out = np.zeros_like(self.d_out)
        self._queries = queries = rng.permutation(shape.q_len)[:_CHECKED_QUERIES]
        as_bshd(self.sparse_d_out, shape.layout)[:, queries] = as_bshd(self.d_out, shape.layout)[:, queries]

        def by_kv_head(x: Tensor, tokens: Any = slice(None)) -> Tensor:
            """[B, Hkv, group or 1, tokens, D]"""
            x = as_bshd(x, shape.layout)[:, tokens].swapaxes(1, 2).astype(np.float64)
            return x.reshape(shape.batch, shape.kv_heads, -1, *x.shape[2:])

        q, d_out = by_kv_head(problem.q, queries), by_kv_head(self.d_out, queries)
        k, v, scale = by_kv_head(problem.k), by_kv_head(problem.v), shape.head_dim**-0.5
        weights = np.exp(scale * q @ k.swapaxes(-1, -2)) * problem.visible()[0, 0, queries]
        weights /= weights.sum(-1, keepdims=True)
        d_weights = d_out @ v.swapaxes(-1, -2)
        d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        dq = (d_scores @ k).reshape(shape.batch, shape.heads, len(queries), -1)
        dk, dv = ((left.swapaxes(-1, -2) @ right).sum(2) for left, right in ((d_scores, q), (weights, d_out)))
        self._exact = [gradient.swapaxes(1, 2) for gradient in (dq, dk, dv)]
        self.tolerance = max(tolerance(exact, problem.q.dtype) for exact in self._exact)

    def error(self, gradients: Sequence[Tensor], layout: str) -> float:
        """The worst of dq, dk and dv, which are those for sparse_d_out."""
        dq, dk, dv = (as_bshd(gradient, layout) for gradient in gradients)
        return float(np.max(list(map(relative_error, (dq[:, self._queries], dk, dv), self._exact))))


def backward(problem: Problem) -> Trial:
    tensors, gradients = (problem.q, problem.k, problem.v), _Gradients(problem)
    out, lse = fs.attention(*tensors, return_lse=True, **problem.options)
    run = functools.partial(_core.attention_backward, *tensors, out, lse)
    error = gradients.error(run(gradients.sparse_d_out, None, False, problem.options)[:3], problem.shape.layout)
    ours = Contender("fourstroke", always(run, gradients.d_out, None, False, problem.options), error)
    forward = Contender(
        "forward",
        always(fs.attention, *tensors, return_lse=True, **problem.options),
        problem.sample.error(out, problem.shape.layout),
    )
    return Trial(
        ours, gradients.tolerance, _BACKWARD_WORK * problem.flops(), problem.kv_bytes(), baseline=forward, cold=False
    )


def both_passes(problem: Problem) -> Trial:
    """Through autograd on both sides."""
    adapter, gradients = peers.load("torch"), _Gradients(problem)

    def contender(name: str, form: str, forward: "functools.partial[Any]", layout: str) -> tuple[Contender, float]:
        def step(d_out: Tensor) -> Call:
            call: Call = adapter.with_backward(forward, adapter.to_torch(problem.arranged(d_out, layout)))
            return call

        seconds, found = timed(step(gradients.sparse_d_out))
        error = gradients.error([adapter.to_numpy(gradient) for gradient in found], layout)
        return Contender(name, always(step(gradients.d_out)), error, form), seconds

    tensors = map(adapter.to_torch, (problem.q, problem.k, problem.v))
    ours, _ = contender(
        "fourstroke", "", functools.partial(fs.attention, *tensors, **problem.options), problem.shape.layout
    )
    rivals = {}
    for label, make in adapter.forms(problem).items():
        form = make()
        rival, seconds = contender("torch", label, form.bind(*form.caches), "bhsd")
        if rival.error <= peers.TOLERANCES * gradients.tolerance:
            rivals[rival] = seconds
        else:
            print(f"torch ({label}) is left out: its error is {rival.error:.1e}", file=sys.stderr)
    flops = (1 + _BACKWARD_WORK) * problem.flops()
    return Trial(ours, gradients.tolerance, flops, problem.kv_bytes(), [fastest(rivals)] if rivals else [], cold=False)


def case(name: str, trial: Callable[[Problem], Trial], sizes: tuple[int, ...], **pattern: Any) -> Case:
    batch, heads, kv_heads, length, width = sizes

    def build(setting: Setting) -> Trial:
        shape = Shape(batch, heads, kv_heads, length, length, width, width, setting.dtype, setting.layout)
        return trial(Problem(shape, **pattern))

    return Case(name, build, needs="torch" if trial is both_passes else None)


_CAUSAL, _ENCODER, _WINDOW = (1, 32, 8, 2048, 128), (8, 12, 12, 512, 64), (1, 8, 2, 4096, 128)

CASES = (
    case("backward causal 2k", backward, _CAUSAL, causal=True),
    case("backward encoder", backward, _ENCODER),
    case("train causal 2k", both_passes, _CAUSAL, causal=True),
    case("train encoder", both_passes, _ENCODER),
    case("train window 512", both_passes, _WINDOW, window=512),
)
