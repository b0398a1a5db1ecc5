"""Keeps the members of a gang in step.

Each member has a whole model of its own, and runs the same `Model.fit` on the same batches.
Only there do they meet: in its steps, and between them to agree. All else, such as a snapshot, a
save or an `evaluate` in a callback, happens on one host, so no member can wait for another in it.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.compat.keras_api import keras, to_numpy
from manyfit.training.compat.model_state import variables_of
from manyfit.training.distribute import patches
from manyfit.training.distribute.base import WrappingDistribution
from manyfit.training.distribute.patches import around
from manyfit.training.spec import nest
from manyfit.training.spec.errors import SetupError

#: Keras's callbacks that write files or messages, which only the first member is to do.
_WRITERS = ("CSVLogger", "ModelCheckpoint", "ProgbarLogger", "RemoteMonitor", "TensorBoard")
#: The data is checksummed in pieces of this size, since it may not fit in memory.
_BYTES_AT_ONCE = 2**24
#: How far a weight may be from the first member's, relative to its norm, since hosts with other
#: hardware round otherwise.
_ROUNDING = 1e-3


class Communicator(Protocol):
    """One member's connection to the other members of its gang."""

    rank: int
    size: int
    #: The devices of this member.
    devices: Sequence[Any]

    def sum(self, values: Any) -> Any:
        """Return the sum of one NumPy vector of int32 from each member. This waits for them all."""


@runtime_checkable
class _TrialCallbackList(Protocol):
    """The callbacks that the trainer gives to `Model.fit`, unlike a list of the user's."""

    has_begun: bool


