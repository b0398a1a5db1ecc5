"""Tracks what training changes beside the model's variables and the callbacks' own attributes.

A callback may anneal a variable that the loss has captured, count in a global, or set a layer's
rate. A rebuilt trial has to get those values back, or else go on from before they changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from manyfit.training.compat import untracked
from manyfit.training.compat.keras_api import BACKEND, IS_KERAS_2, keras
from manyfit.training.compat.model_state import variables_of
from manyfit.training.compat.structure import optimizers_of
from manyfit.training.inspection.fingerprints import state_digest
from manyfit.training.inspection.state_finder import (
    ABSENT,
    Opaque,
    Path,
    Place,
    Settings,
    StateFinder,
    is_scalar,
    is_variable,
)
from manyfit.training.spec.kinds import is_a
from manyfit.training.spec.serialized_snapshot import is_plain

#: A place, a key, a digest of the first value there, and the present value. Snapshots store these.
Change = tuple[Path, Any, str, Any]
#: A place with its path, a key, and the value there that is not the first one.
_Difference = tuple[Path, Place, Any, Any]


class SideChanges(NamedTuple):
    """The values that have changed since training began, by what a snapshot can do with them."""

    restorable: list[Change]
    #: The names of changed values that no snapshot can hold.
    lost: list[str]
    #: The names of changed values that a rebuilt trial would trace into its steps, although this
    #: trial's steps have older ones.
    traced: list[str]
    #: True if the model can read a changed value.
    reach_the_model: bool


class SideState:
    """One trial's state outside its model and its callbacks.

    Make it at the moment when a rebuilt trial would be given its snapshot.

    On JAX and TensorFlow a step reads Python's values only once, as it is traced. So that a rebuilt
    trial takes the same steps, `pin` holds those values at the first ones until it has traced.
    """

    def __init__(self, model: Any, callbacks: list[Any], after: Any) -> None:
        self._model, self._compiled = model, (model.optimizer, model.loss)
        variables = variables_of(model)
        self._count = len(variables)
        finder = StateFinder([*variables, *_metric_variables(model), *untracked.state_of(model)])
        self._of_model = finder.find("model", [model, *optimizers_of(model)])
        self._places = self._of_model | finder.find("after", after)
        shared = set(finder.met)
        for name, callback in callbacks_by_name(callbacks).items():
            # A container of plain values that only the callback holds is among its attributes.
            own = [v for v in vars(callback).values() if id(v) not in shared and _is_data(v)]
            finder.met |= {id(value): value for value in own}
            self._places |= finder.find(name, callback)
            for value in own:
                finder.met.pop(id(value), None)
        #: By id, the objects whose state this takes care of.
        self.objects = finder.met
        self._first = {path: place.read() for path, place in self._places.items()}
        #: The places that `restore` has written, and those that had changed before it did.
        self._restored: set[tuple[Path, Any]] = set()
        self._set_by_building: set[tuple[Path, Any]] = set()
        self._pinned: list[tuple[Place, Any, Any, Any]] | None = None
        #: Keras's step functions, if they are known to have been traced with the first values.
        self._traced_at_first: tuple[Any, Any] | None = None

    @property
    def has_other_variables(self) -> bool:
        """Tell whether the variables have changed, so that no snapshot fits a rebuilt model."""
        model = self._model
        if self._compiled[0] is not model.optimizer or self._compiled[1] is not model.loss:
            return True
        # On TensorFlow, a rebuilt model takes a step to get the variables that training makes.
        return BACKEND != "tensorflow" and self._count != len(variables_of(model))

    def on_traced(self) -> None:
        """Note that all the steps which the trial will ever take have been traced."""
        if self._pinned is not None or not self.changes().traced:
            self._traced_at_first = self._step_functions()

    def changes(self) -> SideChanges:
        with self.unpinned():
            return self._changes()

    def _changes(self) -> SideChanges:
        differences = self._differences()
        is_as_traced = self._traced_at_first == self._step_functions()
        can_pin = is_as_traced and not self._is_traced_anew(differences)
        restorable, lost, traced, reach_the_model = [], [], [], False
        for path, place, key, value in differences:
            first = self._first[path].get(key, ABSENT)
            is_new = isinstance(place, Settings) and (first is ABSENT or first is None)
            if isinstance(place, Settings) and _is_left_by_keras(first, value):
                continue
            if isinstance(place, Opaque) or value is ABSENT or not is_plain((key, value), {}):
                lost += [] if is_new else [_name_of(path, key)]
                continue
            restorable.append((path, key, _digest(first), value))
            if path in self._of_model and not is_new:
                reach_the_model = True
                traced += [_name_of(path, key)] if self._is_traced(place) and not can_pin else []
        return SideChanges(restorable, lost, traced, reach_the_model)

    def restore(self, changes: list[Change]) -> None:
        """Make these changes in place of the trial's own.

        A place that began with another value here keeps it: a changed parameter has set it.
        """
        with self.unpinned():
            for path, key, _, _ in self._changes().restorable:
                self._set_by_building.add((path, key))
                if key in self._first[path]:
                    self._places[path].write(key, self._first[path][key])
            for path, key, first, value in changes:
                if path in self._places and first == _digest(self._first[path].get(key, ABSENT)):
                    self._places[path].write(key, value)
                    self._restored.add((path, key))

    def pin(self) -> None:
        """Give the values that a step reads only once their first values, until `unpin`."""
        self.unpin()
        differences = self._differences()
        differences = [] if self._is_traced_anew(differences) else differences
        self._pinned = [
            (place, key, value, self._first[path][key])
            for path, place, key, value in differences
            if path in self._of_model
            and self._is_traced(place)
            and key in self._first[path]
            and (self._first[path][key] is not None or self._was_restored(path, key))
        ]
        for place, key, _, first in self._pinned:
            place.write(key, first)

    def _was_restored(self, path: Path, key: Any) -> bool:
        """Tell a callback's value from one that a layer gave an empty attribute as it was built."""
        return (path, key) in self._restored - self._set_by_building

    def unpin(self) -> None:
        pinned, self._pinned = self._pinned or [], None
        for place, key, value, _ in pinned:
            place.write(key, value)

    @contextlib.contextmanager
    def unpinned(self) -> Iterator[None]:
        is_pinned = self._pinned is not None
        self.unpin()
        yield
        if is_pinned:
            self.pin()

    def _is_traced_anew(self, differences: list[_Difference]) -> bool:
        """Tell whether Keras has traced again: after a new `compile`, or a frozen layer on JAX."""
        is_frozen = any(key == "_trainable" for _, _, key, _ in differences)
        return self.has_other_variables or (BACKEND == "jax" and is_frozen)

    def _step_functions(self) -> tuple[Any, Any]:
        return self._model.train_function, self._model.test_function

    def _differences(self) -> list[_Difference]:
        return [
            (path, place, key, value)
            for path, place in self._places.items()
            for key, value in place.differences(self._first[path], place.read()).items()
        ]

    def _is_traced(self, place: Place) -> bool:
        """Tell whether a step reads this place only once, as Keras traces it."""
        model = self._model
        if isinstance(place, Opaque) or BACKEND == "torch" or model.run_eagerly:
            return False
        if BACKEND == "jax":
            return bool(model.jit_compile)
        return isinstance(place, Settings) or not is_variable(place.owner)


