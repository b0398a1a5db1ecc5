"""The batches that a head reads: those of the trial, with features in place of the inputs."""

from __future__ import annotations

import abc
import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from manyfit.data import handle_of
from manyfit.data.sharing import pieces
from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.batches.base import ChunkRequest, ChunkSource, Position
from manyfit.training.batches.chunks import Chunk, batches_to_a_chunk, chunked
from manyfit.training.compat.keras_api import inputs_in
from manyfit.training.engines.frozen.part import FrozenPart
from manyfit.training.engines.frozen.tables import FeatureTables
from manyfit.training.spec import nest

#: Rows are computed in blocks of one size, so that their rounding depends on no batch or trial.
_MOST_ROWS_OF_A_BLOCK, _MOST_BYTES_OF_A_BLOCK = 32, 32 << 20
#: The most batches that are computed ahead of their steps, between which a `Stop` is heard.
_BATCHES_AT_A_TIME = 4
#: The blocks that a worker computes ahead before it takes over rows that another has claimed.
_PATIENCE = 4
_BLOCKS_IN_SIGHT = 256


class FeatureSource(ChunkSource, abc.ABC):
    """Leaves all but the inputs to the trial's own source."""

    def __init__(self, source: ChunkSource, part: FrozenPart) -> None:
        self.source, self.part = source, part
        self._samples = [
            _with_features(sample, part.blank_features(len(nest.leaves(sample)[0])))
            for sample in source.samples()
        ]

    @property
    @abc.abstractmethod
    def keeps_all(self) -> bool:
        """False if each epoch computes features, which a group then does once."""

    @property
    @abc.abstractmethod
    def how(self) -> str:
        """How often the features are computed, in words for `engine_reason`."""

    @abc.abstractmethod
    def refresh(self) -> None:
        """Take note of the part's state and of the data, before each way through it."""

    @property
    def key(self) -> Hashable:
        return self.source.key, self.part.key

    @property
    def steps_per_epoch(self) -> int:
        return self.source.steps_per_epoch

    def samples(self) -> list[Any]:
        return self._samples

    def open(self, model: Any, position: Position) -> None:
        self.source.open(model, position)

    def starts_a_loader(self, epoch: int) -> bool:
        return self.source.starts_a_loader(epoch)

    def ends_a_pass(self, epoch: int) -> bool:
        return self.source.ends_a_pass(epoch)

    def follow(self, leader: ChunkSource, epoch: int) -> None:
        assert isinstance(leader, FeatureSource)
        self.source.follow(leader.source, epoch)

    def pause(self) -> None:
        self.source.pause()

    def close(self) -> None:
        self.source.close()


class BatchFeatures(FeatureSource):
    """Computes each batch's features as it comes, once for a group.

    Args:
        check: Raises the model's own error for inputs that it would refuse.
    """

    keeps_all = False

    def __init__(self, source: ChunkSource, part: FrozenPart, check: Callable[[Any], Any]) -> None:
        super().__init__(source, part)
        self._check, self._checked = check, {_row_form(inputs_in(source.samples()[0]))}
        self._followers: set[FrozenPart] = set()
        self._first_seeds = part.seeds
        self._largest_group = 1

    @property
    def how(self) -> str:
        return "once for each batch" + " of the group" * (self._largest_group > 1)

    def refresh(self) -> None:
        self._followers, self._first_seeds = set(), self.part.seeds

    def follow(self, leader: ChunkSource, epoch: int) -> None:
        assert isinstance(leader, BatchFeatures)
        super().follow(leader, epoch)
        leader._followers.add(self.part)
        self._largest_group = leader._largest_group = 1 + len(leader._followers)

    def chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        self.part.seeds = self._first_seeds  # A group may have to read an epoch again.
        on_the_host = replace(request, upload=lambda array: array, may_stay_on_gpu=False)
        for chunk in self.source.chunks(on_the_host):
            batches = map(self._batch_for_the_head, chunk.batches())
            for features in chunked(batches, _BATCHES_AT_A_TIME):
                seeds = self.part.seeds
                for follower in self._followers:
                    follower.seeds = seeds
                yield features

    def _batch_for_the_head(self, batch: Any) -> Any:
        x = inputs_in(batch)
        if (form := _row_form(x)) not in self._checked:
            self._check(x)
            self._checked.add(form)
        return _with_features(batch, tuple(self.part.compute(x)))


