"""Holds the bytes of a model or a checkpoint, which may be too many to keep in memory."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Any

#: How much is read, written or sent at once. A spool of one piece stays in memory.
PIECE_BYTES = 8 << 20
#: Each takes a file descriptor, and macOS gives a process 256.
_MOST_FILES = 64
#: The disk may be the run's too, which needs room for a model, a checkpoint and their drafts.
_FREE_COPIES, _FREE_BYTES = 4, 1 << 30
_FOR_LARGE_FILES = "/var/tmp"

_on_disk: weakref.WeakSet[Spool] = weakref.WeakSet()


class Spool:
    """Bytes in a temporary file without a name, or in memory if they are few or the disk is full.

    The system removes that file with the spool, or with its process however that ends. One thread
    fills a spool, and then any may read it.
    """

    def __init__(self, pieces: Iterable[Any] = ()) -> None:
        self._memory, self._size = bytearray(), 0
        self._file: IO[bytes] | None = None
        self._may_use_disk = True
        self._seeking = threading.Lock()
        for piece in pieces:
            self.append(piece)

    @classmethod
    def of_file(cls, file: IO[bytes]) -> Spool:
        return cls(iter(lambda: file.read(PIECE_BYTES), b""))

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[bytearray]:
        for start in range(0, self._size, PIECE_BYTES):
            piece = bytearray(min(PIECE_BYTES, self._size - start))
            self.read_into(piece, start)
            yield piece

    def __reduce__(self) -> Any:
        return Spool, (list(self),)

    def append(self, data: Any) -> None:
        """Add a copy of a flat buffer of bytes."""
        view = memoryview(data)
        if self._may_use_disk and self._size + len(view) > PIECE_BYTES:
            try:
                self._append_on_disk(view)
            except OSError:
                self._leave_the_disk()
        if self._file is None:
            self._memory += view
        self._size += len(view)

    def read_into(self, buffer: Any, start: int) -> None:
        """Fill a flat buffer with the bytes from `start` on."""
        missing = memoryview(buffer)
        if not 0 <= start <= self._size - len(missing):
            raise ValueError(f"{self._size} bytes hold no {len(missing)} from byte {start} on.")
        if self._file is None:
            missing[:] = memoryview(self._memory)[start : start + len(missing)]
            return
        with self._seeking:
            self._file.seek(start)
            while missing:
                if not (count := self._file.readinto(missing[:PIECE_BYTES])):  # type: ignore[attr-defined]
                    raise OSError("A temporary file has lost some of its bytes.")
                missing = missing[count:]

    def _append_on_disk(self, view: memoryview) -> None:
        folder = _folder()
        if shutil.disk_usage(folder).free < _FREE_COPIES * (self._size + len(view)) + _FREE_BYTES:
            raise OSError("The disk is nearly full.")
        if self._file is None:
            if len(_on_disk) >= _MOST_FILES:
                raise OSError("There are too many temporary files.")
            file = tempfile.TemporaryFile(buffering=0, prefix="manyfit-", dir=folder)  # noqa: SIM115
            self._close = weakref.finalize(self, file.close)
            self._close.atexit = False  # A run may still write its checkpoints then.
            try:
                _write(file, memoryview(self._memory))
            except OSError:
                self._close()
                raise
            self._file, self._memory = file, bytearray()
            _on_disk.add(self)
        self._file.seek(self._size)
        _write(self._file, view)

    def _leave_the_disk(self) -> None:
        """Give all of the room back, since the run's own files need it more."""
        self._may_use_disk = False
        if self._file is not None:
            memory = bytearray(self._size)
            self.read_into(memory, 0)
            self._file, self._memory = None, memory
            self._close()
            _on_disk.discard(self)


def _write(file: IO[bytes], view: memoryview) -> None:
    while view:
        view = view[file.write(view[:PIECE_BYTES]) :]


def _folder() -> str:
    """Prefer a folder that is on a local disk. Many systems keep `/tmp` in memory."""
    is_usual = os.name == "posix" and "TMPDIR" not in os.environ
    is_open = is_usual and os.access(_FOR_LARGE_FILES, os.W_OK)
    return _FOR_LARGE_FILES if is_open else tempfile.gettempdir()
