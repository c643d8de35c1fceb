"""A plan's kernel on the model of the AI core."""

import json
from collections.abc import Mapping
from typing import Any, Unpack

from fourstroke import _core
from fourstroke._options import ArrayLike, Options
from fourstroke._plan import as_text


def simulate(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    target: str = "ascend-950pr",
    overrides: Mapping[str, int | str] | None = None,
    values: bool | None = None,
    timeline: bool = False,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Runs the plan's kernel on the model, and returns what `fourstroke simulate --json` prints.

    As in plan(), only the shapes and types of q, k, v and the rope tensors count: the kernel gets seeded normal values.
    To run it on your own, call attention() with a backend such as "ascend-model:950pr".

    Args:
        values: Whether to compute the result and check it against float64. By default, if that takes only seconds.
        timeline: Adds "timeline", the spans of the busiest core's pipes.

    Returns:
        Among others "ok", "hazards", "estimated_us", "pipes" and "plan", and besides those "report": the design in
        Markdown, with the items of the checklist that this run has shown.
    """
    outcome: dict[str, Any] = json.loads(_core.simulate(q, k, v, target, as_text(overrides), options, values, timeline))
    return outcome


def tune(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    target: str = "ascend-950pr",
    overrides: Mapping[str, int | str] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Searches the legal plans that keep the overrides for those that the model finds fastest.

    Returns:
        "default", and "best", fastest first. Each has "estimated_us", and in "set" the overrides that make it.
    """
    tuning: dict[str, Any] = json.loads(_core.tune(q, k, v, target, as_text(overrides), options))
    return tuning
