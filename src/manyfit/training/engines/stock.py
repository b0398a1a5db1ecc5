"""The stock engine: Keras's own `Model.fit`, on manyfit's batches."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from manyfit.training.batches.array_adapter import batches_for
from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.replay import skipping
from manyfit.training.batches.stream import Stream
from manyfit.training.compat.keras_api import IS_KERAS_2, keras, overrides
from manyfit.training.trainer.live_trial import LiveTrial


def advance(trial: LiveTrial, to_epoch: int) -> None:
    """Usually one call of `Model.fit` does it all."""
    while trial.epoch < to_epoch and not trial.is_over:
        epochs = _end_of_stretch(trial, to_epoch)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_deferring_the_average(trial.model.optimizer))
            trial.model.fit(
                **_training(trial, stack),
                **_validation(trial, stack),
                initial_epoch=trial.epoch,
                epochs=epochs,
                callbacks=_callbacks(trial),
                verbose=0,
            )
        trial.epoch = trial.epoch if trial.is_over else epochs


def fit_rows(trial: LiveTrial, feed: ArrayBatches, rows: Any) -> None:
    """Once through these rows, which no callback and no history hears of."""
    model, history = trial.model, trial.model.history
    batches = batches_for(model, replace(feed, part=replace(feed.part, rows=rows), shuffle=False))
    try:
        with _deferring_the_average(model.optimizer):
            model.fit(batches, shuffle=False, verbose=0)
    finally:
        model.history = history


def evaluate(trial: LiveTrial, data: Any, callbacks: Any = None) -> dict[str, Any]:
    steps = trial.options["validation_steps" if data is trial.validation else "steps_per_epoch"]
    with keras_arguments(trial.model, data) as arguments:
        logs = trial.model.evaluate(
            **arguments, steps=steps, callbacks=callbacks, verbose=0, return_dict=True
        )
    return dict(logs)


@contextlib.contextmanager
def keras_arguments(
    model: Any, data: Any, batch_size: int | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the data arguments for one call of `Model.evaluate` or `Model.predict`."""
    if isinstance(data, ArrayBatches):
        yield {"x": batches_for(model, data)}
    elif isinstance(data.x, Stream):
        with data.x.for_keras() as x:
            yield {"x": x}
    else:
        given = {**_as_given(data), "batch_size": batch_size}
        yield {name: value for name, value in given.items() if value is not None}


def evaluate_afresh(trial: LiveTrial, validation: bool) -> dict[str, Any]:
    """Measure weights that no epoch has, on the validation data or else on the training data."""
    if not validation:
        return evaluate(trial, trial.train)
    logs = {} if trial.validation is None else evaluate(trial, trial.validation)
    return {f"val_{name}": value for name, value in logs.items()}


def _end_of_stretch(trial: LiveTrial, to_epoch: int) -> int:
    """A call of `fit` that takes up a lap half-way can go only to the end of that lap."""
    feed = trial.train
    if IS_KERAS_2 or not isinstance(feed, ArrayBatches):
        return to_epoch
    lap, first = feed.place_of(trial.epoch)
    epochs = range(trial.epoch + 1, to_epoch) if first else ()
    return next((epoch for epoch in epochs if feed.place_of(epoch)[0] != lap), to_epoch)


def _callbacks(trial: LiveTrial) -> Any:
    """A model's own `fit` may add to them, and so expects a list."""
    return [trial.callbacks] if overrides(trial.model, "fit") else trial.callbacks


def _training(trial: LiveTrial, stack: contextlib.ExitStack) -> dict[str, Any]:
    data = trial.train
    if isinstance(data, ArrayBatches):
        x, steps = (_epoch_by_epoch if IS_KERAS_2 else _lap_by_lap)(trial, data)
        return {"x": x, "steps_per_epoch": steps, "shuffle": False}
    _catch_up(trial, data.x, stack)
    if isinstance(data.x, Stream):
        stack.callback(data.x.leave)
        x = stack.enter_context(data.x.for_keras(lambda: trial.epoch))
        return {"x": x, "steps_per_epoch": trial.options["steps_per_epoch"], "shuffle": False}
    options = {
        name: trial.options[name] for name in ("batch_size", "class_weight", "steps_per_epoch")
    }
    # Keras warns of `shuffle=True`, its own default, for data that it cannot shuffle.
    can_shuffle = isinstance(data.x, keras.utils.Sequence) or data.y is not None
    return {**_as_given(data), **options, "shuffle": can_shuffle and trial.options["shuffle"]}


def _catch_up(trial: LiveTrial, dataset: Any, stack: contextlib.ExitStack) -> None:
    """Take the data set through the epochs that the trial did before it was rebuilt."""
    epochs, trial.data_epoch = trial.epoch - trial.data_epoch, trial.epoch
    if epochs > 0 and not IS_KERAS_2:
        stack.enter_context(skipping(epochs, reads_every_batch=trial.reads_every_batch_again))
    elif epochs > 0 and isinstance(dataset, Stream):
        dataset.skip_on_keras_2(epochs)
    elif isinstance(dataset, keras.utils.Sequence):
        for _ in range(epochs):
            dataset.on_epoch_end()


def _lap_by_lap(trial: LiveTrial, feed: ArrayBatches) -> tuple[Any, int | None]:
    """The batches ahead, and how many make an epoch."""
    first = feed.place_of(trial.epoch)[1]
    count = feed.batches_in_a_lap - first
    batches = batches_for(trial.model, feed, lambda: (feed.place_of(trial.epoch)[0], first), count)
    return batches, feed.steps


def _epoch_by_epoch(trial: LiveTrial, feed: ArrayBatches) -> tuple[Any, None]:
    """Keras 2 cuts no epoch short at the end of the data, but has only as many laps as epochs."""
    steps = min(feed.steps or feed.batches_in_a_lap, feed.batches_in_a_lap)

    def start() -> tuple[int, int]:
        # Only the epoch's beginning tells of one that `BackupAndRestore` has gone on to.
        epoch = trial.epoch if trial.callbacks.open_epoch is None else trial.callbacks.open_epoch
        return feed.first_epoch, (epoch - feed.first_epoch) * steps

    return batches_for(trial.model, feed, start, steps), None


def _validation(trial: LiveTrial, stack: contextlib.ExitStack) -> dict[str, Any]:
    data = trial.validation
    if data is None:
        return {}
    options = {name: trial.options[name] for name in ("validation_freq", "validation_steps")}
    if isinstance(data, ArrayBatches):
        return {"validation_data": batches_for(trial.model, data), **options}
    if isinstance(data.x, Stream):
        stack.callback(data.x.leave)
        return {"validation_data": stack.enter_context(data.x.for_keras()), **options}
    given = data.x if data.y is None else (data.x, data.y, data.sample_weight)
    size = trial.options["validation_batch_size"]
    return {"validation_data": given, "validation_batch_size": size, **options}


def _as_given(part: Any) -> dict[str, Any]:
    return {"x": part.x, "y": part.y, "sample_weight": part.sample_weight}


@contextlib.contextmanager
def _deferring_the_average(optimizer: Any) -> Iterator[None]:
    """At its end, `fit` overwrites the weights with their moving average. A pause is no end."""
    if not hasattr(optimizer, "finalize_variable_values"):
        yield
        return
    finalize = optimizer.finalize_variable_values

    def finalize_for_callbacks(variables: Any) -> None:
        if sys._getframe(1).f_code.co_name != "fit":
            finalize(variables)

    vars(optimizer)["finalize_variable_values"] = finalize_for_callbacks
    try:
        yield
    finally:
        del vars(optimizer)["finalize_variable_values"]