class MultiHostDistribution(WrappingDistribution):
    """What the backends share of a distribution that splits each batch over hosts."""

    communicator: Communicator
    #: True while the steps that run are ones that all members take.
    is_collective = False

    def attach(self, communicator: Communicator) -> None:
        self.communicator, self.is_later_member = communicator, communicator.rank > 0
        each = f" of {len(communicator.devices)} GPUs" if len(communicator.devices) > 1 else ""
        self.reason = f"each batch is split over {communicator.size} hosts{each}"
        self._has_stepped = False

    def check_data(self, train: Any, validation: Any) -> None:
        for name, data in (("x", train), ("validation_data", validation)):
            if data is not None and not isinstance(data, ArrayBatches):
                raise SetupError(
                    f"With `hosts_per_task`, `{name}` must be arrays, from which all hosts take "
                    "the same batches. `manyfit.load`, `manyfit.images` and `manyfit.tfrecords` "
                    "read files into arrays."
                )
        self._data_checksums = [
            _checksum_of_batches(data) if data else 0 for data in (train, validation)
        ]

    def callbacks_for_this_host(self, callbacks: list[Any]) -> list[Any]:
        if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in callbacks):
            raise SetupError(
                "`BackupAndRestore` would restore only one of the hosts of `hosts_per_task`. Leave "
                "it out: a trial goes on from its last checkpoint by itself."
            )
        writers = tuple(getattr(keras.callbacks, name) for name in _WRITERS if self.is_later_member)
        return [keras.callbacks.Callback() if isinstance(c, writers) else c for c in callbacks]

    def keep_in_step(self) -> None:
        """Wrap the model's methods, so that the members run the trial's `fit` together."""
        self.wrap_method(patches.FIT, self._fit)
        self.wrap_method(patches.MAKE_TRAIN_FUNCTION, functools.partial(self._make, "train"))
        self.wrap_method(patches.MAKE_TEST_FUNCTION, functools.partial(self._make, "test"))

    def make_function(self, phase: str, make: Callable[[], Any]) -> Any:
        """Return a `train_function` or `test_function` that heeds `is_collective`."""
        raise NotImplementedError

    def _make(self, phase: str, method: Callable[..., Any], force: bool = False) -> Any:
        name = f"{phase}_function"

        def make() -> Any:
            method(force=True)
            return getattr(self.model, name)

        if force or getattr(self.model, name) is None:
            vars(self.model)[name] = self.make_function(phase, make)
        return getattr(self.model, name)

    def _fit(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callbacks = kwargs.get("callbacks")
        if not isinstance(callbacks, _TrialCallbackList):  # The user's own call, as in `after`.
            return method(*args, **kwargs)
        if self._differ(self._data_checksums).any():
            raise SetupError(
                "The hosts of `hosts_per_task` have different data. A function that stands for "
                "`x`, `y`, `rows` or `validation_data` must return the same on each: give its "
                "random generator a seed."
            )
        # On a thread of Keras's, a callback could stop one member after all had agreed to go on.
        vars(callbacks).update(_async_train=False, _async_test=False)
        with contextlib.ExitStack() as stack:
            for name, patch in patches.CALLBACK_HOOKS.items():
                hook = around(functools.partial(self._hook, name))
                stack.enter_context(patch.applied(hook, callbacks))
            stack.enter_context(self._stepping(collectively=True))
            return method(*args, **kwargs)

    def _hook(self, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Run a hook of the callbacks on this host alone, and agree with the others around it."""
        if name in ("on_test_begin", "on_epoch_end") and self._has_stepped:
            self._has_stepped = False
            self._refuse_divergence(self._copy_state_of_first())
        with self._stepping(collectively=False):
            hook(*args, **kwargs)
        if name == "on_epoch_begin":
            self._copy_state_of_first()
            self._has_stepped = True
        elif name in ("on_train_batch_end", "on_epoch_end"):
            self.model.stop_training = self._any(self.model.stop_training)
        elif name == "on_test_batch_end":
            self.model.stop_evaluating = self._any(self.model.stop_evaluating)

    @contextlib.contextmanager
    def _stepping(self, *, collectively: bool) -> Iterator[None]:
        before, self.is_collective = self.is_collective, collectively
        try:
            yield
        finally:
            self.is_collective = before

    def _copy_state_of_first(self) -> bool:
        """Take the first member's variables, and tell whether a trainable weight had diverged.

        Mostly the variables are equal, and then only checksums travel.
        """
        variables = [*variables_of(self.model), *self.model.metrics_variables]
        values = [to_numpy(variable) for variable in variables]
        if self._differ([_checksum(repr([(v.shape, v.dtype) for v in values]).encode())]).any():
            raise SetupError(
                "The hosts of `hosts_per_task` have different models. The builder must return the "
                "same on each."
            )
        differing = np.flatnonzero(self._differ([_checksum(value.tobytes()) for value in values]))
        trainable, had_diverged = set(map(id, self.model.trainable_weights)), False
        received = self._broadcast([values[n] for n in differing])
        for index, of_first in zip(differing, received, strict=True):
            variables[index].assign(of_first)
            had_diverged |= id(variables[index]) in trainable and _is_far(values[index], of_first)
        return had_diverged

    def _refuse_divergence(self, has_diverged: bool) -> None:
        if self._any(has_diverged):
            raise RuntimeError(
                "The hosts of `hosts_per_task` ended an epoch with different weights. A callback "
                "or a `train_step` must do the same on each of them: let nothing that changes the "
                "model depend on the clock, a file or an unseeded generator."
            )

    def _any(self, flag: bool) -> bool:
        return bool(self.communicator.sum(np.array([bool(flag)], "int32"))[0])

    def _differ(self, numbers: Sequence[int]) -> Any:
        """Tell for each number whether any member has another in its place."""
        table = np.zeros((self.communicator.size, len(numbers)), "int32")
        table[self.communicator.rank] = numbers
        table = self.communicator.sum(table.ravel()).reshape(table.shape)
        return (table != table[0]).any(axis=0)

    def _broadcast(self, arrays: list[Any]) -> Iterator[Any]:
        """Yield the first member's value of each of these arrays."""
        if not arrays:
            return
        content = b"".join(array.tobytes() for array in arrays)
        words = np.frombuffer(content + bytes(-len(content) % 4), "int32")
        words, offset = self.communicator.sum(words * (self.communicator.rank == 0)), 0
        for array in arrays:
            yield np.frombuffer(words, array.dtype, array.size, offset).reshape(array.shape).copy()
            offset += array.nbytes


def _checksum(content: bytes) -> int:
    return zlib.crc32(content) >> 1


def _checksum_of_batches(batches: ArrayBatches) -> int:
    """Digest the order of the rows, and all their values."""
    checksum = zlib.crc32(batches.rows_of_pass(0).astype("int64").tobytes())
    size = sum(array.nbytes for array in nest.leaves(batches.sample(1)))
    step = max(1, _BYTES_AT_ONCE // max(size, 1))
    for start in range(0, len(batches.rows), step):
        for array in nest.leaves(batches.gather(batches.rows[start : start + step])):
            checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum >> 1


def _is_far(mine: Any, of_first: Any) -> bool:
    mine, of_first = mine.astype("float32"), of_first.astype("float32")
    distance, size = np.linalg.norm(mine - of_first), np.linalg.norm(of_first)
    return bool(distance > _ROUNDING * (size + _ROUNDING))
