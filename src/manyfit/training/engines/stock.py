"""The stock engine: Keras's own `Model.fit`, on manyfit's batches."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from manyfit.training.batches.base import Batches
from manyfit.training.compat.keras_api import overrides
from manyfit.training.engines import patches
from manyfit.training.engines.base import Circumstances, Control, Grouping, Logs, Trainable, is_due


class StockEngine:
    """Trains any trial, one at a time. It keeps nothing between calls."""

    def admit(self, trial: Trainable, circumstances: Circumstances) -> Grouping:
        return Grouping()

    def why_not(self, trial: Trainable) -> None:
        return None

    def train(self, trials: Sequence[Trainable], until: int, control: Control[Any]) -> None:
        for trial in trials:
            while is_due(trial, until, control):  # Mostly one call of `Model.fit` does it all.
                with control.scope(trial):
                    _fit(trial, min(until, trial.options["epochs"]), control)
            if control.is_live(trial) and trial.is_over:
                control.finish(trial)

    def evaluate(self, trial: Trainable, data: Batches) -> Logs:
        return evaluate(trial.model, data)

    def computation(self, trial: Trainable) -> None:
        return None

    def describe(self, trial: Trainable) -> tuple[str, str]:
        return "keras", "Keras's own loop"

    def release(self, trial: Trainable) -> None:
        pass


def evaluate(model: Any, data: Batches, callbacks: Any = None) -> Logs:
    with data.for_inference(model) as arguments:
        options = {"steps": data.steps, "callbacks": callbacks, "verbose": 0}
        return dict(model.evaluate(**arguments, **options, return_dict=True))


def _fit(trial: Trainable, until: int, control: Control[Any]) -> None:
    """Call `Model.fit` once. The trial waits for `control` inside, so that its data goes on."""
    model, callbacks = trial.model, trial.callbacks
    epochs = trial.train.end_of_fit(trial.epoch, until)
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.deferring_the_average(model.optimizer))
        stack.enter_context(
            callbacks.calling(
                before_step=lambda: control.between_steps(trial),
                after_epoch=lambda: control.after_epoch([trial]),
            )
        )
        arguments = stack.enter_context(trial.train.for_training(model, trial))
        if trial.validation is not None:
            arguments |= stack.enter_context(trial.validation.for_validation(model))
            arguments |= {n: trial.options[n] for n in ("validation_freq", "validation_steps")}
        model.fit(
            **arguments,
            initial_epoch=trial.epoch,
            epochs=epochs,
            # A model's own `fit` may add to the callbacks, and so expects a list.
            callbacks=[callbacks] if overrides(model, "fit") else callbacks,
            verbose=0,
        )
    if not trial.is_over:
        trial.epoch = epochs
