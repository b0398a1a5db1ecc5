"""Loads models that need the user's code, which comes from this process, never from the files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from manyfit.runs import Trial
from manyfit.runs.framework import import_keras
from manyfit.serialization import CannotTravel, Payload, serialize
from manyfit.system.locks import lockable
from manyfit.training.spec import nest
from manyfit.training.spec.plan import PlannedTrial
from manyfit.workers.context import current, using

_IN_CONTEXT = ("params", "name", "directory", "fold", "validation_rows")


def loader_from(skeleton: Payload, structure: Any) -> Callable[..., Any]:
    """Return a `Trial._loader` that fills the model without weights which a worker has sent."""
    return functools.partial(_load, skeleton.open, None, structure)


def loader_for(
    planned: PlannedTrial, trial: Trial, arrays: Mapping[str, Any], structure: Any
) -> Callable[..., Any]:
    """Return a `Trial._loader` for a kept trial, which calls the builder."""
    spec = planned.spec
    arguments = None if spec.is_in_place else spec.arguments_of("model", planned.params)
    build = functools.partial(_build, planned.model, arguments, trial)
    return functools.partial(_load, build, _sample_of(arrays), structure)


def update_from(
    trial: Trial, first_epoch: int, arrays: Mapping[str, Any], structure: Any
) -> Callable[..., None]:
    """Return a function that gives a model which is trained in place a kept trial's state."""

    def update(model: Any) -> None:
        _fill(model, _sample_of(arrays), structure, trial.model_path)
        history = model.history = import_keras().callbacks.History()
        history.history = trial.history
        history.epoch = list(range(first_epoch, first_epoch + trial._epochs_run))
        history.set_model(model)

    return update


def _load(
    make: Callable[[], Any],
    sample: Any,
    structure: Any,
    path: Path,
    *,
    compile: bool = True,
    custom_objects: object = None,
    safe_mode: object = None,
) -> Any:
    model = make()
    _fill(model, sample, structure, path)
    if not compile:
        model.optimizer, model.compiled = None, False
    return model


def _fill(model: Any, sample: Any, structure: Any, path: Path | None) -> None:
    from manyfit.training.compat.keras_api import IS_KERAS_2, has_call
    from manyfit.training.compat.structure import build_as

    if not has_call(model):
        model.built = True
    elif sample is not None and not all(layer.built for layer in model._flatten_layers()):
        model(sample)
    optimizer = getattr(model, "optimizer", None)
    if structure:
        build_as(structure, model)
    elif not IS_KERAS_2 and optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    with lockable(Path(str(path))) as readable:
        model.load_weights(str(readable))


def _build(model: Any, arguments: dict[str, Any] | None, trial: Trial) -> Any:
    with contextlib.suppress(CannotTravel):  # As a worker would, so the caller's layers are spared.
        if (payload := serialize((model, arguments))).holds_keras:
            model, arguments = payload.open()
    known = {name: getattr(trial, name) for name in _IN_CONTEXT}
    with using(dataclasses.replace(current(), **known, rows=trial._attachment("rows"))):
        return model if arguments is None else model(**arguments)


def _sample_of(arrays: Mapping[str, Any]) -> Any:
    return nest.map_leaves(lambda leaf: leaf[:1].copy(), arrays.get("x"))
