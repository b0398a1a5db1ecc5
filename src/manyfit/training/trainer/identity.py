"""Proves that two trials would take the same epochs, and lets one take over those of the other.

The proof is a digest of all that an epoch depends on: the traced steps, the state that they begin
with, the batches, and the Python that runs between them. A trial has none if a part is unknown.
"""

from __future__ import annotations

import builtins
import dataclasses
import dis
import enum
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.base import Batches
from manyfit.training.compat.keras_api import BACKEND, is_keras_own, keras, overrides, to_numpy
from manyfit.training.compat.metrics import metric_names
from manyfit.training.compat.model_state import assign, digest_of, variables_of
from manyfit.training.compat.reading import values_of
from manyfit.training.spec import nest
from manyfit.training.spec.inputs import Data
from manyfit.training.spec.messages import TakeOver
from manyfit.training.trainer.live_trial import LiveTrial
from manyfit.training.trainer.snapshots import Snapshot

#: Keras's callbacks that write nothing, and never ask how many epochs there will be.
_CALLBACKS = {
    "EarlyStopping",
    "History",
    "LearningRateScheduler",
    "ReduceLROnPlateau",
    "TerminateOnNaN",
}
_ATTACHMENTS = ("model", "_model", "params")
#: The functions, and the attributes of anything, that a schedule's formula may name.
_ARITHMETIC = {name for name in dir(math) if not name.startswith("_")} | {
    *("abs", "float", "int", "len", "max", "min", "round"),
    *("clip", "interp", "math", "maximum", "minimum", "ops", "power"),
}
_LIBRARIES = ("builtins", "math", "numpy", "keras", "tensorflow")
_EFFECTS = "IMPORT", "DELETE", "STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_S"
#: More data than this is read only for a trial that is expected to have an equal.
_MOST_BYTES_ON_THE_OFF_CHANCE = 32 << 20
_BLOCK_BYTES = 8 << 20


class _Unknown(Exception):
    """The trial depends on something that no digest can stand for."""


def identity_of(trial: LiveTrial, computation: str, shared: Data) -> str | None:
    """Return a digest that trials share only if they train alike, for as long as both train.

    Call this inside the trial's scope, before its first epoch.
    """
    most_bytes = math.inf if trial.order.has_relatives else _MOST_BYTES_ON_THE_OFF_CHANCE
    try:
        parts = [
            computation,
            _described({**trial.options, "epochs": None}, _refuse),
            [*map(_callback, trial.callbacks.given)],
            _metrics(trial.model),
            [_batches(each, shared, most_bytes) for each in (trial.train, trial.validation)],
            _first_state(trial),
        ]
    except _Unknown:
        return None
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def take_over(trial: LiveTrial, order: TakeOver) -> None:
    """Take a trial that has not trained to the snapshot of one with the same identity."""
    model = trial.model
    snapshot = Snapshot.deserialize(order.snapshot).completed(trial.frozen, model)
    assert snapshot is not None  # The identity covers the frozen weights.
    trial.state.restore(snapshot)
    trial.epoch, trial.scorer = snapshot.epoch, snapshot.scorer
    model.stop_training = model.stop_training or snapshot.has_stopped
    # An epoch leaves these too, for `after` to see.
    assign(model.metrics_variables, order.metric_values)
    for callback in trial.callbacks.stateful:
        if isinstance(callback, keras.callbacks.History):
            model.history = callback
    if BACKEND == "torch":
        model.eval()


def metric_values(trial: LiveTrial) -> list[Any]:
    """Return what a trial that takes over this one's snapshot needs beside it."""
    return values_of(trial.model.metrics_variables) if trial.order.milestones else []


def _first_state(trial: LiveTrial) -> object:
    """Describe the variables, the random generators, and all else that a snapshot replaces."""
    model, snapshot = trial.model, trial.state.take(trial.epoch, trial.scorer, 0, trial.frozen)
    if snapshot is None or snapshot.extras:
        raise _Unknown
    digest = hashlib.sha1(snapshot.state, usedforsecurity=False)
    for piece in snapshot.arrays:
        digest.update(piece)
    trainable = [variable.trainable for variable in variables_of(model)]
    return digest.digest(), trainable, model.steps_per_execution


