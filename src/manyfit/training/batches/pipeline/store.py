"""The batches that a pipeline keeps: so many bytes in memory, and the oldest on disk."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass
from typing import IO

#: About what Python needs to keep track of a batch, however small.
_OVERHEAD = 256
#: Disk space comes back a file at a time.
_FILES = 32


@dataclass(frozen=True)
class Limits:
    memory: int = 256 * 2**20
    #: Never more than a quarter of what is free.
    disk: int = 8 * 2**30
    #: The seconds for which a trial that reads nothing may hold up others, once both are full.
    patience: float = 300.0


@dataclass(eq=False)
class _File:
    """It has no name, or on Windows goes when it is closed, so no crash leaves it behind."""

    stream: IO[bytes]
    size: int = 0
    batches: int = 0


@dataclass(eq=False)
class Kept:
    size: int
    place: bytes | tuple[_File, int]


class BatchStore:
    """Not safe for threads."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._in_memory: dict[Kept, None] = {}
        self._files: list[_File] = []
        self._disk_limit: int | None = None
        self.memory = 0

    @property
    def disk(self) -> int:
        return sum(file.size for file in self._files)

    @property
    def is_full(self) -> bool:
        return self.memory > self._limits.memory

    def put(self, data: bytes) -> Kept:
        kept = Kept(len(data), data)
        self._in_memory[kept] = None
        self.memory += kept.size + _OVERHEAD
        return kept

    def get(self, kept: Kept) -> bytes:
        if isinstance(kept.place, bytes):
            return kept.place
        file, offset = kept.place
        file.stream.seek(offset)
        pieces, missing = [], kept.size
        while missing and (piece := file.stream.read(missing)):
            pieces.append(piece)
            missing -= len(piece)
        return b"".join(pieces)

    def discard(self, kept: Kept) -> None:
        if isinstance(kept.place, bytes):
            del self._in_memory[kept]
            self.memory -= kept.size + _OVERHEAD
            return
        file, _ = kept.place
        file.batches -= 1
        self._close_if_empty(file)

    def spill(self) -> None:
        """Move batches to disk until the memory is no longer full, or the disk is too."""
        try:
            if self._disk_limit is None:
                free = shutil.disk_usage(tempfile.gettempdir()).free
                self._disk_limit = min(self._limits.disk, free // 4)
            while self.is_full:
                kept = next(iter(self._in_memory))
                if self.disk + kept.size > self._disk_limit:
                    return
                self._write(kept, file_size=self._disk_limit // _FILES)
        except OSError:  # Full after all, or not to be written to.
            self._disk_limit = self.disk

    def _write(self, kept: Kept, file_size: int) -> None:
        assert isinstance(kept.place, bytes)
        if not self._files or self._files[-1].size >= file_size:
            # Unbuffered, so that a full disk shows in the write that it spoils.
            self._files.append(_File(tempfile.TemporaryFile(buffering=0, prefix="manyfit-")))  # noqa: SIM115
        file, rest = self._files[-1], memoryview(kept.place)
        try:
            file.stream.seek(file.size)
            while rest:
                rest = rest[file.stream.write(rest) :]
        except OSError:
            self._close_if_empty(file)
            raise
        self.discard(kept)
        kept.place = file, file.size
        file.size += kept.size
        file.batches += 1

    def _close_if_empty(self, file: _File) -> None:
        if file.batches == 0:
            self._files.remove(file)
            file.stream.close()
