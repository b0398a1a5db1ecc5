"""Encodes chunks as NumPy's arrays, so that no worker imports a framework only to read them.

A chunk's bytes are pieces, each at a multiple of `ALIGNMENT`: a pickled header, and then each
leaf's stacked batches. A batch that is not all dense arrays is in the header itself.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from manyfit.data import ALIGNMENT
from manyfit.training.batches.chunks import (
    CHUNK_BYTES,
    Chunk,
    batches_to_a_chunk,
    form_of,
    layout_of,
)
from manyfit.training.spec import kinds, nest
from manyfit.training.spec.conversion import as_array

#: The batches in a full chunk, unless they are large.
CHUNK_BATCHES = 64
_LENGTH_BYTES = 8
_PACKED = (tuple, list)


class Batch:
    """A data set's batch, taken apart. Its leaves may still be the data set's own arrays."""

    def __init__(self, batch: Any) -> None:
        is_packed = isinstance(batch, _PACKED)
        if batch is None or (is_packed and not 1 <= len(batch) <= 3):
            got = "None" if batch is None else f"{len(batch)} items"
            raise ValueError(
                f"A data set must give batches of (x,), (x, y) or (x, y, sample_weight), not {got}."
            )
        self.leaves: list[Any] = []
        #: Equal for batches that can be stacked. It takes a fraction of the time of a `Form`.
        self.key: list[Any] = []
        self.plain = self._container(batch, batch) if is_packed else self._plain(batch)

    def _plain(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            leaf = value
        elif isinstance(value, Mapping):
            self.key.append(tuple(value))
            return self._container(value, value.values())
        elif isinstance(value, _PACKED) and not kinds.is_written_out(value):
            return self._container(value, value)
        elif value is None or kinds.is_sparse_or_ragged(value):
            self.key.append(type(value))
            return value
        else:
            leaf = as_array(value)
        if not leaf.dtype.isnative:
            leaf = leaf.astype(leaf.dtype.newbyteorder("="))
        self.leaves.append(leaf)
        self.key.append((leaf.shape, leaf.dtype))
        return leaf

    def _container(self, container: Any, items: Any) -> Any:
        self.key.append((type(container), len(items)))
        plain = [self._plain(item) for item in items]
        return tuple(plain) if type(container) is tuple else nest.like(container, plain)


class OpenChunk:
    """The chunk that is being filled. It copies at once, since a data set may reuse its arrays."""

    def __init__(self, most_batches: int, most_bytes: int) -> None:
        self._most_batches = most_batches
        self._most_bytes = min(most_bytes, CHUNK_BYTES)
        self._key: list[Any] | None = None
        self._header = b""
        #: For each leaf an array of batches or, for objects such as text, a list of pickles.
        self._stacks: list[Any] = []
        self._length = self._batch_bytes = self._bytes = self.count = 0

    @property
    def is_full(self) -> bool:
        return self.count == self._length or self._bytes + self._batch_bytes > self._most_bytes

    def suits(self, batch: Batch) -> bool:
        return batch.key == self._key

    def add(self, batch: Batch) -> None:
        """Add a batch. If it does not suit the chunk, that must be empty."""
        if not (self.count or self.suits(batch)):
            self._lay_out(batch)
        for stack, leaf in zip(self._stacks, batch.leaves, strict=False):
            if type(stack) is list:
                stack.append(cloudpickle.dumps(leaf))
                self._bytes += len(stack[-1])
            else:
                stack[self.count] = leaf
        self._bytes += self._batch_bytes
        self.count += 1

    def pieces(self) -> list[memoryview]:
        objects = [stack for stack in self._stacks if type(stack) is list]
        header = pickle.dumps((self._header, self.count, objects))
        arrays = [stack[: self.count] for stack in self._stacks if type(stack) is not list]
        return [
            memoryview(len(header).to_bytes(_LENGTH_BYTES, "little") + header),
            *(array.reshape(-1).view(np.uint8).data for array in arrays),
        ]

    def clear(self) -> None:
        self._stacks = [[] if type(stack) is list else stack for stack in self._stacks]
        self._bytes = self.count = 0

    def _lay_out(self, batch: Batch) -> None:
        # With `cloudpickle` for a script's own named tuples.
        if (form := form_of(batch.plain)) is None:
            self._key, self._stacks, self._length = None, [], 1
            self._header = cloudpickle.dumps(Chunk.of(batch.plain))
            return
        full = batches_to_a_chunk(batch.leaves, CHUNK_BATCHES)
        self._key, self._length = batch.key, min(full, self._most_batches)
        self._batch_bytes = sum(leaf.nbytes for leaf in batch.leaves)
        self._stacks = [
            [] if leaf.dtype.hasobject else np.empty((self._length, *leaf.shape), leaf.dtype)
            for leaf in batch.leaves
        ]
        dtypes = [leaf.dtype for leaf in batch.leaves]
        self._header = cloudpickle.dumps((layout_of(batch.plain), form, dtypes, full))


def decode(data: NDArray[np.uint8]) -> Chunk:
    """Return the chunk at the start of `data`, as views. Any bytes after a leaf are its padding."""
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].data, "little")
    header, count, objects = pickle.loads(data[_LENGTH_BYTES:end].data)
    if isinstance(described := pickle.loads(header), Chunk):
        return described
    layout, form, dtypes, full = described
    leaves = []
    for shape, dtype in zip(form.shapes, dtypes, strict=True):
        if dtype.hasobject:
            leaves.append(np.stack([pickle.loads(each) for each in objects.pop(0)]))
            continue
        start, size = aligned(end), math.prod(shape) * dtype.itemsize
        length = full if start + full * size <= len(data) else count
        leaves.append(np.ndarray((length, *shape), dtype, data, start))
        end = start + count * size
    return Chunk(layout, leaves, count, form)


def own_batch(chunk: Chunk, index: int) -> Any:
    """Return a batch of a decoded chunk, which may be written to."""
    if chunk.form is None:
        return chunk.batch(index)
    return nest.with_leaves(chunk.layout, [leaf[index, ...].copy() for leaf in chunk.leaves])


def copy_of(batch: Any) -> Any:
    return pickle.loads(cloudpickle.dumps(Batch(batch).plain))


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT
