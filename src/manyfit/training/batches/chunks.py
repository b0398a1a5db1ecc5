"""Chunks: consecutive batches of one form, which move and are trained on together."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manyfit.data import ALIGNMENT
from manyfit.training.spec import nest

#: A chunk should stay in the processor's cache between being written and being read.
CHUNK_BYTES = 4 << 20


class Form(NamedTuple):
    """All that a traced step knows of its batch."""

    #: A text that tells the batch's containers and keys apart.
    layout: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    @property
    def rows(self) -> int:
        return self.shapes[0][0] if self.shapes[0] else 1

    @property
    def has_text(self) -> bool:
        return "string" in self.dtypes

    def differs_only_in_rows_from(self, other: Form) -> bool:
        mine, others = ((f.layout, f.dtypes, [s[1:] for s in f.shapes]) for f in (self, other))
        return mine == others


@dataclass(frozen=True)
class Chunk:
    """Batches along a new first axis of each leaf. Those after the first `count` are padding."""

    #: A batch's containers, with a 0 in place of each leaf.
    layout: Any
    leaves: list[Any]
    count: int
    #: None for a single batch that is not all dense arrays. Each of its leaves is a list of one.
    form: Form | None

    @classmethod
    def of(cls, batch: Any) -> Chunk:
        """Return a chunk of one batch, which is not copied."""
        form = form_of(batch)
        leaves = [[leaf] if form is None else leaf[None] for leaf in nest.leaves(batch)]
        return cls(layout_of(batch), leaves, 1, form)

    def batch(self, index: int) -> Any:
        at = index if self.form is None else (index, ...)
        return nest.with_leaves(self.layout, (leaf[at] for leaf in self.leaves))

    def batches(self) -> Iterator[Any]:
        return map(self.batch, range(self.count))

    def window(self, start: int, length: int) -> list[Any]:
        """Return the leaves of exactly `length` batches from `start` on, with any padding."""
        return [_window(leaf, start, length, self.count) for leaf in self.leaves]

    def part(self, start: int, stop: int) -> Chunk:
        leaves = [leaf[start:stop] for leaf in self.leaves]
        return Chunk(self.layout, leaves, min(stop, self.count) - start, self.form)


def layout_of(batch: Any) -> Any:
    return nest.map_leaves(lambda leaf: 0, batch)


def form_of(batch: Any) -> Form | None:
    """Return the form of a batch of NumPy's arrays, or None for any other batch."""
    leaves = nest.leaves(batch)
    if not leaves or not all(isinstance(leaf, np.ndarray) for leaf in leaves):
        return None
    shapes = tuple(leaf.shape for leaf in leaves)
    return Form(repr(layout_of(batch)), shapes, tuple(_name_of(leaf.dtype) for leaf in leaves))


def batches_to_a_chunk(batch: Any, most: int, most_bytes: int = CHUNK_BYTES) -> int:
    size = sum(leaf.nbytes for leaf in nest.leaves(batch))
    return max(1, min(most, most_bytes // max(size, 1)))


def chunked(batches: Iterable[Any], most: int) -> Iterator[Chunk]:
    """Copy batches into chunks of up to `most`. An error comes after the batches before it."""
    filling: _Filling | None = None
    try:
        for batch in batches:
            form = form_of(batch)
            if filling is not None and filling.form != form:
                full, filling = filling, None
                yield full.chunk()
            if form is None:
                yield Chunk.of(batch)
                continue
            filling = filling or _Filling(batch, form, batches_to_a_chunk(batch, most))
            if filling.add(batch):
                full, filling = filling, None
                yield full.chunk()
    except Exception:
        if filling is not None:
            yield filling.chunk()
        raise
    if filling is not None:
        yield filling.chunk()


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """Return an array whose memory is aligned so that JAX reads it in place on a CPU."""
    dtype = np.dtype(dtype)
    if dtype.kind in "OSU":
        return np.full(shape, "", object)
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % ALIGNMENT)


def _window(leaf: Any, start: int, length: int, count: int) -> Any:
    size = leaf.shape[0]
    if start + length <= size:
        return leaf if length == size else leaf[start : start + length]
    if not isinstance(leaf, np.ndarray):  # A tensor, which may be on a GPU.
        batches = np.minimum(np.arange(start, start + length), size - 1)
        return sys.modules["keras"].ops.take(leaf, batches, axis=0)
    padded = aligned_empty((length, *leaf.shape[1:]), leaf.dtype)
    padded[: count - start] = leaf[start:count]
    return padded


class _Filling:
    """A chunk that is being filled. It copies at once, since a data set may reuse its arrays."""

    def __init__(self, batch: Any, form: Form, length: int) -> None:
        self.form, self._layout, self._length, self._count = form, layout_of(batch), length, 0
        self._leaves = [aligned_empty((length, *a.shape), a.dtype) for a in nest.leaves(batch)]

    def add(self, batch: Any) -> bool:
        """Add a batch, and tell whether the chunk is full."""
        for stacked, leaf in zip(self._leaves, nest.leaves(batch), strict=True):
            stacked[self._count] = leaf
        self._count += 1
        return self._count == self._length

    def chunk(self) -> Chunk:
        return Chunk(self._layout, self._leaves, self._count, self.form)


@functools.cache
def _name_of(dtype: Any) -> str:
    return "string" if dtype.kind in "OSU" else str(dtype.name)
