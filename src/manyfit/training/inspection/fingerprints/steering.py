"""Tells from its code whether a callback acts on the training. Most only log or save."""

from __future__ import annotations

import itertools
from dis import Instruction
from types import CodeType
from typing import Any

from manyfit.training.inspection.fingerprints.bytecode import instructions_of, with_inner
from manyfit.training.inspection.fingerprints.values import Fingerprinter
from manyfit.training.spec import nest

#: Keras's callbacks that only watch.
_OBSERVERS = ("CSVLogger", "History", "ModelCheckpoint", "ProgbarLogger", "TensorBoard")
_PASSIVE = (*_OBSERVERS, "Callback", "LambdaCallback", "MonitorCallback")
#: Code that sets one of these attributes, on anything but itself, acts on the training.
_SETTINGS = ("stop_training", "learning_rate", "lr", "momentum", "rate", "trainable")
#: Code that names one of these functions or classes acts on the training.
_ACTIONS = {
    *("assign", "assign_add", "assign_sub", "set_value", "set_weights", "load_weights", "setattr"),
    *("compile", "fit", "train_on_batch", "apply_gradients", "set_random_seed"),
    *("EarlyStopping", "LearningRateScheduler", "ReduceLROnPlateau", "TerminateOnNaN"),
    *("BackupAndRestore", "SwapEMAWeights"),
}


def partition_callbacks(callbacks: Any) -> tuple[Any, Any]:
    """Return the callbacks that act on the training, and the user's own that only watch."""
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
    """Tell whether a callback, or a function that makes callbacks, acts on the training.

    False is no proof that it does not.
    """
    fingerprinter = Fingerprinter(known=())
    fingerprinter.of(callback)
    met = fingerprinter.code
    codes = (inner for code in met.users_code for inner in with_inner(code))
    return any(map(_is_active_callback, met.library_classes)) or any(map(_acts, codes))


def _is_active_callback(cls: type) -> bool:
    return cls.__name__ not in _PASSIVE and any(base.__name__ == "Callback" for base in cls.__mro__)


def _acts(code: CodeType) -> bool:
    ops, calls = instructions_of(code), not _ACTIONS.isdisjoint(code.co_names)
    return calls or _changes_a_setting(ops) or _adds_to_the_logs(ops)


def _changes_a_setting(ops: list[Instruction]) -> bool:
    return any(
        op.opname == "STORE_ATTR" and op.argval in _SETTINGS and _loaded(owner) != "self"
        for owner, op in itertools.pairwise(ops)
    )


def _adds_to_the_logs(ops: list[Instruction]) -> bool:
    return any(
        _loaded(op) == "logs" and (first.argval == "update" or second.opname == "STORE_SUBSCR")
        for op, first, second in zip(ops, ops[1:], ops[2:], strict=False)
    )


def _loaded(op: Instruction) -> object:
    """Return the last variable that an instruction loads. From Python 3.13, it may load two."""
    is_pair = "LOAD_FAST" in op.opname and isinstance(op.argval, tuple)
    return op.argval[-1] if is_pair else op.argval
