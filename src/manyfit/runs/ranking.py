"""Ranks trials by their scores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from manyfit.runs.trial import Trial


def ranked(trials: Iterable[Trial], mode: str | None) -> list[Trial]:
    """Return the trials that can be ranked, the best first."""
    sign = -1 if mode == "max" else 1
    return sorted(
        filter(can_rank, trials),
        key=lambda trial: (trial.status != "completed", sign * (trial.score or 0.0)),
    )


def rescored(trials: Sequence[Trial], monitor: str, mode: str) -> list[Trial]:
    """Return the trials with another of their metrics as the score."""
    values = (trial.metrics.get(monitor) for trial in trials)
    scores = (float(value) if isinstance(value, Real) else None for value in values)
    return [
        replace(trial, score=score, _monitor=monitor, _mode=mode)
        for trial, score in zip(trials, scores, strict=True)
    ]


def can_rank(trial: Trial) -> bool:
    has_score = trial.score is not None and math.isfinite(trial.score)
    return has_score and not has_diverged(trial.metrics)


def has_diverged(logs: Mapping[str, Any]) -> bool:
    """Tell whether a loss is NaN. Such a model still has an accuracy: that of guessing class 0."""
    losses = (logs.get(name) for name in ("loss", "val_loss"))
    return any(isinstance(loss, float) and math.isnan(loss) for loss in losses)
