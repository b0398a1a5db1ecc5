"""Identifies the file that data comes from, and tells whether that file is still the same."""

from __future__ import annotations

import hashlib
import os
import time
from typing import NamedTuple

_SAMPLE_BYTES = 2**16


class SourceFile(NamedTuple):
    """A file, as it was at one moment."""

    path: str
    status: os.stat_result

    @classmethod
    def of(cls, path: str) -> SourceFile:
        return cls(os.path.realpath(path), os.stat(path))

    def is_current(self) -> bool:
        try:
            now, then = os.stat(self.path), self.status
        except FileNotFoundError:
            return False
        return all(
            getattr(now, key) == getattr(then, key) for key in ("st_ino", "st_size", "st_mtime_ns")
        )

    def version(self) -> str:
        """Return a digest that differs after any change to the file.

        A program can set the modification time back, but not `st_ctime`. On Windows that is the
        time of creation, so there the file's two ends have to tell.
        """
        status = self.status
        times = status.st_mtime_ns, status.st_ctime_ns
        digest = hashlib.sha256(repr((status.st_ino, status.st_size, times)).encode())
        with open(self.path, "rb") as file:
            digest.update(file.read(_SAMPLE_BYTES))
            file.seek(max(0, status.st_size - _SAMPLE_BYTES))
            digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def wait_for_next_timestamp(self) -> None:
        """Wait until a further write would get a later time stamp. Some disks count in seconds."""
        tick = 2.0 if self.status.st_mtime_ns % 10**9 == 0 else 0.05
        age = time.time() - max(self.status.st_mtime, self.status.st_ctime)
        time.sleep(min(max(tick - age, 0.0), tick))