def callbacks_by_name(callbacks: list[Any]) -> dict[str, Any]:
    """Name callbacks by class and number, since a later call may add one that only watches."""
    named: dict[str, Any] = {}
    for callback in callbacks:
        kind = type(callback).__name__
        named[f"{kind} {1 + sum(name.split()[0] == kind for name in named)}"] = callback
    return named


def _metric_variables(model: Any) -> list[Any]:
    metrics = [each for each in model._flatten_layers() if isinstance(each, keras.metrics.Metric)]
    return [v for m in metrics for v in m.variables] if IS_KERAS_2 else model.metrics_variables


def _is_data(value: Any) -> bool:
    """Tell whether a callback's state holds a value as it is, with nothing of the user's inside."""
    return not callable(value) and (is_plain(value, {}) or is_variable(value))


def _is_left_by_keras(first: Any, value: Any) -> bool:
    """Tell whether a layer has kept a tensor of its last call, or made or dropped a part."""
    is_tensor = hasattr(value, "shape") and not is_plain(value, {})
    is_dropped = not is_scalar(first) and (value is None or value is ABSENT)
    return is_tensor or is_dropped or is_a(value, "keras", "Layer")


def _digest(value: Any) -> str:
    return "absent" if value is ABSENT else state_digest(value)


def _name_of(path: Path, key: Any) -> str:
    steps = [step for step in (*path, key) if step not in (None, "cell", "cell_contents", "value")]
    return f"`{str(steps[-1]).lstrip('_')}`"
