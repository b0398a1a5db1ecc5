"""The features of arrays, which are kept in tables for the trials to come."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from manyfit.data import handle_of
from manyfit.data.sharing import pieces
from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.base import ChunkRequest
from manyfit.training.batches.chunks import Chunk, batches_to_a_chunk, chunked
from manyfit.training.compat.keras_api import inputs_in
from manyfit.training.engines.frozen.part import FrozenPart
from manyfit.training.engines.frozen.sources import (
    BATCHES_AT_A_TIME,
    BatchFeatures,
    FeatureSource,
    with_features,
)
from manyfit.training.engines.frozen.tables import FeatureTable, FeatureTables, size_for
from manyfit.training.spec import nest

#: Rows are computed in blocks of one size, so that their rounding depends on no batch or trial.
_MOST_ROWS_OF_A_BLOCK, _MOST_BYTES_OF_A_BLOCK = 32, 32 << 20
#: So many blocks or batches ahead are looked through for work that no other worker has begun.
_SIGHT = 256
#: A table of augmented features has up to so many epochs. A larger epoch is not kept.
_MOST_EPOCHS_OF_A_TABLE, _MOST_BYTES_OF_AUGMENTED = 16, 128 << 20


class Inputs:
    """The arrays that a frozen part reads.

    Args:
        may_change: Whether they may be written to between two epochs.
        are_shared: Whether they are the run's own, which no trial can write to.
    """

    def __init__(self, batches: ArrayBatches, *, may_change: bool, are_shared: bool) -> None:
        self.batches, self._may_change, self._are_shared = batches, may_change, are_shared
        self.length = len(nest.leaves(batches.part.x)[0])
        alone = replace(batches.part, y=None, sample_weight=None)
        self._alone = replace(batches, part=alone, class_weight=None)
        self._numbered = self.with_x(np.arange(self.length))
        row_bytes = sum(leaf.nbytes for leaf in nest.leaves(self.of(batches.rows[:1])))
        self.block = min(_MOST_ROWS_OF_A_BLOCK, _MOST_BYTES_OF_A_BLOCK // max(row_bytes, 1)) or 1
        #: A text that is equal, in any worker, only for arrays of equal values.
        self.key = ""

    def refresh(self) -> None:
        if self._may_change or not self.key:
            self.key = repr(nest.map_leaves(self._identity_of, self.batches.part.x))

    def of(self, rows: Any) -> Any:
        return inputs_in(self._alone.gather(rows))

    def block_of(self, rows: Any) -> Any:
        """Return the inputs of these rows, repeated to fill a block."""
        return self.of(np.resize(rows, self.block))

    def batch_of(self, rows: Any, features: list[Any]) -> Any:
        return with_features(self._numbered.gather(rows), features)

    def with_x(self, x: Any) -> ArrayBatches:
        return replace(self.batches, part=replace(self.batches.part, x=x))

    def _identity_of(self, array: Any) -> Hashable:
        array = np.asarray(array)
        if self._are_shared and not array.flags.writeable and (handle := handle_of(array)):
            return handle.segment.id, *handle[1:]
        digest = hashlib.sha256()
        for piece in pieces(array):
            digest.update(piece.data)
        return digest.hexdigest(), array.shape, array.strides, array.dtype


class RowFeatures(FeatureSource):
    """Computes each row's features once, and then reads them from a table."""

    def __init__(self, inputs: Inputs, part: FrozenPart, tables: FeatureTables) -> None:
        super().__init__(inputs.batches, part)
        self._inputs, self._batches, self._tables = inputs, inputs.batches, tables

    @property
    def keeps_all(self) -> bool:
        return self._table.capacity >= self._inputs.length

    @property
    def how(self) -> str:
        if self.keeps_all:
            return "once for each row"
        return f"once for the {self._table.capacity} rows that fit, and anew for the others"

    def refresh(self) -> None:
        inputs, part = self._inputs, self.part
        inputs.refresh()
        self._table = self._tables.get(
            (part.key, inputs.key), inputs.length, part.blank_features(1)
        )

    def chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        table = self._table
        if not self.keeps_all or len(table.missing(self._batches.rows)):
            return self._chunks_while_filling(request)
        # A copy on the GPU would not get the rows that are filled in later.
        request = replace(request, may_stay_on_gpu=request.may_stay_on_gpu and table.is_full)
        return self._inputs.with_x(table.features).chunks(request)

    def _chunks_while_filling(self, request: ChunkRequest) -> Iterator[Chunk]:
        inputs, size = self._inputs, self._batches.batch_size
        rows = self._batches.rows_of_epoch(request.epoch) % inputs.length
        longest = batches_to_a_chunk(self._samples[0], request.longest)
        step = size * min(longest, BATCHES_AT_A_TIME * max(1, inputs.block // size))
        for start in range(0, len(rows), step):
            due, in_sight = rows[start:][:step], rows[start:][: step + _SIGHT * inputs.block]
            self._table.fill(due, in_sight, inputs.block, self._computed)
            features = self._features_of(due)
            cuts = (slice(first, first + size) for first in range(0, len(due), size))
            batches = (inputs.batch_of(due[cut], [each[cut] for each in features]) for cut in cuts)
            yield from chunked(batches, step // size)

    def _features_of(self, rows: Any) -> list[Any]:
        features, is_kept = self.part.blank_features(len(rows)), rows < self._table.capacity
        for feature, column in zip(features, self._table.features, strict=True):
            feature[is_kept] = column[rows[is_kept]]
        others, block = np.flatnonzero(~is_kept), self._inputs.block
        for places in (others[start : start + block] for start in range(0, len(others), block)):
            for feature, values in zip(features, self._computed(rows[places]), strict=True):
                feature[places] = values
        return list(features)

    def _computed(self, rows: Any) -> list[Any]:
        return [each[: len(rows)] for each in self.part.compute(self._inputs.block_of(rows))]


class AugmentedFeatures(BatchFeatures):
    """Computes each augmented batch once, for all trials that draw alike and in any worker.

    Each batch moves the generators on by the same stride. So any batch can be computed ahead, and
    a trial can go past one that it has only read.
    """

    how = "once for each batch of all trials that draw alike"

    def __init__(
        self, inputs: Inputs, part: FrozenPart, tables: FeatureTables, check: Callable[[Any], Any]
    ) -> None:
        super().__init__(inputs.batches, part, check)
        self._inputs, self._batches, self._tables = inputs, inputs.batches, tables
        self._strides = part.strides()
        # Whole batches, so that the table's rows divide into them.
        self._blanks = [blank[None] for blank in part.blank_features(inputs.batches.batch_size)]
        self._epochs = min(_MOST_EPOCHS_OF_A_TABLE, _epochs_that_fit(inputs.batches, part))

    @staticmethod
    def suit(batches: ArrayBatches, part: FrozenPart) -> bool:
        is_regular = part.draws_regularly and not (batches.steps or batches.restarts)
        return is_regular and _epochs_that_fit(batches, part) > 0

    def refresh(self) -> None:
        super().refresh()
        self._inputs.refresh()

    def _chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        count, size = self._batches.count, self._batches.batch_size
        rows = self._batches.rows_of_epoch(request.epoch)
        places = np.arange(count) + count * (request.epoch % self._epochs)
        table = self._table_for(request.epoch, self._seeds_before(-places[0]))
        if table.capacity <= places[-1]:
            yield from super()._chunks(request)
            return

        def compute(claimed: Any) -> list[Any]:
            step = claimed[0] - places[0]
            return self._computed(step, rows[step * size :][:size])

        def batch_at(step: int) -> Any:
            table.fill(places[step:][:1], places[step:][:_SIGHT], 1, compute)
            self.part.seeds, own = self._seeds_before(step + 1), rows[step * size :][:size]
            return self._inputs.batch_of(own, [f[places[step], : len(own)] for f in table.features])

        yield from chunked(map(batch_at, range(count)), BATCHES_AT_A_TIME)

    def _table_for(self, epoch: int, first_seeds: list[Any]) -> FeatureTable:
        batches, first = self._batches, epoch - epoch % self._epochs
        order = batches.batch_size, batches.shuffle, batches.seed, batches.first_epoch, first
        rows = hashlib.sha256(batches.rows.astype("int64").tobytes()).hexdigest()
        key = self.part.key, self._inputs.key, rows, order, first_seeds
        return self._tables.get(key, self._epochs * batches.count, self._blanks)

    def _computed(self, step: int, rows: Any) -> list[Any]:
        self.part.seeds = self._seeds_before(step)
        features = self.part.compute(self._inputs.of(rows))
        if not np.array_equal(self.part.seeds, self._seeds_before(step + 1)):
            raise RuntimeError('A layer has drawn irregularly. Pass engine="keras".')
        pairs = zip(features, self._blanks, strict=True)
        return [np.resize(feature, blank.shape) for feature, blank in pairs]

    def _seeds_before(self, step: int) -> list[Any]:
        pairs = zip(self._first_seeds, self._strides, strict=True)
        return [(seed + step * stride).astype(seed.dtype) for seed, stride in pairs]


def _epochs_that_fit(batches: ArrayBatches, part: FrozenPart) -> int:
    rows = batches.count * batches.batch_size
    return _MOST_BYTES_OF_AUGMENTED // size_for(rows, part.blank_features(1))
