"""Plans: made once from a description of a call, and run for each layer."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn, Self, Unpack

from fourstroke import _core
from fourstroke._options import ArrayLike, Options, RunOptions


class _TextOnly:
    """Stands behind a Plan that was pickled, or made from its two texts."""

    def __init__(self, decisions: str = "", report: str = "") -> None:
        self.to_json = lambda: decisions
        self.report = lambda: report

    def run(self, *arguments: object) -> NoReturn:
        raise ValueError("this plan holds only its description, as after pickling; expected one from fs.plan()")


class Plan:
    """How one problem is cut up for one chip. Made by plan(); immutable, and safe to run from several threads."""

    _native: "_core.Plan | _TextOnly" = _TextOnly()

    def __init__(self, decisions: str, report: str) -> None:
        self._native = _TextOnly(decisions, report)

    def run(
        self,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        *,
        out: ArrayLike | None = None,
        return_lse: bool = False,
        **tensors: Unpack[RunOptions],
    ) -> Any:
        """attention() with the planned options, on arrays of the planned shapes and types. It gives no gradients.

        Args:
            tensors: Each replaces the one that the plan was made with, and None takes it away. Dropout needs a seed,
                here or in the plan. A run that takes a tensor away, brings other lengths on the host or has another
                type of `out` is planned anew, at the cost of attention().
        """
        return self._native.run(q, k, v, out, return_lse, tensors)

    def to_dict(self) -> dict[str, Any]:
        decisions: dict[str, Any] = json.loads(self._decisions)
        return decisions

    def report(self) -> str:
        """The decisions and what they mean, in Markdown."""
        return self._report

    @cached_property
    def _decisions(self) -> str:
        return self._native.to_json()

    @cached_property
    def _report(self) -> str:
        return self._native.report()

    def __getstate__(self) -> dict[str, str]:
        return {"_decisions": self._decisions, "_report": self._report}

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Plan({self._decisions})"


def as_text(overrides: Mapping[str, int | str] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (overrides or {}).items()}


def plan(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    target: str | None = None,
    overrides: Mapping[str, int | str] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Plans attention(q, k, v, **options) without running it; the values of q, k, v and out are never read.

    Args:
        target: The chip, such as "cpu". By default, that of the backend.
        overrides: Decisions to take out of the planner's hands, by their names in Plan.to_dict().
    """
    forced = as_text(overrides)
    planned = {name: value for name, value in options.items() if name not in ("out", "return_lse")}
    made = Plan.__new__(Plan)
    made._native = _core.plan(q, k, v, target, forced, planned, options.get("out"))
    return made


class BackwardPlan:
    """What Plan is to attention(), this is to its gradients. Made by plan_backward()."""

    def __init__(self, native: _core.BackwardPlan) -> None:
        self._native = native

    def run(
        self,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        out: ArrayLike,
        lse: ArrayLike,
        d_out: ArrayLike,
        *,
        d_lse: ArrayLike | None = None,
        **tensors: Unpack[RunOptions],
    ) -> tuple[Any, Any, Any, Any, Any]:
        """(dq, dk, dv, d_mask, d_sinks), from what attention() returned and the loss's gradients with respect to that.

        The last two are float32. d_mask is None without mask_gradient, and d_sinks without sinks.
        """
        return self._native.run(q, k, v, out, lse, d_out, d_lse, tensors)

    def to_dict(self) -> dict[str, Any]:
        decisions: dict[str, Any] = json.loads(self._native.to_json())
        return decisions


def plan_backward(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    out: ArrayLike | None = None,
    mask_gradient: bool = False,
    **options: Unpack[Options],
) -> BackwardPlan:
    """Plans the gradients of attention(q, k, v, out=out, **options); the values of q, k, v and out are never read.

    Args:
        mask_gradient: Whether its runs also give the gradient of an additive mask, which must keep its shape.
    """
    return BackwardPlan(_core.plan_backward(q, k, v, mask_gradient, options, out))
