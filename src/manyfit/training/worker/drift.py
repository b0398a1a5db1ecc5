"""Notices when a model has changed in a way that its variables do not show.

A callback may freeze a layer, set a dropout rate or compile anew. A rebuilt model would lack that,
so no snapshot can stand for the trial from then on.
"""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Number
from typing import Any

from manyfit.training import nest
from manyfit.training.plan import weights_so_far
from manyfit.training.worker.compat import BACKEND
from manyfit.training.worker.state import variables_of
from manyfit.training.worker.structure import optimizers_of

#: Keras changes these as it trains.
_PROGRESS = ("built", "stop_training", "stop_evaluating", "stop_predicting", "training")


class Drift:
    """Make it when a rebuilt trial would be given its snapshot."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._compiled = model.optimizer, model.loss
        self._variables = len(variables_of(model))
        self._settings = [(part, _settings_of(part)) for part in _parts_of(model)]

    @property
    def has_other_variables(self) -> bool:
        """Then a snapshot would not even fit a rebuilt model."""
        model = self._model
        if self._compiled[0] is not model.optimizer or self._compiled[1] is not model.loss:
            return True
        # On TensorFlow, a rebuilt model takes a step to get the variables that training makes.
        return BACKEND != "tensorflow" and self._variables != len(variables_of(model))

    @property
    def has_happened(self) -> bool:
        if self.has_other_variables:
            return True
        return any(_differ(before, _settings_of(part)) for part, before in self._settings)


def _parts_of(model: Any) -> Iterator[Any]:
    yield from model._flatten_layers()
    yield from nest.leaves(model.loss)
    for optimizer in optimizers_of(model):
        yield from (optimizer, getattr(optimizer, "_learning_rate", None))
    yield from weights_so_far(model)


def _settings_of(part: Any) -> dict[str, Any]:
    return {
        name: repr(value)  # Since NaN differs from itself.
        for name, value in getattr(part, "__dict__", {}).items()
        if (value is None or isinstance(value, Number | str))
        and (name == "_trainable" or not (name.startswith("_") or name in _PROGRESS))
    }


def _differ(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Attributes that came or went are those of building."""
    return any(now.get(name, value) != value for name, value in before.items())
