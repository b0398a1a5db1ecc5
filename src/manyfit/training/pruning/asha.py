"""Asynchronous successive halving (Li et al. 2020), in the form that stops trials.

A trial at a rung goes on if it is in the best part of all that have come so far. The paper pauses
the others, in case later ones do worse; here, as in Ray Tune and Optuna, they end.
"""

from __future__ import annotations

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from manyfit.runs import Trial
from manyfit.runs.direction import mode_by_name
from manyfit.runs.ranking import has_diverged
from manyfit.training.spec.messages import EpochLogged
from manyfit.training.spec.options import one_of, validates_after, whole_number
from manyfit.training.spec.plan import PlannedTrial

#: A trial among those of its point: its repeat and fold.
_Replicate = tuple[int, int | None]


@dataclass(frozen=True)
class ASHA:
    """Asynchronous successive halving, for `fit(pruner=...)`. It stops trials that fall behind.

    Args:
        min_epochs: The epochs that every trial gets. The first rung is there.
        reduction_factor: One in so many passes a rung, and the next is so many times as far.
        monitor: The metric to compare, if not that of `fit`.
        mode: Whether the lowest or the highest value of this `monitor` is best.
    """

    _: KW_ONLY
    min_epochs: int = 1
    reduction_factor: int = 3
    monitor: str | None = None
    mode: Literal["auto", "min", "max"] = "auto"

    def __post_init__(self) -> None:
        whole_number("min_epochs", self.min_epochs, 1)
        whole_number("reduction_factor", self.reduction_factor, 2)
        one_of("mode", self.mode, ("auto", "min", "max"))
        if self.monitor is not None and not isinstance(self.monitor, str):
            raise TypeError(f"`monitor` must be a metric's name, not {self.monitor!r}.")
        if self.monitor is None and self.mode != "auto":
            raise ValueError("The `mode` of `ASHA` is for its own `monitor`. Pass it to `fit`.")
        if self.monitor is not None and self.mode == "auto" and not mode_by_name(self.monitor):
            raise ValueError(
                f"It is unknown whether a higher or a lower {self.monitor!r} is better. "
                'Pass mode="max" or mode="min" to `ASHA`.'
            )


