"""A trial's metrics and score, which always describe the weights that are saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from manyfit.runs.direction import is_negated, mode_by_name
from manyfit.runs.trial import history_of
from manyfit.training.compat.frozen_weights import FrozenWeights
from manyfit.training.compat.model_state import assign, digest_of, saved_weights_of
from manyfit.training.compat.reading import each_value_of
from manyfit.training.spec.errors import SetupError
from manyfit.training.spec.messages import Job


@dataclass
class Scorer:
    """Keeps a trial's logs and its best weights. Snapshots store these fields by their names."""

    monitor: str
    is_required: bool
    #: "min" or "max"; "auto" until the model has shown which.
    mode: str
    restores_best: bool
    #: Whether `after` may yet bring the monitored metric.
    awaits_after: bool
    #: Whether the weights of any epoch may come back, since a callback can restore them.
    has_callbacks: bool
    logs: list[dict[str, Any]] = field(default_factory=list)
    #: For each epoch, a digest of the weights that its logs describe.
    _digests: list[bytes | None] = field(default_factory=list)
    _candidate: list[Any] | None = None
    _best_weights: list[Any] | None = None
    _best_epoch: int | None = None

    @classmethod
    def for_job(cls, job: Job, *, has_after: bool, has_callbacks: bool) -> Scorer:
        awaits_after = has_after and not job.restore_best_weights
        settings = job.monitor, job.requires_monitor, job.mode, job.restore_best_weights
        return cls(*settings, awaits_after, has_callbacks)

    @property
    def history(self) -> dict[str, list[Any]]:
        return history_of(self.logs)

    def check(self, model: Any, names: Collection[str]) -> None:
        """Refuse a `monitor` that is not among all the `names`, or whose direction is unknown."""
        if self.monitor not in names and not self.awaits_after:
            self._refuse_monitor(names)
        self._learn_mode(model)

    def see_weights(self, model: Any, frozen: FrozenWeights) -> None:
        """Note the weights that the next logs will describe."""
        self._candidate = frozen.values_of(saved_weights_of(model)) if self.restores_best else None
        self._digests.append(digest_of_weights(model) if self.has_callbacks else None)

    def see_last_weights(self, model: Any) -> None:
        """Note the last weights before the end of training, which may average them."""
        self._digests[-1] = self._digests[-1] or digest_of_weights(model)

    def see_logs(self, model: Any, logs: dict[str, Any], *, is_complete: bool) -> None:
        """Add an epoch's logs. `is_complete` is False for an epoch that skipped validation."""
        self.logs.append(logs)
        if is_complete or self.monitor in logs:
            self.check(model, logs)
        score = self.score(logs)
        if self.restores_best and score is not None and self._improves(score):
            self._best_weights, self._best_epoch = self._candidate, len(self.logs) - 1
        self._candidate = None

    def amend(self, model: Any, logs: dict[str, Any], epochs: int) -> None:
        """Make the history `epochs` long, ending in `logs`, which describe the present weights."""
        del self.logs[epochs - 1 :], self._digests[epochs - 1 :]
        while len(self.logs) < epochs:
            self.logs.append(dict(logs))
            self._digests.append(digest_of_weights(model))

    def with_best_weights(self, change: Callable[[list[Any]], list[Any]]) -> Scorer:
        """Return this with other values for the best weights, in a copy if there are any."""
        best = self._best_weights
        return self if best is None else replace(self, _best_weights=change(best))

    def disown_logs(self) -> None:
        """Note that the model has other settings now, so that no epoch's logs describe it."""
        self._digests = [b"-"] * len(self._digests)
        self._best_weights = self._best_epoch = None

    def settle(
        self,
        model: Any,
        evaluate: Callable[..., dict[str, Any]],
        ask_callbacks: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> dict[str, Any]:
        """Give the model its final weights, and return their metrics.

        For weights that no epoch has measured, `evaluate(validation=)` gives the model's metrics,
        and `ask_callbacks(logs)` adds a `monitor` that a callback computes.
        """
        if self._best_epoch is not None:
            assert self._best_weights is not None
            assign(saved_weights_of(model), self._best_weights)
            return dict(self.logs[self._best_epoch])
        logs = self._logs_describing(model)
        if logs is not None and (self.monitor in logs or not self.monitor.startswith("val_")):
            return dict(logs)
        stale = logs or (self.logs[-1] if self.logs else {})
        fresh = evaluate(validation=True)
        if not self.monitor.startswith("val_"):
            fresh |= evaluate(validation=False)
        if logs is None and self.monitor in stale and self.monitor not in fresh:
            weights = digest_of_weights(model)
            fresh = ask_callbacks({k: v for k, v in (stale | fresh).items() if k != self.monitor})
            if digest_of_weights(model) != weights:
                raise cannot_score(self.monitor)
        return stale | fresh

    def final_score(self, model: Any, metrics: Mapping[str, Any]) -> float | None:
        self.awaits_after = False
        self.check(model, metrics)
        return self.score(metrics)

    def score(self, metrics: Mapping[str, Any]) -> float | None:
        value = metrics.get(self.monitor)
        if value is None:
            return None
        if not isinstance(value, Real) and np.size(value) != 1:
            raise SetupError(
                f"monitor={self.monitor!r} has {np.size(value)} values, and a ranking needs one. "
                "Monitor its average instead."
            )
        return float(np.ravel(value)[0])

    def _improves(self, score: float) -> bool:
        best = None if self._best_epoch is None else self.score(self.logs[self._best_epoch])
        if best is None:
            return not math.isnan(score)
        return score > best if self.mode == "max" else score < best

    def _logs_describing(self, model: Any) -> dict[str, Any] | None:
        digest = digest_of_weights(model)
        pairs = zip(reversed(self._digests), reversed(self.logs), strict=True)
        return next((logs for seen, logs in pairs if seen == digest), None)

    def _refuse_monitor(self, names: Collection[str]) -> None:
        if self.is_required:
            hint = " `restore_best_weights` needs one of each epoch." * self.restores_best
            raise SetupError(
                f"monitor={self.monitor!r} is no metric of this model. "
                f"Choose one of: {', '.join(sorted(names))}.{hint}"
            )

    def _learn_mode(self, model: Any) -> None:
        if self.mode == "auto":
            self.mode = _direction(model, self.monitor.removeprefix("val_")) or "auto"
        if self.mode == "auto":
            raise SetupError(
                f"It is unknown whether a higher or a lower {self.monitor!r} is better. "
                'Pass mode="max" or mode="min".'
            )


def cannot_score(monitor: str) -> SetupError:
    return SetupError(
        f"The weights changed after the last epoch, and the callback that computes {monitor!r} "
        "could not score the new ones. Compute it in `after`, or pass `restore_best_weights=True`."
    )


def _direction(model: Any, name: str) -> str | None:
    """Return the mode that a metric declares, as Keras's own do, or else that of its name."""
    names = _without_output(model, name), name
    for metric in _flatten(model.metrics):
        if metric.name in names and (direction := getattr(metric, "_direction", None)):
            return "max" if direction == "up" else "min"
    if is_negated(names[0]):
        return mode_by_name(names[0])
    return mode_by_name(names[0]) or mode_by_name(name)


def _without_output(model: Any, name: str) -> str:
    """Strip the name of an output, which tells no direction, from that of its metric."""
    compiled = getattr(getattr(model, "_compile_metrics", None), "_flat_metrics", None) or ()
    outputs = {getattr(metrics, "output_name", None) for metrics in compiled} - {None}
    if len(named := getattr(model, "output_names", None) or ()) > 1:
        outputs |= set(named)
    return min((name.removeprefix(f"{output}_") for output in outputs), key=len, default=name)


def _flatten(metrics: Any) -> list[Any]:
    return [leaf for m in metrics for leaf in (m, *_flatten(getattr(m, "metrics", ())))]


def digest_of_weights(model: Any) -> bytes:
    return digest_of(each_value_of(saved_weights_of(model)))
