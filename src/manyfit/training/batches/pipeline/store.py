"""Stores a pipeline's chunks in segments that readers map: so many bytes in memory, then on disk.

A segment is written once from front to back, and let go when all its chunks are. So nothing ever
changes under a reader, whose mapping keeps the segment for as long as it likes.
"""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from manyfit.data import Segment
from manyfit.training.batches.chunks import CHUNK_BYTES
from manyfit.training.batches.pipeline.encoding import aligned

#: Each limit is split over so many segments, since room comes back a segment at a time.
SEGMENTS = 16
#: Chunks of so many bytes soon fill a segment, which may as well get its pages at once.
_LARGE = 2**20


@dataclass(frozen=True)
class Limits:
    #: Bytes, enough for trials that run side by side to share batches without the disk.
    memory: int = 256 * 2**20
    #: Bytes, and never more than a quarter of what is free.
    disk: int = 8 * 2**30
    #: The seconds for which a trial that reads nothing may hold up others, once both are full.
    stall_timeout: float = 300.0
    #: The seconds for which a trial waits for a chunk to fill, before it takes what is there.
    patience: float = 0.2


@dataclass(frozen=True)
class StoredChunk:
    segment: Segment
    offset: int
    size: int

    def bytes(self) -> memoryview:
        return self.segment.peek()[self.offset : self.offset + self.size].data


class ChunkStore:
    """Holds encoded chunks. Its user must call it from one thread at a time."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        #: The bytes that have been written to each segment, the oldest first.
        self._in_memory: dict[Segment, int] = {}
        self._on_disk: dict[Segment, int] = {}
        self._chunks: Counter[Segment] = Counter()
        self._last_size = 0
        self.memory = self.disk = 0

    @property
    def is_memory_full(self) -> bool:
        return self.memory > self._limits.memory

    @property
    def is_full(self) -> bool:
        return self.is_memory_full and self.disk + self._last_size > self._disk_limit

    def put(self, pieces: Sequence[memoryview]) -> StoredChunk:
        """Store a chunk. With no room anywhere, it goes into memory all the same."""
        size = self._last_size = sum(aligned(len(piece)) for piece in pieces)
        if self.is_memory_full and not self.is_full:
            try:
                chunk = self._write(pieces, size, self._on_disk, self._disk_limit)
            except (OSError, MemoryError):  # The disk is full after all, or is read-only.
                self._disk_limit = self.disk
            else:
                self.disk += size
                return chunk
        chunk = self._write(pieces, size, self._in_memory, self._limits.memory)
        self.memory += size
        return chunk

    def discard(self, chunk: StoredChunk) -> None:
        self._chunks[chunk.segment] -= 1
        if not self._chunks[chunk.segment]:
            del self._chunks[chunk.segment]
            self.memory -= self._in_memory.pop(chunk.segment, 0)
            self.disk -= self._on_disk.pop(chunk.segment, 0)

    @functools.cached_property
    def _disk_limit(self) -> int:
        try:
            return min(self._limits.disk, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        except OSError:
            return 0

    def _write(
        self, pieces: Sequence[memoryview], size: int, segments: dict[Segment, int], limit: int
    ) -> StoredChunk:
        share = limit // SEGMENTS
        segment, start = next(reversed(segments.items()), (None, 0))
        if segment is None or start >= share or start + size > segment.size:
            # The last chunk may begin just within the share, and its padding needs room as well.
            room = share + max(size, CHUNK_BYTES)
            segment, start = _new_segment(room, on_disk=segments is self._on_disk), 0
            if segments is self._in_memory and size >= _LARGE:
                segment.prefer_huge_pages(max(share, size))
        offset = start
        for piece in pieces:
            segment.write(offset, piece)
            offset += aligned(len(piece))
        segments[segment] = offset
        self._chunks[segment] += 1
        return StoredChunk(segment, start, size)


def _new_segment(size: int, *, on_disk: bool) -> Segment:
    if not on_disk:
        return Segment.for_writing(size)
    # No crash leaves this file behind: it has no name, or on Windows is deleted on close.
    with tempfile.TemporaryFile(prefix="manyfit-") as file:
        return Segment.for_writing(size, file)