class AshaPruner:
    """The `Pruner` for the settings of an `ASHA`. A point's folds and repeats pass as one."""

    def __init__(self, settings: ASHA) -> None:
        self._settings = settings
        #: The scores by epochs trained and by point. NaN for a trial that has diverged.
        self._scores: dict[int, dict[str, dict[_Replicate, float]]] = defaultdict(dict)
        #: For each point, the last epoch that it has passed, and the one at which it ends.
        self._passed: dict[str, int] = {}
        self._ends: dict[str, int] = {}
        self._has_warned = False

    def rungs(self, planned: PlannedTrial) -> Container[int]:
        options = planned.spec.options
        rungs, distance = set(), self._settings.min_epochs
        while (due := options["initial_epoch"] + distance) < options["epochs"]:
            rungs.add(next(_validated_epochs(options, due), options["epochs"]))
            distance *= self._settings.reduction_factor
        if planned.point in self._ends:  # A retry may begin after that rung.
            rungs.update(range(self._ends[planned.point], options["epochs"]))
        return frozenset(rungs - {options["epochs"]})

    def on_epoch(self, planned: PlannedTrial, logged: EpochLogged) -> None:
        self._record(planned, logged.epoch, logged.logs, logged.score)

    def goes_on(self, planned: PlannedTrial, logged: EpochLogged) -> bool:
        point = planned.point
        standings = self._scores[logged.epoch - planned.spec.options["initial_epoch"]]
        score = standings.get(point, {}).get(_replicate(planned))
        if logged.epoch >= self._ends.get(point, math.inf):
            return False
        if score is None:
            self._warn_of_no_score(logged)
            return True
        if logged.epoch <= self._passed.get(point, -1):
            return not math.isnan(score)
        goes_on = self._is_among_the_best(point, standings, self._mode(logged))
        (self._passed if goes_on else self._ends)[point] = logged.epoch
        return goes_on

    def on_kept(self, planned: PlannedTrial, trial: Trial, monitor: str) -> None:
        epochs = _logs_by_epoch(trial.history, planned.spec.options)
        self._record_earlier(planned, list(epochs.values()), monitor)
        last = max(epochs, default=0)
        if epochs and trial.stop_reason == "pruned" and not has_diverged(epochs[last]):
            self._ends[planned.point] = min(last, self._ends.get(planned.point, last))

    def resumes(
        self, planned: PlannedTrial, logs: Sequence[dict[str, Any]], monitor: str, mode: str
    ) -> bool:
        """Judge a trial whose checkpoint is at a rung. It has passed the rungs before that."""
        self._record_earlier(planned, logs, monitor)
        last = planned.spec.options["initial_epoch"] + len(logs)
        if mode == "auto":  # No trial has shown it yet.
            mode = mode_by_name(monitor) or mode
        logged = EpochLogged(0, 0, last, logs[-1] if logs else {}, mode=mode)
        is_due = last in self.rungs(planned) and self._mode(logged) != "auto"
        return not is_due or self.goes_on(planned, logged)

    def _record_earlier(
        self, planned: PlannedTrial, logs: Sequence[dict[str, Any]], monitor: str
    ) -> None:
        first = planned.spec.options["initial_epoch"] + 1
        for epoch, each in enumerate(logs, first):
            self._record(planned, epoch, each, each.get(monitor))
            self._passed[planned.point] = max(epoch - 1, self._passed.get(planned.point, -1))

    def _record(
        self, planned: PlannedTrial, epoch: int, logs: Mapping[str, Any], score: Any
    ) -> None:
        if self._settings.monitor is not None:
            score = logs.get(self._settings.monitor)
        if score is None or np.size(score) != 1:
            return
        score = float(np.ravel(score)[0])
        standings = self._scores[epoch - planned.spec.options["initial_epoch"]]
        is_sound = math.isfinite(score) and not has_diverged(logs)
        standings.setdefault(planned.point, {})[_replicate(planned)] = (
            score if is_sound else math.nan
        )

    def _is_among_the_best(
        self, point: str, standings: Mapping[str, Mapping[_Replicate, float]], mode: str | None
    ) -> bool:
        """Compare points on the folds and repeats that this one has, since some are easier."""
        replicates, sign = standings[point].keys(), -1 if mode == "max" else 1
        means = {
            other: sign * statistics.fmean(scores[replicate] for replicate in replicates)
            for other, scores in standings.items()
            if replicates <= scores.keys()
        }
        ahead = sum(mean < means[point] for mean in means.values())
        places = max(1, len(means) // self._settings.reduction_factor)
        return ahead < places and not math.isnan(means[point])

    def _mode(self, logged: EpochLogged) -> str | None:
        if self._settings.monitor is None:
            return logged.mode
        mode = self._settings.mode
        return mode_by_name(self._settings.monitor) if mode == "auto" else mode

    def _warn_of_no_score(self, logged: EpochLogged) -> None:
        if not self._has_warned:
            self._has_warned, own = True, self._settings.monitor
            warnings.warn(
                f"ASHA stops no trial at epoch {logged.epoch}, since the logs have no number for "
                f"{repr(own) if own else '`monitor`'}; what `after` returns comes too late. Pass "
                f"`pruner=manyfit.ASHA(monitor=...)` with one of: {', '.join(logged.logs)}.",
                RuntimeWarning,
                stacklevel=1,
            )


def _replicate(planned: PlannedTrial) -> _Replicate:
    return planned.spec.repeat, planned.spec.fold


def _validated_epochs(options: Mapping[str, Any], first: int) -> Iterator[int]:
    return (e for e in range(first, options["epochs"] + 1) if validates_after(e, options))


def _logs_by_epoch(
    history: Mapping[str, list[Any]], options: Mapping[str, Any]
) -> dict[int, dict[str, Any]]:
    """Return a history's logs by epoch. Its shorter lists are from the epochs that validate."""
    first, count = options["initial_epoch"] + 1, max(map(len, history.values()), default=0)
    logs: dict[int, dict[str, Any]] = {epoch: {} for epoch in range(first, first + count)}
    validated = [epoch for epoch in _validated_epochs(options, first) if epoch in logs]
    for name, values in history.items():
        epochs = list(logs) if len(values) == count else validated
        if len(values) == len(epochs):
            for epoch, value in zip(epochs, values, strict=True):
                logs[epoch][name] = value
    return logs
