"""Reads a data set epoch by epoch through Keras's own iterator, for the compiled engine.

So passes begin and end, hooks run and data runs out just where they do in `Model.fit`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from manyfit.training.batches.base import ChunkRequest
from manyfit.training.batches.chunks import Chunk

#: The steps that an epoch of unknown length is reckoned to have. Such data sets are mostly long.
ASSUMED_STEPS = 1000


def chunks_of_an_epoch(
    iterator: Any, request: ChunkRequest, join: Callable[[Iterator[Any]], Iterator[Chunk]]
) -> Iterator[Chunk]:
    """Yield the chunks into which `join` puts the items of an `EpochIterator`'s next epoch."""
    announced = None

    def items() -> Iterator[Any]:
        nonlocal announced
        with iterator.catch_stop_iteration():
            for announced, _, data in iterator._enumerate_iterator():
                if not request.may_read_ahead:
                    request.announce(announced)
                yield next(data)

    yield from join(items())
    if announced is not None:  # If the data has run out, that step never comes.
        request.announce(announced)
