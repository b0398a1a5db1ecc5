"""Tables of each row's features, which the workers of a host fill together.

No worker ever waits for another. A claim on a row is only a hint to compute other rows first.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manyfit.data import ALIGNMENT, Segment
from manyfit.data.allocation import nameless_on_disk
from manyfit.data.board import HEADER, Board
from manyfit.system import disk
from manyfit.system.memory import available_memory
from manyfit.training.spec.tuning import Tuning

#: Gives the features of some rows.
Compute = Callable[[Any], Sequence[Any]]

#: So often a worker computes later rows before it takes over those that another has claimed.
_PATIENCE = 4
#: Each table takes file descriptors.
_MOST_TABLES = 16
#: A table leaves the rest of the disk's free space to others.
_SHARE_OF_THE_DISK = 1 / 4


class FeatureTable:
    """The features of an array's first rows, as many as the segment has room for.

    Args:
        blanks: An array of one row for each feature.
    """

    def __init__(self, segment: Segment, blanks: Sequence[Any]) -> None:
        self.segment = segment
        self.capacity = (segment.size - size_for(0, blanks)) // _row_bytes(blanks)
        memory, offset, columns = segment.writable_view(), HEADER, []
        for blank in (*_FLAGS, *blanks):
            columns.append(
                np.ndarray((self.capacity, *blank.shape[1:]), blank.dtype, memory, offset)
            )
            offset += columns[-1].nbytes + -columns[-1].nbytes % ALIGNMENT
        self._claimed, self._done, *self._columns = columns
        self.features = tuple(column.view() for column in self._columns)
        for view in self.features:
            view.flags.writeable = False

    @property
    def is_full(self) -> bool:
        return bool(self._done.all())

    def missing(self, rows: Any) -> Any:
        """Return those of the rows that have a place here, and are not in it yet."""
        rows = rows[rows < self.capacity]
        return rows[~self._done[rows]]

    def fill(self, due: Any, in_sight: Any, most: int, compute: Compute) -> None:
        """Get the rows that are due, `most` at a time. While others are at them, work ahead."""
        ahead = 0
        while len(missing := self.missing(due)):
            rows = self.claim(in_sight, most if ahead < _PATIENCE else 0)
            rows = rows if len(rows) else missing[:most]
            ahead += not np.isin(rows, missing).any()
            self.put(rows, compute(rows))

    def claim(self, rows: Any, most: int) -> Any:
        """Return up to so many of the rows that no worker has begun."""
        rows = self.missing(rows)
        rows = rows[~self._claimed[rows]][:most]
        self._claimed[rows] = True
        return rows

    def put(self, rows: Any, features: Sequence[Any]) -> None:
        for column, values in zip(self._columns, features, strict=True):
            column[rows] = values
        self._done[rows] = True


class FeatureTables:
    """The tables that a worker holds for one run. The least recently used go first."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning, self._board = tuning, tuning.board
        self._kept: OrderedDict[str, FeatureTable] = OrderedDict()

    def get(self, contents: object, rows: int, blanks: Sequence[Any]) -> FeatureTable:
        """Return the table whose `contents` have this `repr`."""
        key = hashlib.sha256(repr(contents).encode()).hexdigest()
        if key not in self._kept:
            self._make_room(size_for(rows, blanks))
            self._kept[key] = FeatureTable(self._segment_for(key, rows, blanks), blanks)
        self._kept.move_to_end(key)
        return self._kept[key]

    @property
    def _held(self) -> int:
        return sum(table.segment.size for table in self._kept.values())

    def _make_room(self, size: int) -> None:
        room = self._tuning.most_feature_bytes - size
        while self._kept and (len(self._kept) >= _MOST_TABLES or self._held > room):
            self._kept.popitem(last=False)

    def _segment_for(self, key: str, rows: int, blanks: Sequence[Any]) -> Segment:
        board: Board | None = self._board
        if board is None:
            return self._allocate(rows, blanks)
        segment = board.find(key) or self._allocate(rows, blanks)
        board.post(key, segment)
        # Of two workers that have come at once, the later takes the other's.
        if (first := board.find(key)) and first is not segment:
            board.post(key, segment := first)
        return segment

    def _allocate(self, rows: int, blanks: Sequence[Any]) -> Segment:
        """Reserve room for as many rows as there is, in memory if that takes them all."""
        least = size_for(0, blanks)
        wanted = max(least, min(size_for(rows, blanks), self._tuning.most_feature_bytes))
        memory = self._tuning.share_of_memory_for_features * available_memory(with_swap=False)[0]
        memory -= self._held
        if wanted > memory:
            with contextlib.suppress(OSError, MemoryError):
                room = _SHARE_OF_THE_DISK * disk.free_space(disk.array_folder())
                if room > max(memory, least):
                    return nameless_on_disk(min(wanted, int(room)))
        with contextlib.suppress(MemoryError):
            return Segment.of_zeros(max(least, min(wanted, int(memory))))
        return Segment.of_zeros(least)


#: For each row, whether a worker has begun it, and whether one has finished it.
_FLAGS = (np.zeros(1, bool),) * 2


def size_for(rows: int, blanks: Sequence[Any]) -> int:
    return HEADER + ALIGNMENT * (len(_FLAGS) + len(blanks)) + rows * _row_bytes(blanks)


def _row_bytes(blanks: Sequence[Any]) -> int:
    return sum(blank.nbytes for blank in (*_FLAGS, *blanks))
