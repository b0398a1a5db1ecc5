"""Compares the compiled engine with `Model.fit`, on a Keras that is newer than the tested one.

The compiled engine imitates Keras's loop, so it would silently lack whatever a later Keras adds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from manyfit.training.batches.base import Batches
from manyfit.training.compat.keras_api import KERAS_VERSION, keras, plain
from manyfit.training.compat.model_state import TrainingState
from manyfit.training.engines.base import Circumstances, Engine, Logs, Trainable
from manyfit.training.engines.callbacks import TrialCallbacks
from manyfit.training.engines.compiled import CompiledEngine
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.stock import StockEngine
from manyfit.training.engines.tracing import Unsupported
from manyfit.training.spec.tuning import Tuning

#: Two of each, so that what Keras does between steps and between epochs is compared too.
_EPOCHS = _STEPS = 2
#: The share by which a sum may differ through rounding. A GPU's TF32 changes the third digit.
_TOLERANCE = 0.01
#: What `Model.fit` leaves on a model beside its variables.
_LEFT_BY_FIT = ("train_function", "test_function", "history", "stop_training", "_initial_epoch")


class SelfCheck:
    """Has both engines take a trial's first steps, and undoes them. It checks each program once."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._agrees: dict[str, bool] = {}

    def __call__(self, trial: Trainable, steps: Steps) -> None:
        if self._tuning.tested_keras >= KERAS_VERSION:
            return
        if steps.fingerprint not in self._agrees:
            start = TrainingState.capture(trial.model)
            compiled, stock = (
                _ShortRun(trial).run(engine, start)
                for engine in (CompiledEngine(self._tuning), StockEngine())
            )
            self._agrees[steps.fingerprint] = _agree(start, *compiled, *stock)
        if not self._agrees[steps.fingerprint]:
            raise Unsupported(
                f"Keras {keras.__version__} is newer than this manyfit, and its `fit` took other "
                "first steps than the compiled loop"
            )


class _ShortRun:
    """A short training of a trial's model: the `Trainable`, its listener and its control."""

    is_held = False

    def __init__(self, trial: Trainable) -> None:
        self.model, self.global_state = trial.model, trial.global_state
        self.train: Batches = _head(trial.train)
        has_chunks = trial.validation is not None and trial.validation.chunk_source is not None
        self.validation = _head(trial.validation) if trial.validation and has_chunks else None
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


def _head(data: Batches) -> Batches:
    assert data.chunk_source is not None
    return data.chunk_source.head(_STEPS)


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
    if not all(np.allclose(*pair, rtol=_TOLERANCE, equal_nan=True) for pair in pairs):
        return False
    variables = start.model.variables, got.model.variables, wanted.model.variables
    return _are_close(*variables)


def _are_close(start: Sequence[Any], got: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Hold the differences against the whole change, since one tensor's may be all noise."""
    error = change = 0.0
    for before, own, stock in zip(start, got, wanted, strict=True):
        if before.dtype.kind in "biu":  # Counters and seeds.
            if not np.array_equal(own, stock):
                return False
            continue
        before, own, stock = (np.nan_to_num(v.astype("float32")) for v in (before, own, stock))
        error += float(np.linalg.norm(own - stock))
        change += float(np.linalg.norm(stock - before))
    return error <= _TOLERANCE * change
