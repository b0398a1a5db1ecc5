"""A trial's callbacks, which see one training however often it pauses."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from manyfit.runs.logs import TRIAL_LOG
from manyfit.runs.records import RECORD
from manyfit.system import stopwatch
from manyfit.training.compat.keras_api import BACKEND, is_keras_own, keras, overrides
from manyfit.training.spec import nest
from manyfit.training.trainer import file_sync
from manyfit.training.trainer.saving import MODEL_FILES
from manyfit.training.trainer.scorer import cannot_score

_BATCH_HOOKS = tuple(
    f"on_{phase}batch_{edge}" for phase in ("", "train_", "test_") for edge in ("begin", "end")
)


class Listener(Protocol):
    def on_begun(self) -> None:
        """After the callbacks' `on_train_begin`."""

    def beginning_an_epoch(self) -> contextlib.AbstractContextManager[None]:
        """Around the callbacks' `on_epoch_begin`."""

    def on_batch(self) -> None: ...

    def on_measured(self) -> None:
        """Once in an epoch: its metrics are known, and no callback has changed a weight since."""

    def on_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        """After it, with whatever they added to the logs."""


class TrialCallbacks(keras.callbacks.CallbackList):
    """Each call of `Model.fit` begins and ends a training, which resets `EarlyStopping`.

    So the beginning is passed on only once, and the end only by `finish`. An epoch's beginning is
    passed on once too, since one engine may leave that epoch to another.
    """

    def __init__(self, callbacks: list[Any], model: Any, listener: Listener, **params: Any) -> None:
        self.given = callbacks
        self.has_begun = False
        self._listener = listener
        #: The last that has begun.
        self.open_epoch: int | None = None
        self._measured_epoch: int | None = None
        #: The phases whose first step has been taken, and whether the running step is such a one.
        self._warm: set[str] = set()
        self._is_compiling = False
        self._logged_by_the_model: set[str] = set()
        history = [keras.callbacks.History()] * (not _any_is(callbacks, keras.callbacks.History))
        #: All whose state belongs in a snapshot.
        self.stateful = [*callbacks, *history]
        self._last = _Forward(listener.on_epoch)
        super().__init__([*self.stateful, self._last], model=model, verbose=0, **params)

    @property
    def per_batch_callback(self) -> str | None:
        """The name of a callback that needs Python between two steps, if there is one."""
        for callback in self.given:
            saves_per_epoch = getattr(callback, "save_freq", None) == "epoch"
            if not (saves_per_epoch and is_keras_own(type(callback))) and any(
                _implements(callback, hook) for hook in _BATCH_HOOKS
            ):
                return type(callback).__name__
        return None

    @property
    def has_read_epochs(self) -> bool:
        """Whether a callback has looked up how many epochs the training will have."""
        return bool(self.params.has_given_epochs)

    def runs_users_code(self, hook: str) -> bool:
        """Whether anything at all may happen in this hook, such as a change of the model."""
        return any(not is_keras_own(getattr(callback, hook)) for callback in self.given)

    def set_params(self, params: Any) -> None:
        """Only once: as an item of a list, it is told of each call of `fit`."""
        if not getattr(self, "params", None):
            super().set_params(_Params(params))

    def set_model(self, model: Any) -> None:
        if getattr(self, "model", None) is not model:
            super().set_model(model)

    def _implements_train_batch_hooks(self) -> bool:
        """Keras 2 asks the items of a list."""
        return True

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.has_begun:
            self.has_begun = True
            super().on_train_begin(logs)
            self._listener.on_begun()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.open_epoch != epoch:
            self.open_epoch = epoch
            with self._listener.beginning_an_epoch():
                super().on_epoch_begin(epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._listener.on_batch()
        super().on_train_batch_begin(batch, logs)
        # The last batch of an epoch is mostly shorter, and so has a program of its own.
        self._before_step("last" if batch and batch + 1 == self.params.get("steps") else "train")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_step()
        super().on_train_batch_end(batch, logs)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        super().on_test_batch_begin(batch, logs)
        self._before_step("test")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_step()
        super().on_test_batch_end(batch, logs)

    def on_test_end(self, logs: Any = None) -> None:
        self._measure()
        super().on_test_end(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._measure()
        self._logged_by_the_model = {"learning_rate", *(logs or ())}
        super().on_epoch_end(epoch, logs)
        if logs is not None and overrides(self.model, "fit"):
            logs.update(self._last.logs)  # Ours wrote to a copy, and the model's come next.

    def on_train_end(self, logs: Any = None) -> None:
        pass

    def finish(self, logs: dict[str, Any]) -> None:
        super().on_train_end(logs)

    def log_again(self, monitor: str, epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
        """Return `logs` with the `monitor` that one of the user's callbacks computes, if one does.

        Those callbacks end the epoch once more, up to the one that gives the value.
        """
        if monitor in self._logged_by_the_model:
            return logs
        own = [each for each in self.given if not is_keras_own(each.on_epoch_end)]
        for callback in own:
            try:
                callback.on_epoch_end(epoch, logs)
            except Exception as error:
                raise cannot_score(monitor) from error
            if monitor in logs:
                return logs
        if own:
            raise cannot_score(monitor)
        return logs

    def _before_step(self, phase: str) -> None:
        """Keras compiles inside the first step of a kind."""
        if phase not in self._warm:
            self._warm.add(phase)
            model = self.model
            if not model.run_eagerly and (BACKEND == "tensorflow" or model.jit_compile):
                self._is_compiling = True
                stopwatch.switch_to("compiling")

    def _after_step(self) -> None:
        if self._is_compiling:
            self._is_compiling = False
            stopwatch.switch_to("training")

    def _measure(self) -> None:
        if self._measured_epoch != self.open_epoch:
            self._measured_epoch = self.open_epoch
            self._listener.on_measured()


def copies_of(callbacks: list[Any]) -> list[Any]:
    """For `processes=0`, where these are the caller's own objects."""
    copies = []
    for callback in callbacks:
        try:
            copies.append(copy.deepcopy(callback))
        except (TypeError, RuntimeError):  # It holds a lock, a file or the like.
            copies.append(copy.copy(callback))
    return copies


def as_list(callbacks: Any) -> list[Any]:
    is_container = isinstance(callbacks, keras.callbacks.CallbackList)
    found = list(callbacks.callbacks) if is_container else nest.leaves(callbacks)
    for callback in found:
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(f"`callbacks` must hold Keras callbacks, but has {callback!r}.")
    return found


def give_own_files(callbacks: list[Any], folder: Path) -> None:
    """Keep trials that were given one path from overwriting each other's files."""
    known = keras.callbacks
    for callback in callbacks:
        for kind, attribute in ((known.ModelCheckpoint, "filepath"), (known.CSVLogger, "filename")):
            if isinstance(callback, kind):
                setattr(callback, attribute, _inside(folder, Path(getattr(callback, attribute))))
        if isinstance(callback, known.TensorBoard):
            callback.log_dir = file_sync.stand_in_for(f"{callback.log_dir}/{folder.name}", folder)
        if isinstance(callback, known.BackupAndRestore):
            for attribute, path in vars(callback).items():
                if attribute.endswith("_path") and isinstance(path, str):
                    vars(callback)[attribute] = str(folder / "backup" / Path(path).name)
            callback.backup_dir = str(folder / "backup")


def _inside(folder: Path, path: Path) -> str:
    """All of the path is kept, since `best/model.keras` and `last/model.keras` are two files."""
    with contextlib.suppress(ValueError):
        path = path.relative_to(Path.cwd())
    parts = [part for part in path.parts if part not in (path.anchor, "..")]
    if parts[0] in (RECORD, TRIAL_LOG, *MODEL_FILES):
        parts[0] = f"callback-{parts[0]}"
    moved = folder.joinpath(*parts)
    if "{" not in str(moved.parent):  # Else it is a pattern, whose folders Keras makes.
        moved.parent.mkdir(parents=True, exist_ok=True)
    return str(moved)


class _Params(dict[str, Any]):
    """`Callback.params`, which notes whether "epochs" was looked up."""

    has_given_epochs = False

    def __getitem__(self, name: str) -> Any:
        self.has_given_epochs |= name == "epochs"
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class _Forward(keras.callbacks.Callback):
    def __init__(self, on_epoch: Callable[[int, dict[str, Any]], None]) -> None:
        super().__init__()
        self._on_epoch = on_epoch
        self.logs: dict[str, Any] = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.logs = logs
        self._on_epoch(epoch, logs)


def _any_is(callbacks: list[Any], kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in callbacks)


def _implements(callback: Any, hook: str) -> bool:
    return not getattr(getattr(callback, hook), "_is_default", False)
