"""A point's repeats and folds, taken together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from manyfit.runs.ranking import can_rank
from manyfit.runs.trial import Trial


@dataclass(frozen=True, eq=False, kw_only=True)
class Summary:
    """The scores of one point's repeats and folds, taken together.

    The figures cover the trials that can be ranked. A figure is None if there are too few of them.
    """

    name: str
    params: dict[str, Any] = field(repr=False)
    mean: float | None
    #: The sample standard deviation of the scores.
    std: float | None
    min: float | None
    max: float | None
    #: The number of trials that the figures cover.
    count: int
    #: The mean of each metric that is a number in all of those trials.
    metrics: dict[str, float] = field(repr=False)
    #: All of the point's trials, failed ones included.
    trials: tuple[Trial, ...] = field(repr=False)


def summarise(trials: Iterable[Trial], mode: str | None) -> list[Summary]:
    """Return a summary of each point, the best mean first.

    A point that lacks a trial may lack its hardest fold, so it follows the complete points.
    """
    points: dict[object, list[Trial]] = {}
    for trial in trials:
        points.setdefault(trial.point or trial, []).append(trial)
    size, sign = max(map(len, points.values()), default=0), -1 if mode == "max" else 1

    def order(point: Summary) -> tuple[bool, bool, float]:
        done = sum(trial.status == "completed" and can_rank(trial) for trial in point.trials)
        return point.mean is None, done < size, sign * (point.mean or 0.0)

    return sorted(map(_summary, points.values()), key=order)


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in metrics.items()
        if type(value) is float or isinstance(value, Real)  # The first is far quicker.
    }


def _summary(trials: Sequence[Trial]) -> Summary:
    scored = list(filter(can_rank, trials))
    scores = [trial.score for trial in scored if trial.score is not None]
    each = [numbers_in(trial.metrics) for trial in scored]
    shared = [name for name in each[0] if all(name in other for other in each)] if each else []
    mean = _mean(scores) if scores else None
    deviations = [score - (mean or 0.0) for score in scores]
    return Summary(
        name=trials[0].point or trials[0].name,
        params=trials[0].params,
        mean=mean,
        std=math.hypot(*deviations) / math.sqrt(len(scores) - 1) if len(scores) > 1 else None,
        min=min(scores, default=None),
        max=max(scores, default=None),
        count=len(scores),
        metrics={name: _mean([numbers[name] for numbers in each]) for name in shared},
        trials=tuple(trials),
    )


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
