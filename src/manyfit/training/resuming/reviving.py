"""Trained models that need the user's code. It comes from this process, never from the files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from manyfit.runs import Trial
from manyfit.runs.framework import import_keras
from manyfit.system.locks import lockable
from manyfit.training import nest
from manyfit.training.plan import Planned
from manyfit.workers.context import current, using
from manyfit.workers.packing import CannotTravel, Parcel, pack


def loader_from(skeleton: Parcel) -> Callable[..., Any]:
    """A `Trial._loader`, from the model without weights that a worker has sent."""
    return functools.partial(_load, skeleton.open, None)


def loader_for(planned: Planned, folder: Path, arrays: Mapping[str, Any]) -> Callable[..., Any]:
    """A `Trial._loader` for a kept trial, which calls the builder."""
    takes = None if planned.spec.is_in_place else planned.spec.takes["model"]
    build = functools.partial(
        _build, planned.model, takes, planned.params, planned.spec.name, folder
    )
    return functools.partial(_load, build, _sample_of(arrays))


def hand_back_for(trial: Trial, first_epoch: int, arrays: Mapping[str, Any]) -> Callable[..., None]:
    """Gives a model that is trained in place the state of a kept trial."""

    def hand_back(model: Any) -> None:
        _fill(model, _sample_of(arrays), trial.model_path)
        history = model.history = import_keras().callbacks.History()
        history.history = trial.history
        history.epoch = list(range(first_epoch, first_epoch + len(trial.history.get("loss", ()))))
        history.set_model(model)

    return hand_back


def _load(
    make: Callable[[], Any],
    sample: Any,
    path: Path,
    *,
    compile: bool = True,
    custom_objects: object = None,
    safe_mode: object = None,
) -> Any:
    model = make()
    _fill(model, sample, path)
    if not compile:
        model.optimizer, model.compiled = None, False
    return model


def _fill(model: Any, sample: Any, path: Path | None) -> None:
    if sample is not None and not all(layer.built for layer in model._flatten_layers()):
        model(sample)
    optimizer = getattr(model, "optimizer", None)
    if hasattr(import_keras(), "ops") and optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    with lockable(Path(str(path))) as readable:
        model.load_weights(str(readable))


def _build(
    model: Any, takes: tuple[str, ...] | None, params: dict[str, Any], name: str, folder: Path
) -> Any:
    with contextlib.suppress(CannotTravel):  # As a worker would, so the caller's layers are spared.
        if (parcel := pack((model, params))).holds_keras:
            model, params = parcel.open()
    with using(dataclasses.replace(current(), params=params, name=name, directory=folder)):
        return model if takes is None else model(**{name: params[name] for name in takes})


def _sample_of(arrays: Mapping[str, Any]) -> Any:
    return nest.map_leaves(lambda leaf: leaf[:1].copy(), arrays.get("x"))