def _metrics(model: Any) -> object:
    """Describe the Python that resets the metrics and turns them into logs, which no trace has."""
    metrics = list(_with_nested(model.metrics))
    if overrides(model, "get_metrics_result", "reset_metrics") or any(
        overrides(metric, "result", "reset_state") for metric in metrics
    ):
        raise _Unknown
    # Their other attributes are variables, or functions that the steps have traced.
    settings = [(type(each), _described(vars(each), lambda other: None)) for each in metrics]
    return metric_names(model), settings


def _with_nested(metrics: Any) -> Iterator[Any]:
    for metric in metrics:
        yield metric
        yield from _with_nested(getattr(metric, "metrics", ()))


def _callback(callback: Any) -> object:
    kind = type(callback)
    if not is_keras_own(kind) or kind.__name__ not in _CALLBACKS:
        raise _Unknown
    attributes = {k: v for k, v in vars(callback).items() if k not in _ATTACHMENTS}
    if any(name.startswith("on_") for name in attributes):
        raise _Unknown
    schedule, comparison = attributes.pop("schedule", None), attributes.pop("monitor_op", None)
    if not (comparison is None or isinstance(comparison, np.ufunc) or is_keras_own(comparison)):
        raise _Unknown
    functions = _described(schedule, _schedule), getattr(comparison, "__name__", None)
    return kind, functions, _described(attributes, _refuse)


def _schedule(schedule: Any) -> object:
    kind = type(schedule)
    if is_keras_own(kind) and issubclass(kind, keras.optimizers.schedules.LearningRateSchedule):
        return kind, _described(vars(schedule), _refuse)
    return _formula(schedule) if kind is FunctionType else _refuse(schedule)


def _formula(function: FunctionType) -> object:
    """Describe a function that only does arithmetic, on its arguments and on plain values."""
    code = function.__code__
    if any(isinstance(constant, CodeType) for constant in code.co_consts):
        raise _Unknown
    try:
        values = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A cell is empty.
        raise _Unknown from None
    for op in dis.get_instructions(code):
        if op.opname == "LOAD_GLOBAL":
            values.append(function.__globals__.get(op.argval, vars(builtins).get(op.argval)))
        elif op.opname.startswith(_EFFECTS) or (
            op.opcode in dis.hasname and op.argval not in _ARITHMETIC
        ):
            raise _Unknown
    values += [function.__defaults__, function.__kwdefaults__]
    text = code.co_code, code.co_consts, code.co_names, code.co_argcount
    return text, _described(values, _arithmetic)


def _arithmetic(value: Any) -> object:
    name = getattr(value, "__name__", "")
    if isinstance(value, ModuleType):
        return name if name.partition(".")[0] in _LIBRARIES else _refuse(value)
    module = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
    return (module, name) if name in _ARITHMETIC and module in _LIBRARIES else _refuse(value)


def _batches(batches: Batches | None, shared: Data, most_bytes: float) -> object:
    """Describe batches in a way that is the same in every worker."""
    if batches is None:
        return None
    if not isinstance(batches, ArrayBatches):
        raise _Unknown
    places = {id(array): place for place, array in enumerate(nest.leaves(shared.arrays))}
    part = batches.part

    def content(array: Any) -> object:
        if id(array) in places and not array.flags.writeable:
            return places[id(array)]
        rows, row_bytes = batches.rows, array[:1].nbytes
        if array.dtype.kind in "OT" or len(rows) * row_bytes > most_bytes:
            raise _Unknown
        step = max(1, _BLOCK_BYTES // max(row_bytes, 1))
        blocks = (array[rows[start : start + step]] for start in range(0, len(rows), step))
        return array.dtype, array.shape, digest_of(blocks)

    arrays = nest.map_leaves(content, (part.x, part.y, part.sample_weight))
    names = sorted({field.name for field in dataclasses.fields(batches)} - {"part", "tuning"})
    return arrays, _described([part.rows, *(getattr(batches, name) for name in names)], repr)


def _described(value: Any, other: Callable[[Any], object]) -> object:
    """Return something whose `repr` tells plain values apart. `other` describes the rest."""
    if value is None or isinstance(value, int | float | str | enum.Enum):
        return value
    if isinstance(value, Mapping):
        return [(key, _described(item, other)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_described(item, other) for item in value]
    is_array = isinstance(value, np.ndarray | np.generic)
    if is_array or (keras.ops.is_tensor(value) and not hasattr(value, "assign")):
        array = value if is_array else to_numpy(value)
        return (
            other(value)
            if array.dtype.hasobject
            else (array.dtype, array.shape, digest_of([array]))
        )
    return other(value)


def _refuse(value: Any) -> object:
    raise _Unknown
