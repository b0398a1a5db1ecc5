"""A trial's callbacks, which see one training however often it pauses."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from manyfit.system import stopwatch
from manyfit.training.compat.keras_api import BACKEND, is_keras_own, keras, overrides

_HOOKS = [f"on_{span}_{edge}" for span in ("train", "epoch", "test") for edge in ("begin", "end")]


class Listener(Protocol):
    """The trial that the callbacks belong to."""

    def on_begun(self) -> None:
        """Hear that the callbacks' `on_train_begin` has run."""

    def beginning_an_epoch(self) -> contextlib.AbstractContextManager[None]:
        """Surround the callbacks' `on_epoch_begin`."""

    def on_measured(self) -> None:
        """Hear that an epoch's metrics are known, before any callback can change a weight."""

    def on_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        """Hear that an epoch has ended, with whatever the callbacks added to its logs."""


class TrialCallbacks(keras.callbacks.CallbackList):
    """Passes the beginning and the end of a training on only once.

    Each call of `Model.fit` begins and ends a training, which would reset `EarlyStopping`. So only
    `finish` passes the end on. An epoch's beginning is passed on once too, since one engine may
    leave that epoch to another.
    """

    def __init__(self, callbacks: list[Any], model: Any, listener: Listener, **params: Any) -> None:
        self.given = callbacks
        self.has_begun = False
        self._listener = listener
        #: The last epoch that has begun.
        self.open_epoch: int | None = None
        self._measured_epoch: int | None = None
        #: The phases whose first step has been taken, and whether the running step is such a one.
        self._warm: set[str] = set()
        self._is_compiling = False
        #: The names in the last epoch's logs before the callbacks added theirs.
        self.logged_by_the_model: set[str] = set()
        self._before_each_step: Callable[[], None] = _nothing
        history = [keras.callbacks.History()] * (not _any_is(callbacks, keras.callbacks.History))
        #: The callbacks whose state belongs in a snapshot.
        self.stateful = [*callbacks, *history]
        self._last = _Forward(listener.on_epoch)
        super().__init__([*self.stateful, self._last], model=model, verbose=0, **params)

    @property
    def epochs_looked_up(self) -> int | None:
        """The epochs that the training will have, if a callback has looked that up."""
        return self.params.get("epochs") if self.params.has_given_epochs else None

    @property
    def has_own_hooks(self) -> bool:
        """True if the user's code runs as a training, an epoch or a validation begins or ends."""
        return any(map(self.runs_users_code, _HOOKS))

    @property
    def has_users_code(self) -> bool:
        """True if there are such hooks, or a `LearningRateScheduler` with the user's function."""
        schedules = (getattr(callback, "schedule", None) for callback in self.given)
        return self.has_own_hooks or any(callable(s) and not is_keras_own(s) for s in schedules)

    @contextlib.contextmanager
    def calling(
        self, *, before_step: Callable[[], None], after_epoch: Callable[[], None]
    ) -> Iterator[None]:
        """Have a loop of Keras's call these too, for the length of the block."""
        self._before_each_step, self._last.afterwards = before_step, after_epoch
        try:
            yield
        finally:
            self._before_each_step = self._last.afterwards = _nothing

    def runs_users_code(self, hook: str) -> bool:
        """Tell whether anything at all may happen in this hook, such as a change of the model."""
        return any(not is_keras_own(getattr(callback, hook)) for callback in self.given)

    def set_params(self, params: Any) -> None:
        """Take only the first params: as an item of a list, this hears of each call of `fit`."""
        if not getattr(self, "params", None):
            super().set_params(_Params(params))

    def set_model(self, model: Any) -> None:
        if getattr(self, "model", None) is not model:
            super().set_model(model)

    def _implements_train_batch_hooks(self) -> bool:
        """Answer Keras 2, which asks this of the items of a list."""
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
        self._before_each_step()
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
        self.logged_by_the_model = {"learning_rate", *(logs or ())}
        super().on_epoch_end(epoch, logs)
        if logs is not None and overrides(self.model, "fit"):
            logs.update(self._last.logs)  # The callbacks that the model added come next.

    def on_train_end(self, logs: Any = None) -> None:
        pass

    def finish(self, logs: dict[str, Any]) -> None:
        super().on_train_end(logs)

    def own_epoch_end_hooks(self) -> list[Callable[[int, dict[str, Any]], None]]:
        """Return the `on_epoch_end` of each callback that has one of the user's."""
        return [each.on_epoch_end for each in self.given if not is_keras_own(each.on_epoch_end)]

    def _before_step(self, phase: str) -> None:
        """Count the first step of each kind as compiling, which Keras does inside that step."""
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


class _Params(dict[str, Any]):
    """`Callback.params`, which notes whether "epochs" was looked up."""

    has_given_epochs = False

    def __getitem__(self, name: str) -> Any:
        self.has_given_epochs |= name == "epochs"
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class _Forward(keras.callbacks.Callback):
    """The last callback, which tells the trial what the others have made of an epoch's logs."""

    def __init__(self, on_epoch: Callable[[int, dict[str, Any]], None]) -> None:
        super().__init__()
        self._on_epoch = on_epoch
        self.afterwards: Callable[[], None] = _nothing
        self.logs: dict[str, Any] = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.logs = logs
        self._on_epoch(epoch, logs)
        self.afterwards()


def _nothing() -> None:
    pass


def _any_is(callbacks: list[Any], kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in callbacks)
