"""Checksums of arrays and files. They are meant to show a mistake, not to resist a forger."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

#: An array is summed in blocks of this size, one to a thread. Stored checksums depend on it.
_BLOCK_BYTES = 8 << 20
#: So many threads sum blocks at once, which leaves cores to the workers that are starting.
_THREADS = 4
#: So many pieces of this size stand for a file, which may be too large to read.
_SAMPLES, _SAMPLE_BYTES = 16, 64 << 10


def digest(*parts: object) -> str:
    """Return a short hash of the `ascii` form of these values."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def checksum(array: np.ndarray[Any, Any]) -> str:
    """Return a digest of an array's type, its shape and every one of its bytes."""
    return _combined(array, [_crc(block) for block in _blocks(array)])


def sampled_file_digest(path: str) -> str:
    """Return a digest of a file's size and of a MiB from all over it.

    The file's time is left out, since a copy has another.
    """
    try:
        with open(path, "rb") as file:
            size, crc = os.fstat(file.fileno()).st_size, 0
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                crc = zlib.crc32(file.read(_SAMPLE_BYTES), crc)
    except OSError:  # Whoever reads the file will report that.
        return "unreadable"
    return digest(size, crc)


class Checksums:
    """Computes the checksums of arrays on background threads, until it is closed."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "manyfit-checksum")

    def start(self, array: np.ndarray[Any, Any]) -> Callable[[], str]:
        """Begin an array's checksum, and return a function that waits for the result."""
        if array.nbytes <= _BLOCK_BYTES:
            known = checksum(array)
            return lambda: known
        sums = [self._threads.submit(_crc, block) for block in _blocks(array)]
        return lambda: _combined(array, [each.result() for each in sums])

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


def _blocks(array: np.ndarray[Any, Any]) -> Iterator[np.ndarray[Any, Any]]:
    """Cut an array into blocks of whole rows, so that its layout in memory does not count."""
    rows = np.atleast_1d(np.asarray(array))
    step = max(1, _BLOCK_BYTES * len(rows) // max(rows.nbytes, 1))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _crc(block: np.ndarray[Any, Any]) -> int:
    if block.dtype.hasobject or block.dtype.kind == "T":  # Its bytes are addresses.
        return zlib.crc32(ascii(block.tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)


def _combined(array: np.ndarray[Any, Any], sums: list[int]) -> str:
    return digest(str(array.dtype), array.shape, sums)
