"""Compares the compiled engine with `Model.fit`, on a Keras that is newer than the tested one.

The compiled engine imitates Keras's loop, so it would silently lack whatever a later Keras adds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.base import Batches
from manyfit.training.batches.from_data import batches_of
from manyfit.training.compat.global_state import GlobalState
from manyfit.training.compat.keras_api import KERAS_VERSION, build_like_fit, keras, plain
from manyfit.training.compat.model_state import TrainingState
from manyfit.training.engines.agreement import TOLERANCE, changes_agree
from manyfit.training.engines.base import Circumstances, Engine, Logs, Trainable
from manyfit.training.engines.callbacks import TrialCallbacks
from manyfit.training.engines.compiled import CompiledEngine
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.stock import StockEngine
from manyfit.training.spec.inputs import Part
from manyfit.training.spec.tuning import Tuning
from manyfit.workers.context import current

#: Two of each, so that what Keras does between steps and between epochs is compared too.
_EPOCHS = _STEPS = 2
#: What `Model.fit` leaves on a model beside its variables.
_LEFT_BY_FIT = ("train_function", "test_function", "history", "stop_training", "_initial_epoch")


class SelfCheck:
    """Has both engines take a trial's first steps, and undoes them. It checks each program once.

    Where a trial's steps cannot be tried out and undone, a small model stands in for it.
    """

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._agrees: dict[str | None, bool] = {}

    def __call__(self, trial: Trainable, steps: Steps) -> str | None:
        if self._tuning.tested_keras >= KERAS_VERSION:
            return None
        can_be_tried = isinstance(trial.train, ArrayBatches) and steps.program_key is not None
        key = steps.usual.trace.fingerprint if steps.usual and can_be_tried else None
        if key not in self._agrees:
            data = _head(trial.train), _head(trial.validation)
            self._agrees[key] = (
                self._compare(trial.model, trial.global_state, *data)
                if key
                else self._compare_on_a_stand_in()
            )
        if self._agrees[key]:
            return None
        return (
            f"Keras {keras.__version__} is newer than this manyfit, and its `fit` took other "
            "first steps than the compiled loop"
        )

    def _compare(self, model: Any, *others: Any) -> bool:
        start = TrainingState.capture(model)
        compiled, stock = (
            _ShortRun(model, *others).run(engine, start)
            for engine in (CompiledEngine(self._tuning), StockEngine())
        )
        return _agree(start, *compiled, *stock)

    def _compare_on_a_stand_in(self) -> bool:
        state = GlobalState(current())
        with state.entered():
            rows = np.linspace(0, 1, 4 * _STEPS)[:, None]
            data = batches_of(Part(rows, 1 - rows, None, range(len(rows))), 4, None)
            model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
            model.compile("adam", "mse")
            build_like_fit(model, data.sample())
            return self._compare(model, state, data, _head(data, restarts=True))


class _ShortRun:
    """A short training of a model: the `Trainable`, its listener and its control."""

    is_held = False

    def __init__(
        self, model: Any, global_state: GlobalState, train: Batches, validation: Batches | None
    ) -> None:
        self.model, self.global_state = model, global_state
        self.train, self.validation = train, validation
        self.epoch = self.running_epoch = 0
        self.options: Mapping[str, Any] = {
            "epochs": _EPOCHS,
            "initial_epoch": 0,
            "validation_freq": 1,
            "steps_per_epoch": None,
            "validation_steps": None,
        }
        self.callbacks = TrialCallbacks(
            [], self.model, self, epochs=_EPOCHS, steps=self.train.count
        )
        self._logs: list[Logs] = []

    def run(self, engine: Engine, start: TrainingState) -> tuple[TrainingState, list[Logs]]:
        """Return the state and the logs that an engine reaches, and put the model back."""
        before = {name: getattr(self.model, name, None) for name in _LEFT_BY_FIT}
        try:
            vars(self.model).update(dict.fromkeys(_LEFT_BY_FIT))
            engine.admit(self, Circumstances(can_join_a_group=False))
            engine.train([self], _EPOCHS, self)
            return TrainingState.capture(self.model), self._logs
        finally:
            vars(self.model).update(before)
            start.restore(self.model)

    @property
    def is_over(self) -> bool:
        return self.epoch >= _EPOCHS

    def validates_in(self, epoch: int) -> bool:
        return self.validation is not None

    def on_epoch(self, epoch: int, logs: Logs) -> None:
        self.epoch = self.running_epoch = epoch + 1
        self._logs.append(plain(logs))

    @contextlib.contextmanager
    def scope(self, trial: object = None) -> Iterator[None]:
        yield  # The real trial's scope surrounds all this.

    def is_live(self, trial: Trainable) -> bool:
        return True

    def _ignore(self, *given: Any) -> None:
        pass

    beginning_an_epoch = scope
    on_traced = on_begun = on_measured = between_steps = after_epoch = finish = _ignore


def _head(data: Batches | None, **changes: Any) -> Batches | None:
    """Return the first batches of arrays, or None for other data."""
    if not isinstance(data, ArrayBatches):
        return None
    part = replace(data.part, rows=data.rows[: _STEPS * data.batch_size])
    return replace(data, part=part, steps=None, shuffle=False, first_epoch=0, **changes)


def _agree(
    start: TrainingState,
    got: TrainingState,
    logs: list[Logs],
    wanted: TrainingState,
    stock_logs: list[Logs],
) -> bool:
    if [epoch.keys() for epoch in logs] != [epoch.keys() for epoch in stock_logs]:
        return False
    if got.random.digest() != wanted.random.digest():
        return False
    pairs = (
        (own[name], stock[name])
        for own, stock in zip(logs, stock_logs, strict=True)
        for name in own
    )
    if not all(np.allclose(*pair, rtol=TOLERANCE, equal_nan=True) for pair in pairs):
        return False
    variables = start.model.variables, got.model.variables, wanted.model.variables
    return changes_agree(*variables)
