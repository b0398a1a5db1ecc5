"""Observes what one trial depends on beside its code: the files that it reads, the data it gets."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from manyfit.training.compat.global_state import RandomState
from manyfit.training.compat.keras_api import keras
from manyfit.training.inspection.dataset_files import paths_in
from manyfit.training.inspection.file_use import FileLog
from manyfit.training.inspection.fingerprints import Fingerprinter, state_digest
from manyfit.training.inspection.fingerprints.arrays import digest
from manyfit.training.spec import nest
from manyfit.training.spec.kinds import kind_of
from manyfit.training.spec.messages import Observed
from manyfit.workers import context

#: Where Keras calls the hooks of callbacks from.
_HOOK_CALLERS = ("keras.src.callbacks", "keras.callbacks", "tf_keras.src.callbacks")


class DependencyObserver:
    """Collects the files, the data and the callbacks' effects that one trial depends on.

    `earlier` has the digests of the data that functions gave the directory's earlier trials.
    """

    def __init__(self, trial: int, attempt: int, earlier: Mapping[str, str]) -> None:
        self.files = FileLog()
        self._trial, self._attempt, self._earlier = trial, attempt, earlier
        self._received: dict[str, str] = {}
        self._changed: list[str] = []
        self._outputs: list[str] = []
        self._callbacks_act = self._has_reported_acting = False

    def receive(self, name: str, function: Callable[[], Any], arguments: Any) -> Any:
        """Return what a data function gives, and note its digest under these `arguments`."""
        asked, random_state = context.times_asked, RandomState.capture()
        value = function()
        if kind_of(value):
            self.files.add_named(paths_in(value))
        if context.times_asked != asked:  # The function may give each trial data of its own.
            return value
        software = sys.version_info[:2], getattr(keras, "__version__", None)
        key = digest(name, state_digest(arguments), random_state.digest(), software)
        self._received[key] = found = _digest_of(value)
        if self._earlier.get(key, found) != found:
            random_state.install()
            if _digest_of(function()) == found:  # Else its data is random, and has not changed.
                self._changed.append(name)
        return value

    def note_callbacks(self, callbacks: list[Any], *, steer: bool) -> None:
        """Note the files that the callbacks write. Unless they `steer`, ignore those they read."""
        if not steer:
            self.files.ignored_modules += _HOOK_CALLERS
        self._outputs = [os.path.abspath(path) for path in map(_output_of, callbacks) if path]

    def note_parameters(self, params: Mapping[str, Any]) -> None:
        """Count as read the files that the trial's parameters name."""
        self.files.add_named(nest.leaves(dict(params)), may_be_written=True)

    def note_that_callbacks_act(self) -> None:
        self._callbacks_act = True

    def take_observed(self) -> Observed | None:
        """Return what has been observed since the last call, if anything has."""
        acts = self._callbacks_act and not self._has_reported_acting
        facts = self.files.take(), self._received, self._changed, self._outputs, acts
        self._received, self._changed, self._outputs = {}, [], []
        self._has_reported_acting = self._callbacks_act
        return Observed(self._trial, self._attempt, *facts) if any(facts[0] + facts[1:]) else None


def _digest_of(value: Any) -> str:
    return Fingerprinter(known=(), is_data_set=bool(kind_of(value))).of(value)


def _output_of(callback: Any) -> Any:
    """Return the path that one of Keras's callbacks needs to itself."""
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        return None if "{val_" in str(callback.filepath) else callback.filepath
    if isinstance(callback, keras.callbacks.CSVLogger):
        return None if callback.append else callback.filename
    return callback.backup_dir if isinstance(callback, keras.callbacks.BackupAndRestore) else None
