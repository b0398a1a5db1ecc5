"""Which rows make which batch.

The order is computed from the seed and the epoch, never carried along, so it is the same for every
trial, engine, backend and number of workers. Only the rows of a batch are ever copied or cast.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyfit.training.spec import nest
from manyfit.training.spec.inputs import Part

Indices = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True, eq=False)
class ArrayBatches:
    part: Part
    batch_size: int
    #: The batches in an epoch, where that is not all of them.
    steps: int | None
    floatx: str
    #: What a list of inputs becomes: `tf.data` makes tuples of them.
    lists_as: type
    shuffle: bool | str = False
    seed: int = 0
    first_epoch: int = 0
    class_weight: Mapping[Any, float] | None = None

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for two live feeds of one process only if they give the same batches."""
        return *self.content, self.batch_size, self.steps, self.shuffle, self.seed, self.first_epoch

    @property
    def content(self) -> tuple[Any, ...]:
        """As `identity`, but whatever the order of the rows and the size of a batch."""
        part = self.part
        arrays = nest.map_leaves(_address, (part.x, part.y, part.sample_weight))
        rows = part.rows if isinstance(part.rows, range) else _address(part.rows)
        return arrays, rows, self.floatx, self.lists_as, self.class_weight

    @property
    def batch_sizes(self) -> list[int]:
        """That of the full batches, if there are any, and that of a last partial one."""
        whole, rest = divmod(len(self.rows), self.batch_size)
        return [self.batch_size] * (whole > 0) + [rest] * (rest > 0)

    @property
    def batches_in_a_lap(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def place_of(self, epoch: int) -> tuple[int, int]:
        """The lap through the data that an epoch lies in, and the batch with which it begins.

        As in Keras, with `steps` an epoch goes on where the last one stopped, and the one that
        reaches the end of the data is cut short.
        """
        steps = self.steps or self.batches_in_a_lap
        laps, position = divmod(epoch - self.first_epoch, math.ceil(self.batches_in_a_lap / steps))
        return self.first_epoch + laps, position * steps

    def rows_of_lap(self, lap: int) -> Indices:
        """All rows in order. Each `batch_size` of them make a batch; the last may be short."""
        rows = self.rows
        if not self.shuffle:
            return rows
        # RandomState, since NumPy promises that its streams never change.
        generator = np.random.RandomState([self.seed, lap])
        if self.shuffle == "batch":
            batch_of_row = np.arange(len(rows)) // self.batch_size
            return rows[np.lexsort((generator.random_sample(len(rows)), batch_of_row))]
        return rows[generator.permutation(len(rows))]

    def rows_of(self, epoch: int) -> Indices:
        lap, first = self.place_of(epoch)
        end = first + (self.steps or self.batches_in_a_lap)
        return self.rows_of_lap(lap)[first * self.batch_size : end * self.batch_size]

    def gather(self, rows: Indices) -> Any:
        """Return these rows as Keras packs a batch. Rows in a matrix give a stack of batches."""
        part = self.part
        x, y, weight = nest.map_leaves(
            lambda array: self._take(array, rows),
            (part.x, part.y, part.sample_weight),
            lists_as=self.lists_as,
        )
        if self.class_weight is not None:
            flat = y.reshape(rows.size, *part.y.shape[1:])
            weight = weights_of(flat, self.class_weight, self.floatx)
            weight = weight.reshape(rows.shape + weight.shape[1:])
        if y is None:
            return (x,) if isinstance(x, tuple | list) else x
        return (x, y) if weight is None else (x, y, weight)

    def sample(self, rows: int | None = None) -> Any:
        """The first batch, or so many rows, for building and tracing."""
        return self.gather(self.rows[: rows or self.batch_size])

    @functools.cached_property
    def rows(self) -> Indices:
        rows = self.part.rows
        return (
            np.arange(rows.start, rows.stop, rows.step)
            if isinstance(rows, range)
            else np.asarray(rows)
        )

    def _take(self, array: Any, rows: Indices) -> Any:
        # `take` is faster, but would first copy the whole of an array that is not contiguous.
        is_tidy = array.flags.c_contiguous and array.flags.aligned
        taken = np.asarray(array).take(rows, axis=0) if is_tidy else np.asarray(array)[rows]
        if array.dtype.kind in "OSU":
            texts = [t.decode() if isinstance(t, bytes) else t for t in taken.flat]
            return np.array(texts, str).reshape(taken.shape)
        is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
        dtype = self.floatx if is_float else array.dtype.newbyteorder("=")
        return np.ascontiguousarray(taken, dtype)


def weights_of(y: Any, class_weight: Mapping[Any, float], floatx: str) -> Any:
    """Return the weight of each label in a batch: one for a row, a pixel or a time step."""
    if y.ndim > 1:
        y = y.argmax(axis=-1) if y.shape[-1] > 1 else y[..., 0]
    classes = np.round(y.astype("float64"))
    weights = np.ones(y.shape, floatx)
    for label, weight in class_weight.items():
        weights[classes == int(label)] = weight
    return weights


def batch_size_for(part: Part, batch_size: int | None, steps: int | None) -> int:
    """Keras's default: 32, or with `steps` whatever covers the data in that many."""
    assert part.rows is not None
    return batch_size or (math.ceil(len(part.rows) / steps) if steps else 32)


def _address(array: Any) -> tuple[Any, ...]:
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype.str
