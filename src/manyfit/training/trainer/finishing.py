"""Ends a trial's training as `Model.fit` does, and then scores and saves its model."""

from __future__ import annotations

import functools
from typing import Any

from manyfit.runs.details import Details, positions_of_rare_metrics
from manyfit.training.compat import keras_api
from manyfit.training.compat.model_state import WeightsUpdate
from manyfit.training.engines.base import Logs
from manyfit.training.engines.selection import Engines
from manyfit.training.spec.messages import Finished, SavedModel
from manyfit.training.trainer import saving
from manyfit.training.trainer.after import call_after
from manyfit.training.trainer.identity import metric_values
from manyfit.training.trainer.live_trial import LiveTrial
from manyfit.training.trainer.model_checks import note_trained
from manyfit.training.trainer.scorer import cannot_score
from manyfit.workers.context import current


def finish(trial: LiveTrial, engines: Engines) -> Finished:
    """Return the report of a trial that is over. Call this inside the trial's scope."""
    engine, engine_reason = engines.describe(trial)
    if trial.pending_snapshot is not None:  # The trial was stopped before it could go on.
        trial.callbacks.on_train_begin()
    trial.state.unpin()
    model, scorer = trial.model, trial.scorer
    # A trial that was stopped may be in the middle of an epoch.
    snapshot = None if trial.was_stopped or trial.is_held else trial.snapshot()
    has_stopped_itself, last_values = bool(model.stop_training), metric_values(trial)
    _end_training(trial)

    def measure(*, validation: bool) -> Logs:
        can_evaluate = keras_api.can_evaluate(model)
        return evaluate(trial, engines, validation=validation) if can_evaluate else {}

    metrics = keras_api.plain(scorer.settle(model, measure, functools.partial(_log_again, trial)))
    trial.last_snapshot = snapshot
    saved, update = _save(trial)  # Before `after`, which may change the model or fail.
    if trial.after is not None:
        after = functools.partial(
            trial.after, **trial.spec.arguments_of("after", current().params or {})
        )
        result = call_after(after, model, scorer.monitor)
        if result.scores_new_weights:
            saved, update = _save(trial)
            metrics = keras_api.plain(measure(validation=False) | measure(validation=True))
        metrics |= result.metrics
    score = scorer.final_score(model, metrics)
    attachments = {
        "rows": current().rows if saved.skeleton else None,  # Loading may call the builder.
        "validation_rows": current().validation_rows,
        "columns": trial.columns or None,
    }
    return Finished(
        trial.id,
        trial.attempt,
        was_stopped=trial.was_stopped,
        history=scorer.history,
        metrics=metrics,
        score=score,
        mode=scorer.mode,
        engine=engine,
        engine_reason=trial.distribution.reason or engine_reason,  # Building may have changed it.
        jit_compile=bool(getattr(model, "jit_compile", False)),
        model=saved,
        update_model=update,
        snapshot=snapshot,
        attachments={name: value for name, value in attachments.items() if value is not None},
        has_stopped_itself=has_stopped_itself and not trial.was_stopped,
        metric_values=last_values,
        details=Details(
            first_epoch=trial.options["initial_epoch"],
            logged_at=positions_of_rare_metrics(scorer.logs),
            rows_of_x=trial.rows_of_x,
            build_config=None if trial.came_built else saving.build_config_of(model),
        ),
    )


def evaluate(trial: LiveTrial, engines: Engines, *, validation: bool) -> Logs:
    """Measure weights that no epoch has, on the validation data or else on the training data."""
    if not validation:
        return engines.evaluate(trial, trial.train)
    logs = {} if trial.validation is None else engines.evaluate(trial, trial.validation)
    return {f"val_{name}": value for name, value in logs.items()}


def _end_training(trial: LiveTrial) -> None:
    note_trained(trial.model)  # Again, since only training may have built the model.
    if logs := trial.scorer.logs:
        trial.scorer.see_last_weights(trial.model)
        keras_api.finalize_weights(trial.model)
    if trial.callbacks.has_begun:
        trial.callbacks.finish(logs[-1] if logs else {})


def _log_again(trial: LiveTrial, logs: dict[str, Any]) -> dict[str, Any]:
    """Return `logs` with the `monitor` that one of the user's callbacks computes, if one does.

    Those callbacks end the epoch once more, up to the one that gives the value.
    """
    monitor, hooks = trial.scorer.monitor, trial.callbacks.own_epoch_end_hooks()
    if monitor in trial.callbacks.logged_by_the_model or not hooks:
        return logs
    for on_epoch_end in hooks:
        try:
            on_epoch_end(trial.epoch - 1, logs)
        except Exception as error:
            raise cannot_score(monitor) from error
        if monitor in logs:
            return logs
    raise cannot_score(monitor)


def _save(trial: LiveTrial) -> tuple[SavedModel, WeightsUpdate | None]:
    with trial.distribution.detached():
        trial.saved = saving.save(trial.model, trial.order.directory)
    if not trial.spec.is_in_place:
        return trial.saved, None
    batch = trial.train.sample(1)
    sample = None if batch is None else keras_api.inputs_in(batch)
    return trial.saved, WeightsUpdate.capture(trial.model, sample, trial.scorer.history)
