"""What keeps the members of a gang in step.

Each has an ordinary model of its own, whole, and runs the same `Model.fit` on the same batches.
Only there do they meet: in its steps, and between them to agree. All else, such as a snapshot, a
save or an `evaluate` in a callback, happens on one host, so no member can wait for another in it.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.compat.keras_api import keras, to_numpy
from manyfit.training.compat.model_state import variables_of
from manyfit.training.distribute.base import AroundMethods
from manyfit.training.distribute.hooks import wrapping
from manyfit.training.engines.callbacks import TrialCallbacks
from manyfit.training.spec import nest
from manyfit.training.spec.errors import SetupError

_HOOKS = [
    f"on_{what}_{edge}"
    for what in ("train", "epoch", "test", "train_batch", "test_batch")
    for edge in ("begin", "end")
]
_WRITERS = ("CSVLogger", "ModelCheckpoint", "ProgbarLogger", "RemoteMonitor", "TensorBoard")
_BYTES_AT_ONCE = 2**24
#: How far a weight may be from the first member's, by its norm: unlike hardware rounds otherwise.
_ROUNDING = 1e-3


class Group(Protocol):
    rank: int
    size: int
    #: This member's.
    devices: Sequence[Any]

    def sum(self, values: Any) -> Any:
        """Of a NumPy vector of int32 from each member. It waits for them all."""


class Together(AroundMethods):
    group: Group
    #: Whether a step that runs now is one that all members take.
    is_together = False

    def sit_in(self, group: Group) -> None:
        self.group, self.only_helps = group, group.rank > 0
        each = f" of {len(group.devices)} GPUs" if len(group.devices) > 1 else ""
        self.reason = f"each batch is split over {group.size} hosts{each}"
        self._has_stepped = False

    def see_data(self, train: Any, validation: Any) -> None:
        for name, data in (("x", train), ("validation_data", validation)):
            if data is not None and not isinstance(data, ArrayBatches):
                raise SetupError(
                    f"With `hosts_per_task`, `{name}` must be arrays, from which all hosts take "
                    "the same batches. `manyfit.load`, `manyfit.images` and `manyfit.tfrecords` "
                    "read files into arrays."
                )
        self._data = [_checksum_of_feed(data) if data else 0 for data in (train, validation)]

    def own_callbacks(self, callbacks: list[Any]) -> list[Any]:
        if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in callbacks):
            raise SetupError(
                "`BackupAndRestore` would restore only one of the hosts of `hosts_per_task`. Leave "
                "it out: a trial goes on from its last checkpoint by itself."
            )
        writers = tuple(getattr(keras.callbacks, name) for name in _WRITERS if self.only_helps)
        return [keras.callbacks.Callback() if isinstance(c, writers) else c for c in callbacks]

    def keep_in_step(self) -> None:
        self.surround("fit", self._fit)
        for phase in ("train", "test"):
            self.surround(f"make_{phase}_function", functools.partial(self._make, phase))

    def make_function(self, phase: str, make: Callable[[], Any]) -> Any:
        """For each backend: a `train_function` or `test_function` that heeds `is_together`."""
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
        if not isinstance(callbacks, TrialCallbacks):  # The user's own call, as in `after`.
            return method(*args, **kwargs)
        if self._differ(self._data).any():
            raise SetupError(
                "The hosts of `hosts_per_task` have different data. A function that stands for "
                "`x`, `y`, `rows` or `validation_data` must return the same on each: give its "
                "random generator a seed."
            )
        # On a thread of Keras's, a callback could stop one member after all had agreed to go on.
        callbacks._async_train = callbacks._async_test = False
        with contextlib.ExitStack() as stack:
            for hook in _HOOKS:
                stack.enter_context(wrapping(callbacks, hook, functools.partial(self._hook, hook)))
            stack.enter_context(self._being(together=True))
            return method(*args, **kwargs)

    def _hook(self, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if name in ("on_test_begin", "on_epoch_end") and self._has_stepped:
            self._has_stepped = False
            self._refuse_if(self._take_the_firsts_state())
        with self._being(together=False):
            hook(*args, **kwargs)
        if name == "on_epoch_begin":
            self._take_the_firsts_state()
            self._has_stepped = True
        elif name in ("on_train_batch_end", "on_epoch_end"):
            self.model.stop_training = self._any(self.model.stop_training)
        elif name == "on_test_batch_end":
            self.model.stop_evaluating = self._any(self.model.stop_evaluating)

    @contextlib.contextmanager
    def _being(self, *, together: bool) -> Iterator[None]:
        before, self.is_together = self.is_together, together
        try:
            yield
        finally:
            self.is_together = before

    def _take_the_firsts_state(self) -> bool:
        """Whether a trainable weight of this member's was another. Mostly nothing travels."""
        variables = [*variables_of(self.model), *self.model.metrics_variables]
        values = [to_numpy(variable) for variable in variables]
        if self._differ([_checksum(repr([(v.shape, v.dtype) for v in values]).encode())]).any():
            raise SetupError(
                "The hosts of `hosts_per_task` have different models. The builder must return the "
                "same on each."
            )
        odd = np.flatnonzero(self._differ([_checksum(value.tobytes()) for value in values]))
        trainable, had_strayed = set(map(id, self.model.trainable_weights)), False
        for index, firsts in zip(odd, self._from_first([values[n] for n in odd]), strict=True):
            variables[index].assign(firsts)
            had_strayed |= id(variables[index]) in trainable and _is_far(values[index], firsts)
        return had_strayed

    def _refuse_if(self, has_strayed: bool) -> None:
        if self._any(has_strayed):
            raise RuntimeError(
                "The hosts of `hosts_per_task` ended an epoch with different weights. A callback "
                "or a `train_step` must do the same on each of them: let nothing that changes the "
                "model depend on the clock, a file or an unseeded generator."
            )

    def _any(self, flag: bool) -> bool:
        return bool(self.group.sum(np.array([bool(flag)], "int32"))[0])

    def _differ(self, numbers: Sequence[int]) -> Any:
        """For each number, whether any member has another."""
        table = np.zeros((self.group.size, len(numbers)), "int32")
        table[self.group.rank] = numbers
        table = self.group.sum(table.ravel()).reshape(table.shape)
        return (table != table[0]).any(axis=0)

    def _from_first(self, arrays: list[Any]) -> Iterator[Any]:
        if not arrays:
            return
        content = b"".join(array.tobytes() for array in arrays)
        words = np.frombuffer(content + bytes(-len(content) % 4), "int32")
        words, offset = self.group.sum(words * (self.group.rank == 0)), 0
        for array in arrays:
            yield np.frombuffer(words, array.dtype, array.size, offset).reshape(array.shape).copy()
            offset += array.nbytes


def _checksum(content: bytes) -> int:
    return zlib.crc32(content) >> 1


def _checksum_of_feed(feed: ArrayBatches) -> int:
    """Digest the order of the rows, and all their values."""
    checksum = zlib.crc32(feed.rows_of_pass(0).astype("int64").tobytes())
    size = sum(array.nbytes for array in nest.leaves(feed.sample(1)))
    step = max(1, _BYTES_AT_ONCE // max(size, 1))
    for start in range(0, len(feed.rows), step):
        for array in nest.leaves(feed.gather(feed.rows[start : start + step])):
            checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum >> 1


def _is_far(mine: Any, firsts: Any) -> bool:
    mine, firsts = mine.astype("float32"), firsts.astype("float32")
    return bool(np.linalg.norm(mine - firsts) > _ROUNDING * (np.linalg.norm(firsts) + _ROUNDING))
