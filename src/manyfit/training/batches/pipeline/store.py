"""Stores a pipeline's batches: so many bytes in memory, and the oldest on disk."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass
from typing import IO

#: About what Python needs to keep track of a batch, however small.
_OVERHEAD = 256
#: The disk limit is split over so many files, since space comes back a file at a time.
_FILES = 32


@dataclass(frozen=True)
class Limits:
    #: Bytes, enough for trials that run side by side to share batches without the disk.
    memory: int = 256 * 2**20
    #: Bytes, and never more than a quarter of what is free.
    disk: int = 8 * 2**30
    #: The seconds for which a trial that reads nothing may hold up others, once both are full.
    stall_timeout: float = 300.0


@dataclass(eq=False)
class _File:
    """A temporary file that no crash leaves behind: nameless, or on Windows deleted on close."""

    stream: IO[bytes]
    size: int = 0
    batches: int = 0


@dataclass(eq=False)
class StoredBatch:
    size: int
    place: bytes | tuple[_File, int]


class BatchStore:
    """Holds encoded batches. Its user must call it from one thread at a time."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._in_memory: dict[StoredBatch, None] = {}
        self._files: list[_File] = []
        self._disk_limit: int | None = None
        self.memory = 0

    @property
    def disk(self) -> int:
        return sum(file.size for file in self._files)

    @property
    def is_full(self) -> bool:
        return self.memory > self._limits.memory

    def put(self, data: bytes) -> StoredBatch:
        batch = StoredBatch(len(data), data)
        self._in_memory[batch] = None
        self.memory += batch.size + _OVERHEAD
        return batch

    def get(self, batch: StoredBatch) -> bytes:
        if isinstance(batch.place, bytes):
            return batch.place
        file, offset = batch.place
        file.stream.seek(offset)
        pieces, missing = [], batch.size
        while missing and (piece := file.stream.read(missing)):
            pieces.append(piece)
            missing -= len(piece)
        return b"".join(pieces)

    def discard(self, batch: StoredBatch) -> None:
        if isinstance(batch.place, bytes):
            del self._in_memory[batch]
            self.memory -= batch.size + _OVERHEAD
            return
        file, _ = batch.place
        file.batches -= 1
        self._close_if_empty(file)

    def spill(self) -> None:
        """Move batches to disk until the memory is no longer full, or the disk is too."""
        try:
            if self._disk_limit is None:
                free = shutil.disk_usage(tempfile.gettempdir()).free
                self._disk_limit = min(self._limits.disk, free // 4)
            while self.is_full:
                batch = next(iter(self._in_memory))
                if self.disk + batch.size > self._disk_limit:
                    return
                self._write(batch, file_size=self._disk_limit // _FILES)
        except OSError:  # The disk is full after all, or is read-only.
            self._disk_limit = self.disk

    def _write(self, batch: StoredBatch, file_size: int) -> None:
        assert isinstance(batch.place, bytes)
        if not self._files or self._files[-1].size >= file_size:
            # Unbuffered, so that a full disk shows in the write that it spoils.
            self._files.append(_File(tempfile.TemporaryFile(buffering=0, prefix="manyfit-")))  # noqa: SIM115
        file, rest = self._files[-1], memoryview(batch.place)
        try:
            file.stream.seek(file.size)
            while rest:
                rest = rest[file.stream.write(rest) :]
        except OSError:
            self._close_if_empty(file)
            raise
        self.discard(batch)
        batch.place = file, file.size
        file.size += batch.size
        file.batches += 1

    def _close_if_empty(self, file: _File) -> None:
        if file.batches == 0:
            self._files.remove(file)
            file.stream.close()
