"""Carries out a population's commands, which read or change one member between two epochs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable
from typing import Any, cast

from manyfit.training.compat import keras_api
from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2, to_numpy
from manyfit.training.compat.model_state import (
    assign,
    build_optimizer,
    slots_of,
    variables_of,
)
from manyfit.training.compat.reading import values_of
from manyfit.training.compat.structure import optimizers_of
from manyfit.training.engines.selection import Engines
from manyfit.training.spec import member_commands as commands
from manyfit.training.spec.member_commands import Shapes, UpdateMember, VariableLayout
from manyfit.training.spec.trial import OptimizerSpec, TrialSpec
from manyfit.training.trainer import probing
from manyfit.training.trainer.building import make_optimizer
from manyfit.training.trainer.finishing import evaluate
from manyfit.training.trainer.live_trial import LiveTrial
from manyfit.training.trainer.snapshots import Snapshot, refuse_loss
from manyfit.workers.context import current


def carry_out(command: commands.MemberCommand, trial: LiveTrial, engines: Engines) -> Any:
    """Return the answer to a command, for a member that is paused between two epochs."""
    match command:
        case commands.DescribeVariables():
            return _layout_of(trial)
        case commands.GetMode():
            return _mode_of(trial)
        case commands.GetWeights():
            return values_of(trial.model.weights)
        case commands.Evaluate(others, on_training_data):
            return _evaluate(trial, engines, others, on_training_data)
        case commands.IsLearningRate(spec, name):
            return _is_learning_rate(trial, spec, name)
        case commands.GetShapes(spec):
            return _shapes_at(trial, spec)
        case commands.UpdateMember():
            return _update(trial, command)
        case commands.EndTraining():
            return _end_training(trial)


def _layout_of(trial: LiveTrial) -> VariableLayout:
    if trial.options["steps_per_epoch"] and not trial.train.is_stateless:
        raise ValueError(
            "A population cannot read a data set by `steps_per_epoch`: it would begin anew in each "
            "generation, and never reach its later batches. Pass arrays, or a data set that ends."
        )
    _make_variables(trial)
    model, variables = trial.model, variables_of(trial.model)
    places = {id(variable): place for place, variable in enumerate(variables)}
    trainable = set(map(id, model.trainable_weights))
    return VariableLayout(
        shapes=_shapes(model.weights),
        trains=[id(weight) in trainable for weight in model.weights],
        places=[places[id(weight)] for weight in model.weights],
        count=len(variables) - sum(len(slots_of(o)) for o in optimizers_of(model)),
        optimizers=[type(_inner(optimizer)).__name__ for optimizer in optimizers_of(model)],
        size=sum(math.prod(variable.shape) for variable in variables) * 4,
    )


def _mode_of(trial: LiveTrial) -> str:
    scorer = trial.scorer
    scorer.check(trial.model, [scorer.monitor])
    return scorer.mode


def _evaluate(
    trial: LiveTrial, engines: Engines, others: list[Any] | None, on_training_data: bool
) -> dict[str, Any]:

    own = None if others is None else values_of(trial.model.weights)
    try:
        if others is not None:
            assign(trial.model.weights, others)
        logs = evaluate(trial, engines, validation=True)
        if on_training_data or not trial.scorer.monitor.startswith("val_"):
            logs |= evaluate(trial, engines, validation=False)
        return cast("dict[str, Any]", keras_api.plain(logs))
    finally:
        if own is not None:
            assign(trial.model.weights, own)


def _is_learning_rate(trial: LiveTrial, spec: TrialSpec, name: str) -> bool:
    with _undoing_globals(trial):
        return probing.is_only_the_learning_rate(spec, name)


def _shapes_at(trial: LiveTrial, spec: TrialSpec) -> Shapes:
    with _undoing_globals(trial), probing.built(spec, trial.train.sample()) as model:
        return _shapes(model.weights)


def _update(trial: LiveTrial, changes: UpdateMember) -> VariableLayout:
    model, layout = trial.model, _layout_of(trial)
    cast("dict[str, Any]", current().params).update(changes.params.open())
    settings = _new_settings(trial, changes.former) if changes.former else []
    if changes.snapshot is not None and changes.layout is not None:
        if BACKEND == "torch" and (sample := trial.train.sample()) is not None:
            keras_api.build_like_fit(model, sample)  # Else `fit` would, and draw a random number.
        snapshot = Snapshot.deserialize(changes.snapshot)
        values = _inherited(model, layout, snapshot.model.variables, changes)
        callbacks = snapshot.callbacks if changes.keeps_callback_states else {}
        refuse_loss(snapshot.lost, "is copied or rebuilt")
        state = dataclasses.replace(snapshot.model, variables=values)
        trial.state.restore(dataclasses.replace(snapshot, model=state, callbacks=callbacks))
        trial.scorer = snapshot.scorer
    if changes.former is not None:
        trial.scorer.disown_logs()
    for variable, value in settings:
        variable.assign(value)
    if changes.optimizer is not None:
        _adjust(model, changes.optimizer, restarts=not changes.keeps_optimizer_state)
    if changes.learning_rate is not None:
        model.optimizer.learning_rate = changes.learning_rate
    if changes.weights is not None:
        if trial.scorer.logs:
            trial.scorer.see_last_weights(model)  # Else its last logs would pass for these.
        assign(model.weights, changes.weights)
    trial.epoch = changes.epoch
    if changes.logs is not None and (epochs := trial.epoch - trial.options["initial_epoch"]):
        trial.scorer.amend(model, changes.logs, epochs)
    return layout


def _end_training(trial: LiveTrial) -> None:
    trial.options = {**trial.options, "epochs": trial.epoch}


def _make_variables(trial: LiveTrial) -> None:
    """Make the variables that the first step would make."""
    model, before = trial.model, len(variables_of(trial.model))
    with trial.distribution.building():
        probing.make_weights(model, trial.train.sample())
        build_optimizer(model.optimizer, model.trainable_variables)
    if len(variables_of(model)) != before:
        trial.on_begun()  # What the member has now is how it began.


def _inherited(
    model: Any, own: VariableLayout, given: list[Any], changes: UpdateMember
) -> list[Any]:
    """Return a value for each variable: the given one, wherever this model has its like."""
    theirs, variables = changes.layout, variables_of(model)
    assert theirs is not None
    taken = dict(zip(own.places, theirs.places, strict=True))
    parts = [(own.seeds, theirs.seeds)]
    if changes.keeps_optimizer_state and own.optimizers == theirs.optimizers:
        parts.append((range(own.count, len(variables)), range(theirs.count, len(given))))
    for mine, others in parts:
        if _shapes(variables[n] for n in mine) == _shapes(given[n] for n in others):
            taken |= zip(mine, others, strict=True)
    return [given[taken[n]] if n in taken else to_numpy(v) for n, v in enumerate(variables)]


def _new_settings(trial: LiveTrial, former: TrialSpec) -> list[tuple[Any, Any]]:
    """Return the variables that a fresh model has from its changed parameters, and their values.

    The state that the model is about to take over would undo them.
    """
    with _undoing_globals(trial), probing.built(former, trial.train.sample()) as model:
        before = {role: to_numpy(variable) for role, variable in _settings(model).items()}
    return [
        (variable, to_numpy(variable))
        for (kind, n), variable in _settings(trial.model).items()
        # A rate may have been a schedule. A weight that has just been frozen keeps its value.
        if (before[kind, n] != to_numpy(variable) if (kind, n) in before else kind == "rate")
    ]


def _settings(model: Any) -> dict[tuple[str, int], Any]:
    """Return the learning rates, and the single numbers among the weights that do not train."""
    rates = (getattr(_inner(o), "_learning_rate", None) for o in optimizers_of(model))
    numbers = {id(w) for w in model.non_trainable_weights if math.prod(w.shape) == 1}
    found = {("rate", n): rate for n, rate in enumerate(rates) if hasattr(rate, "assign")}
    return found | {("weight", n): w for n, w in enumerate(model.weights) if id(w) in numbers}


def _adjust(model: Any, optimizer: OptimizerSpec, *, restarts: bool) -> None:
    old, new = _inner(model.optimizer), make_optimizer(optimizer)
    if restarts:
        build_optimizer(new, model.trainable_variables)
        assign(slots_of(old), values_of(slots_of(new)))
    if IS_KERAS_2 and hasattr(new._learning_rate, "assign"):  # It is none of the slots there.
        old.learning_rate = to_numpy(new.learning_rate)


def _inner(optimizer: Any) -> Any:
    """Return the optimizer that mixed precision has wrapped, or else this one."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _undoing_globals(trial: LiveTrial) -> contextlib.AbstractContextManager[None]:
    """Surround a call of the builder whose model is only looked at."""
    return trial.own_globals.undoing() if trial.own_globals else contextlib.nullcontext()


def _shapes(arrays: Iterable[Any]) -> Shapes:
    return [tuple(array.shape) for array in arrays]
