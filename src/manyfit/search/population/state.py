"""What a member is, as a value. Copying a member shares it; backing off goes back to an old one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyfit.runs.ranking import has_diverged
from manyfit.training.spec.member_commands import Shapes, VariableLayout
from manyfit.training.spec.serialized_snapshot import SerializedSnapshot
from manyfit.training.spec.trial import OptimizerSpec


@dataclass(frozen=True, eq=False)
class Trained:
    """A snapshot, and what its model was built from."""

    snapshot: SerializedSnapshot
    params: dict[str, Any]


@dataclass(frozen=True, eq=False)
class MemberState:
    params: dict[str, Any]
    #: The optimizer that replaces the builder's.
    optimizer: OptimizerSpec | None = None
    #: None before the first epoch.
    trained: Trained | None = None
    layout: VariableLayout | None = None
    #: Weights that replace the trained ones, or the builder's.
    weights: list[Any] | None = None
    restarts_optimizer: bool = False
    #: The metrics of its weights, if they are known.
    metrics: dict[str, Any] | None = None
    #: Whether those metrics are to stand for the last epoch in its history.
    amends_history: bool = False
    #: The members of the last generation that it descends from.
    parents: tuple[int, ...] = ()
    #: As `Trial.schedule`.
    schedule: tuple[tuple[int, dict[str, Any]], ...] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """The parameters as a schedule shows them."""
        return self.params | ({"optimizer": str(self.optimizer)} if self.optimizer else {})


def fitness_in(metrics: Mapping[str, Any], monitor: str) -> float | None:
    """Return the monitored metric, or None for a diverged model, which still has an accuracy."""
    if monitor not in metrics:
        raise ValueError(
            f"A population needs {monitor!r} between epochs, but has only: {', '.join(metrics)}. "
            "`after` runs only at the end, and callbacks only in training. Monitor one of the "
            "model's own metrics."
        )
    fitness = float(np.ravel(metrics[monitor])[0])
    return fitness if math.isfinite(fitness) and not has_diverged(metrics) else None


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> set[str]:
    shared = one.keys() & other.keys()
    return set(one.keys() ^ other.keys()) | {k for k in shared if not is_same(one[k], other[k])}


def is_same(one: Any, other: Any) -> bool:
    """Return whether two values are the same to a builder: `1`, `1.0` and `True` differ."""
    if isinstance(one, float) and isinstance(other, float):  # NumPy's are floats too.
        return one is other or bool(one == other)
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, dict):
        return not differing(one, other)
    return isinstance(one, str | int | np.generic) and bool(one == other)


def first_difference(one: Shapes, other: Shapes) -> str:
    if len(one) != len(other):
        return f"{len(one)} weights against {len(other)}"
    place = next(n for n in range(len(one)) if one[n] != other[n])
    return f"weight {place} has the shape {one[place]} against {other[place]}"