class RowFeatures(FeatureSource):
    """Computes each row's features once, and then reads them from a table.

    Args:
        may_change: Whether the arrays may be written to between two epochs.
        are_shared: Whether the arrays are the run's own, which no trial can write to.
    """

    def __init__(
        self,
        batches: ArrayBatches,
        part: FrozenPart,
        tables: FeatureTables,
        *,
        may_change: bool,
        are_shared: bool,
    ) -> None:
        super().__init__(batches, part)
        self._batches, self._tables = batches, tables
        self._may_change, self._are_shared = may_change, are_shared
        self._length = len(nest.leaves(batches.part.x)[0])
        self._inputs, self._block = _only_inputs(batches), _block_size(batches)
        #: The batches with each row's number in place of its inputs.
        self._numbered = _with_x(batches, np.arange(self._length))
        self._data_key = self._table_key = ""

    @staticmethod
    def sample_for(batches: ArrayBatches) -> Any:
        """Return inputs of the form in which the part is given them."""
        rows = np.resize(batches.rows[:_MOST_ROWS_OF_A_BLOCK], _block_size(batches))
        return inputs_in(_only_inputs(batches).gather(rows))

    @property
    def keeps_all(self) -> bool:
        return self._table.capacity >= self._length

    @property
    def how(self) -> str:
        if self.keeps_all:
            return "once for each row"
        return f"once for the {self._table.capacity} rows that fit, and anew for the others"

    def refresh(self) -> None:
        if self._may_change or not self._data_key:
            self._data_key = repr(nest.map_leaves(self._identity_of, self._batches.part.x))
        key = hashlib.sha256(repr((self.part.key, self._data_key)).encode()).hexdigest()
        if key != self._table_key:
            self._table_key = key
            self._table = self._tables.get(key, self._length, self.part.blank_features(1))

    def chunks(self, request: ChunkRequest) -> Iterator[Chunk]:
        if self._table.holds(self._batches.rows % self._length):
            return _with_x(self._batches, self._table.features).chunks(request)
        return self._chunks_while_filling(request)

    def _chunks_while_filling(self, request: ChunkRequest) -> Iterator[Chunk]:
        rows, size = (
            self._batches.rows_of_epoch(request.epoch) % self._length,
            self._batches.batch_size,
        )
        most = max(_BATCHES_AT_A_TIME, _BATCHES_AT_A_TIME * self._block // size)
        step = size * min(most, batches_to_a_chunk(self._samples[0], request.longest))
        for start in range(0, len(rows), step):
            due = rows[start : start + step]
            self._fill(due, rows[start : start + step + _BLOCKS_IN_SIGHT * self._block])
            features = self._features_of(due)
            batches = (
                _with_features(
                    self._numbered.gather(due[first : first + size]),
                    tuple(feature[first : first + size] for feature in features),
                )
                for first in range(0, len(due), size)
            )
            yield from chunked(batches, step // size)

    def _fill(self, due: Any, in_sight: Any) -> None:
        """Get the rows that are due into the table. While others are at them, work ahead."""
        table, ahead = self._table, 0
        while len(missing := table.missing(due)):
            rows = table.claim(in_sight, self._block if ahead < _PATIENCE else 0)
            rows = rows if len(rows) else missing[: self._block]
            ahead += not np.isin(rows, missing).any()
            table.put(rows, self._computed(rows))

    def _features_of(self, rows: Any) -> list[Any]:
        features, is_kept = self.part.blank_features(len(rows)), rows < self._table.capacity
        for feature, column in zip(features, self._table.features, strict=True):
            feature[is_kept] = column[rows[is_kept]]
        others = np.flatnonzero(~is_kept)
        for start in range(0, len(others), self._block):
            places = others[start : start + self._block]
            for feature, values in zip(features, self._computed(rows[places]), strict=True):
                feature[places] = values
        return list(features)

    def _computed(self, rows: Any) -> list[Any]:
        x = inputs_in(self._inputs.gather(np.resize(rows, self._block)))
        return [feature[: len(rows)] for feature in self.part.compute(x)]

    def _identity_of(self, array: Any) -> Hashable:
        """Return a value that is equal, in any worker, only for arrays of equal values."""
        array = np.asarray(array)
        if self._are_shared and not array.flags.writeable and (handle := handle_of(array)):
            return handle.segment.id, *handle[1:]
        digest = hashlib.sha256()
        for piece in pieces(array):
            digest.update(piece.data)
        return digest.hexdigest(), array.shape, array.strides, array.dtype


def _with_features(batch: Any, features: tuple[Any, ...]) -> tuple[Any, ...]:
    return (features, *batch[1:]) if isinstance(batch, tuple | list) else (features,)


def _with_x(batches: ArrayBatches, x: Any) -> ArrayBatches:
    return replace(batches, part=replace(batches.part, x=x))


def _only_inputs(batches: ArrayBatches) -> ArrayBatches:
    part = replace(batches.part, y=None, sample_weight=None)
    return replace(batches, part=part, class_weight=None)


def _block_size(batches: ArrayBatches) -> int:
    row_bytes = sum(leaf.nbytes for leaf in nest.leaves(inputs_in(batches.sample(1))))
    return max(1, min(_MOST_ROWS_OF_A_BLOCK, _MOST_BYTES_OF_A_BLOCK // max(row_bytes, 1)))


def _row_form(x: Any) -> str:
    return repr(nest.map_leaves(lambda leaf: (leaf.shape[1:], leaf.dtype), x))
