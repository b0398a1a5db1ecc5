"""Batches that manyfit gathers from arrays.

The order is computed from the seed and the epoch, never carried along, so it is the same for every
trial, engine, backend and number of workers. Only the rows of a batch are ever copied or cast.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from manyfit.system.stopwatch import spending
from manyfit.training.batches import array_adapter, gpu_feed
from manyfit.training.batches.base import Batches, ChunkRequest, ChunkSource, Position
from manyfit.training.batches.chunks import CHUNK_BYTES, Chunk, aligned_empty, batches_to_a_chunk
from manyfit.training.compat.keras_api import IS_KERAS_2, is_on_a_gpu
from manyfit.training.spec import nest
from manyfit.training.spec.inputs import Part
from manyfit.training.spec.tuning import Tuning

Indices = np.ndarray[Any, np.dtype[Any]]

#: Arrays that can be written to stay on a GPU only if they are read for changes in each epoch.
_MOST_BYTES_TO_WATCH = 16 << 20


@dataclass(frozen=True, eq=False)
class ArrayBatches(Batches, ChunkSource):
    """Some rows of arrays, in batches. This is its own `ChunkSource`."""

    part: Part
    batch_size: int
    floatx: str
    #: What a list of inputs becomes: `tf.data` makes tuples of them.
    lists_as: type
    steps: int | None = None
    shuffle: bool | str = False
    seed: int = 0
    first_epoch: int = 0
    class_weight: Mapping[Any, float] | None = None
    #: True for validation data, whose every epoch is its first.
    restarts: bool = False
    tuning: Tuning = field(default_factory=Tuning)

    @functools.cached_property
    def rows(self) -> Indices:
        rows = self.part.rows
        if isinstance(rows, range):
            return np.arange(rows.start, rows.stop, rows.step)
        return np.asarray(rows)

    def rows_of_pass(self, number: int) -> Indices:
        """Return all rows in the order of one pass. Each `batch_size` of them make a batch."""
        rows = self.rows
        if not self.shuffle:
            return rows
        # RandomState, since NumPy promises that its streams never change.
        generator = np.random.RandomState([self.seed, number])
        if self.shuffle == "batch":
            batch_of_row = np.arange(len(rows)) // self.batch_size
            return rows[np.lexsort((generator.random_sample(len(rows)), batch_of_row))]
        return rows[generator.permutation(len(rows))]

    def rows_of_epoch(self, epoch: int) -> Indices:
        number, first = self._start_of(epoch)
        end = first + self.steps_per_epoch
        return self.rows_of_pass(number)[first * self.batch_size : end * self.batch_size]

    def gather(self, rows: Indices) -> Any:
        """Return these rows as Keras packs a batch. Rows in a matrix give a chunk of batches."""
        part = self.part
        x, y, weight = nest.map_leaves(
            lambda array: self._take(array, rows),
            (part.x, part.y, part.sample_weight),
            lists_as=self.lists_as,
        )
        if self.class_weight is not None:
            weight = weights_of(y, self.class_weight, self.floatx, rows.ndim)
        if y is None:
            return (x,) if isinstance(x, tuple | list) else x
        return (x, y) if weight is None else (x, y, weight)

    # As `Batches`:

    @property
    def count(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    @property
    def chunk_source(self) -> ArrayBatches:
        return self

    @property
    def is_stateless(self) -> bool:
        return True

    def sample(self, rows: int | None = None) -> Any:
        return self.gather(self.rows[: rows or self.batch_size])

    def prepare(self, model: Any, *, for_snapshot: bool) -> ArrayBatches:
        """Round `steps` up to a multiple of `steps_per_execution`, as Keras 3 does."""
        if IS_KERAS_2 or not self.steps:
            return self
        return replace(self, steps=self.steps + -self.steps % model.steps_per_execution)

    def end_of_fit(self, epoch: int, wanted: int) -> int:
        """Stop a call of `fit` that takes up a pass half-way at the end of that pass."""
        number, first = self._start_of(epoch)
        later = range(epoch + 1, wanted) if first and not IS_KERAS_2 else ()
        return next((each for each in later if self._start_of(each)[0] != number), wanted)

    @contextlib.contextmanager
    def for_training(self, model: Any, position: Position) -> Iterator[dict[str, Any]]:
        if IS_KERAS_2:
            # It cuts no epoch short at the end of the data, but has only as many passes as epochs.
            def start() -> tuple[int, int]:
                epochs = position.running_epoch - self.first_epoch
                return self.first_epoch, epochs * self.steps_per_epoch

            yield {"x": self._for_keras(model, self.steps_per_epoch, start), "shuffle": False}
        else:
            first = self._start_of(position.epoch)[1]
            x = self._for_keras(
                model, self.count - first, lambda: (self._start_of(position.epoch)[0], first)
            )
            yield {"x": x, "steps_per_epoch": self.steps, "shuffle": False}

    @contextlib.contextmanager
    def for_validation(self, model: Any) -> Iterator[dict[str, Any]]:
        yield {"validation_data": self._for_keras(model, self.count)}

    @contextlib.contextmanager
    def for_inference(self, model: Any) -> Iterator[dict[str, Any]]:
        yield {"x": self._for_keras(model, self.count)}

    # As a `ChunkSource`:

    @property
    def key(self) -> str:
        return repr((self.key_without_rows, self._rows_key))

    @property
    def key_without_rows(self) -> str:
        order = self.batch_size, self.steps, self.shuffle, self.seed, self.first_epoch
        return repr((self._content_key, order))

    @property
    def chunk_bytes(self) -> int:
        return gpu_feed.CHUNK_BYTES if is_on_a_gpu() else CHUNK_BYTES

    @property
    def steps_per_epoch(self) -> int:
        return min(self.steps or self.count, self.count)

    def samples(self) -> list[Any]:
        return list(self._samples.values())

    def starts_a_loader(self, epoch: int) -> bool:
        return self.restarts or not self.steps or epoch == self.first_epoch

    def ends_a_pass(self, epoch: int) -> bool:
        return self._start_of(epoch)[1] + self.steps_per_epoch >= self.count

    def chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        upload = request.upload
        if not is_on_a_gpu():
            return self._cut(request, self.rows_of_epoch(request.epoch), self._leaves_of)
        rows = self.rows_of_epoch(request.epoch)
        if request.may_stay_on_gpu and (copy := self._copy_on_gpu(request)):
            return self._cut(request, rows, lambda rows: gpu_feed.take(copy, upload(rows)))
        uploaded = self._cut(request, rows, lambda rows: [*map(upload, self._leaves_of(rows))])
        return gpu_feed.prefetched(uploaded)

    @property
    def _batch_sizes(self) -> list[int]:
        whole, rest = divmod(len(self.rows), self.batch_size)
        return [self.batch_size] * (whole > 0) + [rest] * (rest > 0)

    @functools.cached_property
    def _samples(self) -> dict[int, Any]:
        return {size: self.sample(size) for size in self._batch_sizes}

    @functools.cached_property
    def _row_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in nest.leaves(self.sample(1)))

    @property
    def _content_key(self) -> str:
        """A text that tells the arrays' values apart, whichever rows are taken of them."""
        part = self.part
        arrays = nest.map_leaves(_address, (part.x, part.y, part.sample_weight))
        return repr((arrays, self.floatx, self.lists_as, self.class_weight))

    @functools.cached_property
    def _rows_key(self) -> str:
        rows = self.part.rows
        return (
            repr(rows)
            if isinstance(rows, range)
            else hashlib.sha256(self.rows.astype("int64").data).hexdigest()
        )

    def _start_of(self, epoch: int) -> tuple[int, int]:
        """Return the pass that an epoch lies in, and the batch with which the epoch begins.

        As in Keras, with `steps` an epoch goes on where the last one stopped, and the one that
        reaches the end of the data is cut short.
        """
        steps, epochs = self.steps_per_epoch, 0 if self.restarts else epoch - self.first_epoch
        passes, position = divmod(epochs, math.ceil(self.count / steps))
        return self.first_epoch + passes, position * steps

    def _cut(
        self, request: ChunkRequest, rows: Indices, gather: Callable[[Indices], list[Any]]
    ) -> Iterator[Chunk]:
        whole = len(rows) - len(rows) % self.batch_size
        for part in filter(
            np.size, (rows[:whole].reshape(-1, self.batch_size), rows[None, whole:])
        ):
            size = part.shape[1]
            one, length = Chunk.of(self._samples[size]), 1
            if size == self.batch_size and self.steps_per_epoch > 1 and request.may_read_ahead:
                length = batches_to_a_chunk(one.batch(0), request.longest, self.chunk_bytes)
            for start in range(0, len(part), length):
                batches = part[start : start + length]
                leaves = gather(np.resize(batches, (length, size)))
                yield replace(one, leaves=leaves, count=len(batches))

    def _copy_on_gpu(self, request: ChunkRequest) -> list[Any] | None:
        """Return all rows of the arrays, since other folds and the validation take the others."""
        arrays = nest.leaves((self.part.x, self.part.y, self.part.sample_weight))
        # Small arrays, as labels mostly are, reach a worker as copies that a callback may change.
        loose = [array for array in arrays if array.flags.writeable]
        most_loose = _MOST_BYTES_TO_WATCH if request.may_read_ahead else 0
        if sum(a.nbytes for a in loose) > most_loose or any(a.dtype.kind in "OSU" for a in arrays):
            return None
        key = self._content_key + "".join(hashlib.sha256(a.tobytes()).hexdigest() for a in loose)
        rows, step = np.arange(len(arrays[0])), max(1, self.tuning.upload_bytes // self._row_bytes)
        pieces = (
            [*map(request.upload, self._leaves_of(rows[start : start + step]))]
            for start in rows[::step]
        )
        return gpu_feed.copy_of(key, self, self._row_bytes * len(rows), pieces)

    def _for_keras(
        self, model: Any, count: int, start: Callable[[], tuple[int, int]] = lambda: (0, 0)
    ) -> Any:
        """Return so many batches. `start()` is a pass, and how many batches from there to skip."""
        rows_of_pass = functools.lru_cache(maxsize=1)(self.rows_of_pass)

        def batch_at(index: int) -> Any:
            first_pass, skipped = start()
            passes, batch = divmod(skipped + index, self.count)
            first = batch * self.batch_size
            with spending("input"):
                return self.gather(rows_of_pass(first_pass + passes)[first:][: self.batch_size])

        sizes = self._batch_sizes
        size = sizes[0] if len(sizes) == 1 else None
        return array_adapter.for_keras(model, batch_at, count, self.sample(1), size)

    def _leaves_of(self, rows: Indices) -> list[Any]:
        return nest.leaves(self.gather(rows))

    def _take(self, array: Any, rows: Indices) -> Any:
        taken = _rows_of(np.asarray(array), rows)
        if array.dtype.kind in "OSU":
            texts = [t.decode() if isinstance(t, bytes) else t for t in taken.flat]
            return np.array(texts, str).reshape(taken.shape)
        is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
        dtype = self.floatx if is_float else array.dtype.newbyteorder("=")
        return np.ascontiguousarray(taken, dtype)


def weights_of(y: Any, class_weight: Mapping[Any, float], floatx: str, row_axes: int = 1) -> Any:
    """Return the weight of each label in a batch: one for a row, a pixel or a time step."""
    if y.ndim > row_axes:
        y = y.argmax(axis=-1) if y.shape[-1] > 1 else y[..., 0]
    classes = np.round(y.astype("float64"))
    weights = np.ones(y.shape, floatx)
    for label, weight in class_weight.items():
        weights[classes == int(label)] = weight
    return weights


def _rows_of(array: Any, rows: Indices) -> Any:
    """Copy rows into memory that is aligned so that JAX reads it in place on a CPU."""
    # `take` is faster, but would first copy the whole of an array that is not contiguous.
    is_tidy = array.flags.c_contiguous and array.flags.aligned and array.dtype.kind in "biuf"
    if not (is_tidy and -len(array) <= rows.min() and rows.max() < len(array)):
        return array[rows]
    out = aligned_empty((*rows.shape, *array.shape[1:]), array.dtype)
    return array.take(rows, axis=0, out=out, mode="wrap")  # The default mode would copy twice.


def _address(array: Any) -> tuple[Any, ...]:
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype.str
