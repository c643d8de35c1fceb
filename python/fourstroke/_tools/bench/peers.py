"""Other libraries, each in the fastest of its forms that gives the right result."""

import dataclasses
import importlib
import importlib.util
import sys
from types import ModuleType

from fourstroke._tools.bench.problem import Problem
from fourstroke._tools.bench.rotation import cycling, rotating
from fourstroke._tools.bench.rounds import fastest, timed
from fourstroke._tools.bench.trial import Contender

#: For each peer, the module here that has its `version` and `forms(problem)`, and the packages which that imports.
PEERS = {
    "torch": ("pytorch", ["torch"]),
    "onnxruntime": ("onnx_runtime", ["onnxruntime", "onnx"]),
    "openvino": ("open_vino", ["openvino"]),
}

# A peer may round more often than we do. This only has to tell attention from something else.
TOLERANCES = 10

# The forms do not depend on our layout, so one race serves both.
_winners: dict[object, str] = {}


def installed() -> tuple[str, ...]:
    return tuple(name for name, (_, packages) in PEERS.items() if all(map(importlib.util.find_spec, packages)))


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{PEERS[name][0]}")


def best_form(name: str, problem: Problem, forms: str = "forms") -> Contender | None:
    """`forms` names the function of the peer's module that lists them."""
    race = (
        name,
        forms,
        dataclasses.replace(problem.shape, layout=""),
        problem.causal,
        problem.window,
        *problem.options,
    )
    contenders: dict[Contender, float] = {}
    for label, make in getattr(load(name), forms)(problem).items():
        if _winners.get(race, label) != label:
            continue
        try:
            form = make()
            seconds, out = timed(form.bind(*form.caches))
        except Exception as refusal:  # ONNX Runtime's errors have no narrower base.
            print(f"{name} ({label}) is left out: {refusal}", file=sys.stderr)
            continue
        error = problem.sample.error(form.as_bshd(out), "bshd")
        if not error <= TOLERANCES * problem.sample.tolerance:
            print(f"{name} ({label}) is left out: its error is {error:.1e}", file=sys.stderr)
            continue
        if problem.cold and form.caches[0].dtype != problem.k.dtype:
            next_call = cycling(form.bind, *form.caches)
        else:
            next_call = rotating(form.bind, *form.caches, cold=problem.cold)
        contenders[Contender(name, next_call, error, label, form.own_threads)] = seconds
    if not contenders:
        return None
    winner = fastest(contenders)
    _winners[race] = winner.form
    return winner
