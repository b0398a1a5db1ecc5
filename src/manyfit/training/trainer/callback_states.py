"""Takes and restores the attributes of callbacks that rebuilt ones would not have by themselves.

The other attributes stay out of a snapshot. They may be functions, layers or data, or paths into a
run directory that has been moved since.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from manyfit.training.compat.keras_api import IS_KERAS_2, is_keras_own, keras, to_numpy
from manyfit.training.compat.model_state import slots_of
from manyfit.training.compat.structure import optimizers_of
from manyfit.training.inspection.fingerprints import Fingerprinter
from manyfit.training.inspection.state_finder import is_variable
from manyfit.training.spec.serialized_snapshot import is_plain
from manyfit.training.trainer.side_state import callbacks_by_name

#: The only functions that a stored snapshot may hold. `EarlyStopping` chooses one as it runs.
COMPARISONS = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in (("numpy", np), *([] if IS_KERAS_2 else [("keras", keras.ops)]))
    for name in ("less", "greater")
}
#: What Keras sets on a callback, and sets again on the rebuilt one.
_ATTACHMENTS = ("model", "_model", "params")
#: Keras's callbacks that open their files anew, and the attributes that hold those.
_FILES = {
    "CSVLogger": ("csv_file", "writer"),
    "TensorBoard": ("_writers", "_prev_summary_state"),
}
#: The key of a `CSVLogger`'s file in its state. No attribute can have this name.
_ROWS = "rows of its file"


class CallbackStates:
    """The state of one trial's callbacks. Make it before `on_train_begin`."""

    def __init__(self, callbacks: list[Any], model: Any) -> None:
        self._model = model
        self._callbacks = callbacks_by_name(callbacks)
        #: By id, the objects that `SideState` takes care of.
        self._side_objects: Mapping[int, Any] = {}
        #: The attributes that hold state which no snapshot can see, such as a file being written.
        self._unseen: set[tuple[str, str]] = set()
        #: The digests of the attributes before and after `on_train_begin`.
        self._made = self._begun = self._digests()
        #: The numbers that each callback begins with.
        self._counters: dict[str, dict[str, Any]] = {}

    def on_begun(self, side_objects: Mapping[int, Any]) -> None:
        """Note the state after `on_train_begin`, and the objects that `SideState` takes care of."""
        self._side_objects = {}
        self._unseen = {key for key, digest in self._digests().items() if digest is None}
        self._side_objects = side_objects
        self._begun = self._digests()
        self._counters = {
            name: {k: v for k, v in vars(callback).items() if _is_counter(k, v)}
            for name, callback in self._callbacks.items()
        }

    def take(self, *, only_plain: bool) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """Return the states, and the names of the attributes that are left out of them."""
        states: dict[str, dict[str, Any]] = {name: {} for name in self._callbacks}
        left_out = []
        for (name, attribute), now in self._digests().items():
            value = vars(self._callbacks[name])[attribute]
            now = None if (name, attribute) in self._unseen and not only_plain else now
            made, begun = self._made.get((name, attribute)), self._begun.get((name, attribute))
            if (
                now is not None
                and now == begun
                and (now == made or id(value) in self._side_objects)
            ):
                continue
            value = to_numpy(value) if is_variable(value) else value
            # What `on_train_begin` makes, it makes again. A plain value may be a time or chance.
            if now is not None and is_plain(value, COMPARISONS):
                states[name][attribute] = value
            elif now is None or (now != begun and only_plain):
                left_out.append(f"`{attribute}`")
            elif now != begun:
                states[name][attribute] = value
        for name, callback in self._callbacks.items():
            is_logger = isinstance(callback, keras.callbacks.CSVLogger)
            if is_logger and Path(callback.filename).is_file():
                states[name][_ROWS] = Path(callback.filename).read_bytes()
        return states, left_out

    def restore(self, states: dict[str, dict[str, Any]]) -> None:
        """Give the callbacks these states. Call this after `on_train_begin`, which resets them."""
        for name, callback in self._callbacks.items():
            # The callback may have run already, and now takes over another trial's state.
            vars(callback).update(self._counters[name])
            for attribute, value in states.get(name, {}).items():
                if attribute == _ROWS:
                    continue
                if is_variable(vars(callback).get(attribute)):
                    vars(callback)[attribute].assign(value)
                else:
                    vars(callback)[attribute] = value
            if rows := states.get(name, {}).get(_ROWS):
                _resume_logging(callback, rows)

    def _digests(self) -> dict[tuple[str, str], str | None]:
        """Digest each attribute of each callback. One whose state cannot be seen gets None."""
        model, digests = self._model, {}
        optimizers = [optimizer for optimizer in optimizers_of(model) if optimizer is not None]
        layers = list(model._flatten_layers())
        known = [*layers, *optimizers, *self._callbacks.values(), *self._side_objects.values()]
        known += [weight for layer in layers for weight in _own_weights(layer)]
        known += [slot for optimizer in optimizers for slot in slots_of(optimizer)]
        fingerprinter = Fingerprinter(is_exact=True, known=known)
        for name, callback in self._callbacks.items():
            own = (base.__name__ for base in type(callback).__mro__ if is_keras_own(base))
            left_out = {*_ATTACHMENTS, *(a for base in own for a in _FILES.get(base, ()))}
            for attribute, value in vars(callback).items():
                if attribute not in left_out:
                    digest = fingerprinter.of(value)
                    digests[name, attribute] = None if fingerprinter.is_incomplete else digest
                    if fingerprinter.is_incomplete:
                        fingerprinter = Fingerprinter(is_exact=True, known=known)
        return digests


def _own_weights(layer: Any) -> list[Any]:
    lists = ("_trainable_variables", "_non_trainable_variables", "_trainable_weights")
    return [weight for name in lists for weight in vars(layer).get(name, ())]


def _is_counter(attribute: str, value: Any) -> bool:
    is_file = any(attribute in attributes for attributes in _FILES.values())
    is_number = value is None or isinstance(value, int | float)
    return is_number and not is_file and attribute not in _ATTACHMENTS


def _resume_logging(logger: Any, rows: bytes) -> None:
    """Give a `CSVLogger` its earlier rows back. Unless it appends, it has just emptied its file."""
    if not logger.append:
        logger.csv_file.close()
        Path(logger.filename).write_bytes(rows)
        logger.csv_file = open(logger.filename, "a")  # noqa: SIM115
        logger.writer = None  # One that has logged already would write to the closed file.
    logger.append_header = not Path(logger.filename).stat().st_size
