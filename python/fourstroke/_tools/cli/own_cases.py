"""Cases for `bench` from the user's own model, sizes and lengths."""

import argparse
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

from fourstroke._tools.accuracy import Sample
from fourstroke._tools.bench import dense
from fourstroke._tools.bench.problem import Problem
from fourstroke._tools.bench.rotation import LARGEST_TAKE
from fourstroke._tools.bench.trial import Case, Setting, Trial
from fourstroke._tools.cli import shape
from fourstroke._tools.cli.model_config import Model
from fourstroke._tools.workload import Shape, visible_flops

_MOST_MASK_ELEMENTS = 2**28


class OwnCases(NamedTuple):
    cases: list[Case]
    dtype: str  #: The model's, which is the default.
    notes: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "your own shape", "Times each kind of layer at each length: prefill and decode, or with --q-len only that."
    )
    shape.add_sizes(group, several_lengths=True)
    shape.add_position_rules(group)


def read(args: argparse.Namespace) -> OwnCases:
    flags = vars(args) | {"dtype": None, "layout": None}  # Each Setting brings these.
    if not shape.given_sizes(plain := argparse.Namespace(**flags)) and not shape.read_options(plain):
        return OwnCases([], "bfloat16", [])
    model = shape.given_model(plain)
    flags["causal"] = args.causal or (model is not None and model.causal)
    layers = [numbers[0] for numbers in model.kinds().values()] if model and args.layer is None else [args.layer]
    cases, notes = [], _notes(model, layers)
    for layer in layers:
        for length in args.seq_len or [None]:
            for q_len in [None, 1] if args.q_len is None else [args.q_len]:
                chosen = argparse.Namespace(**flags | {"layer": layer, "seq_len": length, "q_len": q_len})
                sizes, options, _ = shape.describe(chosen, model)
                name = _name(sizes, layer if len(layers) > 1 else None)
                if 0 in itertools.chain(*sizes.extents()) or sizes.q_len > sizes.kv_len:
                    raise ValueError(f"cannot time {name}; expected sizes of 1 or more, and no more queries than keys")
                shape.check_runnable(sizes, options)
                if reason := _why_without_peers(sizes, options):
                    notes.append(f"{name} runs without peers: {reason}")
                cases.append(Case(name, functools.partial(_trial, sizes, options)))
    return OwnCases(list({case.name: case for case in cases}.values()), sizes.dtype, notes)


def _notes(model: Model | None, layers: list[int]) -> list[str]:
    if model is None:
        return []
    notes = [f"layer {number} of the model has {model.layers[number]}" for number in layers]
    return notes + (["the model's softcap is left out, since the peers have none"] if model.softcap else [])


def _name(sizes: Shape, layer: int | None) -> str:
    lengths = {1: f"decode {sizes.kv_len}", sizes.kv_len: f"prefill {sizes.kv_len}"}
    name = lengths.get(sizes.q_len, f"{sizes.q_len} x {sizes.kv_len}")
    return name + (", absorbed" if sizes.v_in_k else "") + ("" if layer is None else f", layer {layer}")


def _rule(sizes: Shape, options: dict[str, Any]) -> tuple[bool, int | None] | None:
    """Whether it is causal, and the size of its window; or None for rules that a Problem cannot express."""
    left, right = options.get("window", (None, None))
    causal = options.get("causal") or right == 0
    if "chunk" in options or (not causal and (left, right) != (None, None)):
        return None
    window = left + 1 if left is not None and left + 1 < sizes.kv_len else None
    return causal and sizes.q_len > 1, window  # One query sees every key, and so needs no mask from a peer.


def _why_without_peers(sizes: Shape, options: dict[str, Any]) -> str | None:
    if (rule := _rule(sizes, options)) is None:
        return "they are set up for causal windows only"
    causal, window = rule
    masked = window or (causal and sizes.q_len != sizes.kv_len)
    elements = sizes.q_len * sizes.kv_len * sizes.heads // sizes.kv_heads
    return "they would need a mask of over a gigabyte" if masked and elements > _MOST_MASK_ELEMENTS else None


def _trial(sizes: Shape, options: dict[str, Any], setting: Setting) -> Trial:
    sizes = dataclasses.replace(sizes, dtype=setting.dtype, layout=setting.layout)
    rule = _rule(sizes, options)
    problem = Problem(sizes, *rule or ())
    kv_bytes = sum(cache.nbytes for cache in problem.caches())
    cold = problem.cold
    problem.cold &= kv_bytes <= LARGEST_TAKE  # More than that is cold without any rotation.
    if rule is not None:
        peers = () if _why_without_peers(sizes, options) else setting.peers
        return dataclasses.replace(dense.against_peers(problem, dataclasses.replace(setting, peers=peers)), cold=cold)
    tensors = problem.q, problem.k, problem.v
    problem.options |= options
    problem.sample = Sample(*tensors, problem.options)
    flops, read = visible_flops(*tensors, problem.options), kv_bytes * (1 - _first_key(sizes, options) / sizes.kv_len)
    return Trial(dense.plain(problem), problem.sample.tolerance, flops, read, cold=cold)


def _first_key(sizes: Shape, options: dict[str, Any]) -> int:
    """The first that any query sees."""
    position = sizes.kv_len - sizes.q_len
    left, _ = options.get("window", (None, None))
    return int(max(0 if left is None else position - left, position - position % options.get("chunk", sizes.kv_len)))
