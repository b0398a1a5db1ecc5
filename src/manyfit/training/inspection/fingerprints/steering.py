"""Whether a callback acts on the training, as far as its code shows. Most only log or save."""

from __future__ import annotations

import itertools
from dis import Instruction
from types import CodeType
from typing import Any

from manyfit.training.inspection.fingerprints.code import steps_of, with_inner
from manyfit.training.inspection.fingerprints.walk import Fingerprinter
from manyfit.training.spec import nest

#: Keras's callbacks that only watch.
_OBSERVERS = ("CSVLogger", "History", "ModelCheckpoint", "ProgbarLogger", "TensorBoard")
_PASSIVE = (*_OBSERVERS, "Callback", "LambdaCallback", "MonitorCallback")
_SETTINGS = ("stop_training", "learning_rate", "lr", "momentum", "rate", "trainable")
_ACTIONS = {
    *("assign", "assign_add", "assign_sub", "set_value", "set_weights", "load_weights", "setattr"),
    *("compile", "fit", "train_on_batch", "apply_gradients", "set_random_seed"),
    *("EarlyStopping", "LearningRateScheduler", "ReduceLROnPlateau", "TerminateOnNaN"),
    *("BackupAndRestore", "SwapEMAWeights"),
}


def sort_out(callbacks: Any) -> tuple[Any, Any]:
    """Those that act on the training, and the user's own that do not."""
    if callable(callbacks):
        return (callbacks, []) if steers(callbacks) else ([], callbacks)
    steering: list[Any] = []
    watching: list[Any] = []
    for callback in nest.leaves(getattr(callbacks, "callbacks", callbacks)):
        if not _is_keras_observer(callback):
            (steering if steers(callback) else watching).append(callback)
    return steering, watching


def _is_keras_observer(callback: Any) -> bool:
    kind = type(callback)
    if (kind.__module__, kind.__name__) == ("tqdm.keras", "TqdmCallback"):  # It holds the time.
        return True
    return kind.__name__ in _OBSERVERS and kind.__module__.startswith(("keras.", "tf_keras."))


def steers(callback: object) -> bool:
    """Also for a function that makes callbacks. False is no proof that it does not."""
    walk = Fingerprinter(known=())
    walk.of(callback)
    codes = (inner for code in walk.codes for inner in with_inner(code))
    return any(map(_is_active_callback, walk.library_classes)) or any(map(_acts, codes))


def _is_active_callback(cls: type) -> bool:
    return cls.__name__ not in _PASSIVE and any(base.__name__ == "Callback" for base in cls.__mro__)


def _acts(code: CodeType) -> bool:
    steps, calls = steps_of(code), not _ACTIONS.isdisjoint(code.co_names)
    return calls or _changes_a_setting(steps) or _adds_to_the_logs(steps)


def _changes_a_setting(steps: list[Instruction]) -> bool:
    return any(
        step.opname == "STORE_ATTR" and step.argval in _SETTINGS and _loaded(owner) != "self"
        for owner, step in itertools.pairwise(steps)
    )


def _adds_to_the_logs(steps: list[Instruction]) -> bool:
    return any(
        _loaded(step) == "logs" and (first.argval == "update" or second.opname == "STORE_SUBSCR")
        for step, first, second in zip(steps, steps[1:], steps[2:], strict=False)
    )


def _loaded(step: Instruction) -> object:
    """From Python 3.13, one step may load two variables."""
    is_pair = "LOAD_FAST" in step.opname and isinstance(step.argval, tuple)
    return step.argval[-1] if is_pair else step.argval
