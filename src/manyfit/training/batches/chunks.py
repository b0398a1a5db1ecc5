"""Stacks of batches, where the steps need them.

On a CPU each is gathered when it is due. On a GPU, data that fits is sent once and gathered there.
Other data is gathered and sent by a thread, one stack ahead.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from manyfit.devices import limits
from manyfit.devices.gpus import visible_gpus
from manyfit.system.stopwatch import spending
from manyfit.training.batches.arrays import ArrayBatches, Indices
from manyfit.training.compat.keras_api import is_on_a_gpu, keras
from manyfit.training.spec import nest

#: Takes an array to the GPU.
Upload = Callable[[Any], Any]

# Of the worker's part of its GPU, for all copies together. One takes twice that as it is joined.
_SHARE_OF_THE_GPU = 1 / 4
_PIECE_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Batches of one size, along a new first axis. Those after `count` only pad it."""

    batch_size: int
    count: int
    leaves: list[Any]


@dataclasses.dataclass(frozen=True)
class _Copy:
    #: Kept, so that no other array gets the addresses by which this is known.
    feed: ArrayBatches
    size: int
    #: None if they did not fit.
    leaves: list[Any] | None


#: The one that was used last comes last.
_copies: dict[str, _Copy] = {}


def forget() -> None:
    """Free the GPU's copies. The caller may write to its arrays before they are needed again."""
    _copies.clear()


def stacks(
    feed: ArrayBatches, epoch: int, lengths: dict[int, int], upload: Upload, *, may_stay: bool
) -> Iterator[Chunk]:
    """`lengths` has the batches of a stack, by their size."""

    def cut(feed: ArrayBatches, gather: Callable[[Indices], list[Any]]) -> Iterator[Chunk]:
        rows, size = feed.rows_of(epoch), feed.batch_size
        whole = len(rows) - len(rows) % size
        for part in filter(np.size, (rows[:whole].reshape(-1, size), rows[None, whole:])):
            size, length = part.shape[1], lengths[part.shape[1]]
            for start in range(0, len(part), length):
                batches = part[start : start + length]
                yield Chunk(size, len(batches), gather(np.resize(batches, (length, size))))

    if not is_on_a_gpu():
        supplied = cut(feed, lambda rows: nest.leaves(feed.gather(rows)))
    elif may_stay and (leaves := _on_the_gpu(feed, upload)):
        supplied = cut(_by_position(feed), lambda rows: _take(leaves, upload(rows)))
    else:
        supplied = _ahead(cut(feed, lambda rows: [*map(upload, nest.leaves(feed.gather(rows)))]))
    while True:
        with spending("input"):
            stack = next(supplied, None)
        if stack is None:
            return
        yield stack


def _ahead(items: Iterator[Chunk]) -> Iterator[Chunk]:
    with ThreadPoolExecutor(1, "manyfit-prefetch") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def _by_position(feed: ArrayBatches) -> ArrayBatches:
    """The same order, as positions among the feed's rows."""
    return dataclasses.replace(
        feed, part=dataclasses.replace(feed.part, rows=range(len(feed.rows)))
    )


def _take(leaves: Iterable[Any], rows: Any) -> list[Any]:
    return [keras.ops.take(leaf, rows, axis=0) for leaf in leaves]


def _on_the_gpu(feed: ArrayBatches, upload: Upload) -> list[Any] | None:
    part = feed.part
    if any(array.flags.writeable for array in nest.leaves((part.x, part.y, part.sample_weight))):
        return None  # A callback may change them.
    key = repr(feed.content)
    if key not in _copies:
        for older in list(_copies)[:-1]:  # The last may be this trial's other data.
            del _copies[older]
        row = sum(leaf.nbytes for leaf in nest.leaves(feed.sample(1)))
        size, room = row * len(feed.rows), _room() - sum(copy.size for copy in _copies.values())
        with spending("input"):
            leaves = _send(feed, upload, max(1, _PIECE_BYTES // row)) if size <= room else None
        _copies[key] = _Copy(feed, size if leaves else 0, leaves)
    _copies[key] = _copies.pop(key)
    return _copies[key].leaves


def _send(feed: ArrayBatches, upload: Upload, rows: int) -> list[Any] | None:
    """In pieces, so that the host never holds a second copy."""
    try:
        pieces = [
            [*map(upload, nest.leaves(feed.gather(feed.rows[start : start + rows])))]
            for start in range(0, len(feed.rows), rows)
        ]
        return [keras.ops.concatenate(list(column)) for column in zip(*pieces, strict=True)]
    except Exception:  # A neighbour has taken the room. Any other error will come again.
        return None


def _room() -> int:
    free = min((gpu.free or 0 for gpu in visible_gpus()), default=0)
    return int(_SHARE_OF_THE_GPU * min(limits.limit_in(os.environ) or free, free))
