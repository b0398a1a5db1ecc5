"""Guesses a trial's architecture, its family and its length before the trial is built."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Mapping

from manyfit.runs.names import describe, is_large
from manyfit.training.spec import nest
from manyfit.training.spec.plan import PlannedTrial

_KERAS_BATCH_SIZE = 32


def architecture_of(trial: PlannedTrial) -> Hashable:
    """Return a key that is equal for trials that probably have the same architecture.

    Fractions are left out, since they are mostly rates and penalties. Where one does change the
    model, the trials of its key are planned with the highest peak among them.
    """
    spec = trial.spec
    only_for_rows = set(spec.takes.get("rows", ())) - _taken(trial, but_by="rows") - {*spec.options}
    shaping = (
        (name, _key_of(value))
        for name, value in trial.params.items()
        if name not in ("seed", "epochs", *only_for_rows) and not _is_fraction(value)
    )
    return id(trial.model), frozenset(shaping)


def family_of(trial: PlannedTrial) -> Hashable:
    """Return a key that is equal for trials that probably differ at most in their length."""
    spec, counts_epochs = trial.spec, "epochs" in _taken(trial, but_by="after")
    params = (
        (name, _key_of(value))
        for name, value in trial.params.items()
        if name != "epochs" or counts_epochs
    )
    return id(trial.model), spec.repeat, spec.fold, frozenset(params)


def longest_first(trials: Mapping[int, PlannedTrial]) -> dict[int, PlannedTrial]:
    """Order the trials so that no worker begins a long one when the others are about to end.

    Trial 0 stays in front, since a mistake that it shows ends the whole call.
    """
    return dict(sorted(trials.items(), key=lambda item: (item[0] > 0, -_length_of(item[1]))))


def _length_of(trial: PlannedTrial) -> float:
    """Estimate a trial's cost: its steps, times the builder's whole numbers, such as units."""
    options = trial.spec.options
    epochs = options["epochs"] - options["initial_epoch"]
    steps = options["steps_per_epoch"] or 1 / (options["batch_size"] or _KERAS_BATCH_SIZE)
    names = (trial.params.keys() & trial.spec.takes.get("model", ())) - {"seed", *options}
    sizes = (sum(filter(_is_count, nest.leaves(trial.params[name]))) for name in names)
    return float(math.prod((max(size, 1) for size in sizes), start=epochs * steps))


def _taken(trial: PlannedTrial, *, but_by: str) -> set[str]:
    """Return the parameters that the trial's functions take, with one function left out."""
    return {name for role, names in trial.spec.takes.items() if role != but_by for name in names}


def _key_of(value: object) -> Hashable:
    return id(value) if is_large(value) else describe(value)


def _is_fraction(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < 1


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and 0 < int(value) < 2**20
