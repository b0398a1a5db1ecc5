"""The errands of a population: each reads or changes one member between two epochs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, cast

from manyfit.training.engines import Engine
from manyfit.training.grafts import Graft, Layout, Optimizer, Shapes
from manyfit.training.protocol import Spec
from manyfit.training.worker import compat, probing
from manyfit.training.worker.compat import BACKEND, IS_KERAS_2, keras, to_numpy
from manyfit.training.worker.feed import Feed
from manyfit.training.worker.resident import Resident, refuse_loss
from manyfit.training.worker.state import (
    assign,
    build_optimizer,
    slots_of,
    variables_of,
)
from manyfit.training.worker.structure import optimizers_of
from manyfit.workers.context import current


def describe(engine: Engine) -> Layout:
    trial = engine.trial
    if trial.options["steps_per_epoch"] and not isinstance(trial.train, Feed):
        raise ValueError(
            "A population cannot read a data set by `steps_per_epoch`: it would begin anew in each "
            "generation, and never reach its later batches. Pass arrays, or a data set that ends."
        )
    _make_variables(trial)
    model, variables = trial.model, variables_of(trial.model)
    places = {id(variable): place for place, variable in enumerate(variables)}
    trainable = set(map(id, model.trainable_weights))
    return Layout(
        shapes=_shapes(model.weights),
        trains=[id(weight) in trainable for weight in model.weights],
        places=[places[id(weight)] for weight in model.weights],
        count=len(variables) - sum(len(slots_of(o)) for o in optimizers_of(model)),
        optimizers=[type(_inner(optimizer)).__name__ for optimizer in optimizers_of(model)],
        size=sum(math.prod(variable.shape) for variable in variables) * 4,
    )


def mode(engine: Engine) -> str:
    judge = engine.trial.judge
    judge.check(engine.trial.model, [judge.monitor])
    return judge.mode


def weights(engine: Engine) -> list[Any]:
    return [to_numpy(weight) for weight in engine.trial.model.weights]


def measure(engine: Engine, others: list[Any] | None, on_training_data: bool) -> dict[str, Any]:
    """The metrics of its weights, or those that it would have with others."""
    trial, own = engine.trial, None if others is None else weights(engine)
    try:
        if others is not None:
            assign(trial.model.weights, others)
        logs = engine.evaluate(True)
        if on_training_data or not trial.judge.monitor.startswith("val_"):
            logs |= engine.evaluate(False)
        return cast("dict[str, Any]", compat.plain(logs))
    finally:
        if own is not None:
            assign(trial.model.weights, own)


def is_learning_rate(engine: Engine, spec: Spec, name: str) -> bool:
    with engine.trial.undoing_globals():
        return probing.is_only_the_learning_rate(spec, name)


def shapes_at(engine: Engine, spec: Spec) -> Shapes:
    """Those of the weights that another point has. It raises what its builder raises."""
    with engine.trial.undoing_globals(), probing.built(spec, _sample(engine.trial)) as model:
        return _shapes(model.weights)


def graft(engine: Engine, changes: Graft) -> Layout:
    trial, model, layout = engine.trial, engine.trial.model, describe(engine)
    cast("dict[str, Any]", current().params).update(changes.params.open())
    settings = _new_settings(trial, changes.former) if changes.former else []
    if changes.snapshot is not None and changes.layout is not None:
        if BACKEND == "torch" and (sample := _sample(trial)) is not None:
            compat.build_like_fit(model, sample)  # Else `fit` would, and draw a random number.
        snapshot = changes.snapshot.open()
        values = _inherited(model, layout, snapshot.variables, changes)
        callbacks = snapshot.callbacks if changes.keeps_callback_states else {}
        refuse_loss(snapshot.lost, "is copied or rebuilt")
        trial.restore(dataclasses.replace(snapshot, variables=values, callbacks=callbacks))
        trial.judge = snapshot.judge
    if changes.former is not None:
        trial.judge.disown_logs()
    for variable, value in settings:
        variable.assign(value)
    if changes.optimizer is not None:
        _adjust(model, changes.optimizer, restarts=not changes.keeps_optimizer_state)
    if changes.learning_rate is not None:
        model.optimizer.learning_rate = changes.learning_rate
    if changes.weights is not None:
        if trial.judge.logs:
            trial.judge.see_last_weights(model)  # Else its last logs would pass for these.
        assign(model.weights, changes.weights)
    trial.epoch = changes.epoch
    if changes.logs is not None and (epochs := trial.epoch - trial.options["initial_epoch"]):
        trial.judge.amend(model, changes.logs, epochs)
    return layout


def wind_up(engine: Engine) -> None:
    """The epoch that it has done was its last."""
    trial = engine.trial
    trial.options = {**trial.options, "epochs": trial.epoch}


def recompiled(model: Any, optimizer: Optimizer) -> Any:
    if compat.overrides(model, "compile"):
        raise ValueError(
            f"{type(model).__name__} has a `compile` of its own, so manyfit cannot give it another "
            "optimizer. Make the optimizer a parameter of the builder."
        )
    if IS_KERAS_2:
        model.optimizer = model._get_optimizer(_make(optimizer))
    else:
        model.compile(**{**model._compile_config.config, "optimizer": _make(optimizer)})
    return model


def _make(optimizer: Optimizer) -> Any:
    base = keras.optimizers.Optimizer
    known: dict[str, Any] = {}
    for name in dir(keras.optimizers):
        if isinstance(kind := getattr(keras.optimizers, name), type) and kind is not base:
            known[name.lower()] = kind
    if optimizer.name.lower() not in known:
        raise ValueError(
            f"Keras has no optimizer {optimizer.name!r}. Choose one of: {', '.join(known)}. "
            "One of your own can be a parameter of the builder."
        )
    return known[optimizer.name.lower()].from_config(dict(optimizer.settings))


def _make_variables(trial: Resident) -> None:
    """Those that the first step would make."""
    model, before = trial.model, len(variables_of(trial.model))
    with trial.spread.building():
        probing.make_weights(model, _sample(trial))
        build_optimizer(model.optimizer, model.trainable_variables)
    if len(variables_of(model)) != before:
        trial.on_begun()  # What it has now is how it began.


def _inherited(model: Any, own: Layout, given: list[Any], changes: Graft) -> list[Any]:
    """A value for each variable: the given weights, and the given seeds and optimizer's state
    where this model has their like."""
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


def _new_settings(trial: Resident, former: Spec) -> list[tuple[Any, Any]]:
    """The variables that a fresh model has from its changed parameters, and their values.

    The state that it is about to take over would undo them.
    """
    with trial.undoing_globals(), probing.built(former, _sample(trial)) as model:
        before = {role: to_numpy(variable) for role, variable in _settings(model).items()}
    return [
        (variable, to_numpy(variable))
        for (kind, n), variable in _settings(trial.model).items()
        # A rate may have been a schedule. A weight that has just been frozen keeps its value.
        if (before[kind, n] != to_numpy(variable) if (kind, n) in before else kind == "rate")
    ]


def _settings(model: Any) -> dict[tuple[str, int], Any]:
    """The learning rates, and the single numbers among the weights that do not train."""
    rates = (getattr(_inner(o), "_learning_rate", None) for o in optimizers_of(model))
    numbers = {id(w) for w in model.non_trainable_weights if math.prod(w.shape) == 1}
    found = {("rate", n): rate for n, rate in enumerate(rates) if hasattr(rate, "assign")}
    return found | {("weight", n): w for n, w in enumerate(model.weights) if id(w) in numbers}


def _adjust(model: Any, optimizer: Optimizer, *, restarts: bool) -> None:
    old, new = _inner(model.optimizer), _make(optimizer)
    if restarts:
        build_optimizer(new, model.trainable_variables)
        assign(slots_of(old), [to_numpy(slot) for slot in slots_of(new)])
    if IS_KERAS_2 and hasattr(new._learning_rate, "assign"):  # It is none of the slots there.
        old.learning_rate = to_numpy(new.learning_rate)


def _inner(optimizer: Any) -> Any:
    """Mixed precision wraps it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _sample(trial: Resident) -> Any:
    return trial.train.sample() if isinstance(trial.train, Feed) else None


def _shapes(arrays: Iterable[Any]) -> Shapes:
    return [tuple(array.shape) for array in arrays]
