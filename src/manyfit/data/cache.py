"""The disk cache, which converts an array too large for memory into a file that can be mapped.

An array has a key, made from its source file and its name there. A key has one entry, named for
the source's version, which is written under the key's lock and gets that name only when complete.
After the array's bytes, an entry has a trailer that tells where its source is.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data.allocation import room_on_disk
from manyfit.data.readers.stored import StoredArray
from manyfit.data.segments import Segment
from manyfit.system import disk, locks

#: Raise this number when a reader comes to give other bytes for the same file.
_FORMAT = 2
_TRAILER_BYTES = 4096


def needs_converting(stored: StoredArray) -> bool:
    """Tell whether the array has yet to be converted, after removing outdated entries."""
    if stored.source_file is None:
        return True
    try:
        entry = _entry(stored)
    except OSError:  # No folder, which the check for room will explain.
        return True
    _sweep(entry)
    with _lock(entry):  # Another process may be converting, and have taken the disk space.
        return not _is_complete(entry, stored)


def converted(stored: StoredArray, fill: Callable[[NDArray[Any]], None]) -> tuple[Segment, bool]:
    """Return the array's read-only segment, and whether this call had to convert the array."""
    assert stored.source_file is not None
    entry = _entry(stored)
    with _lock(entry):
        if is_new := not _is_complete(entry, stored):
            stored.source_file.wait_for_next_timestamp()
            partial = entry.with_suffix(".partial")
            try:
                _write(partial, stored, fill)
                os.replace(partial, entry)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # Windows removes no mapped file.
                _remove(partial)
                raise
        return Segment.of_file(str(entry)), is_new


def _write(path: Path, stored: StoredArray, fill: Callable[[NDArray[Any]], None]) -> None:
    with room_on_disk(stored.nbytes), open(path, "w+b") as file:
        segment = Segment.of_zeros(stored.nbytes, file)
        fill(np.ndarray(stored.shape, stored.dtype, segment.view()))
        segment.flush()
        file.seek(stored.nbytes)
        file.write(_trailer(stored))
        file.flush()
        os.fsync(file.fileno())


def _trailer(stored: StoredArray) -> bytes:
    assert stored.source_file is not None
    source = json.dumps([socket.gethostname(), stored.source_file.path]).encode()
    return source.ljust(_TRAILER_BYTES)[:_TRAILER_BYTES]


def _is_orphan(entry: Path) -> bool:
    """Tell whether an entry's source is gone. Only the host that wrote the entry can know."""
    try:
        with open(entry, "rb") as file:
            file.seek(-_TRAILER_BYTES, os.SEEK_END)
            host, source = json.loads(file.read())
        return bool(host == socket.gethostname()) and not os.path.exists(source)
    except (OSError, ValueError, TypeError):  # The entry has just been removed, or has no trailer.
        return False


def _entry(stored: StoredArray) -> Path:
    assert stored.source_file is not None
    key = _digest(stored.source_file.path, stored.name)
    version = _digest(_FORMAT, stored.source_file.version(), stored.shape, stored.dtype)
    return disk.array_folder() / f"{key}-{version}.array"


def _is_complete(entry: Path, stored: StoredArray) -> bool:
    return entry.exists() and entry.stat().st_size == stored.nbytes + _TRAILER_BYTES


def _sweep(entry: Path) -> None:
    """Remove the entry's other versions, orphans, and what a killed process left half written."""
    arrays = entry.parent.glob("*.array")
    outdated = [path for path in arrays if _key(path) == _key(entry) or _is_orphan(path)]
    for path in (*outdated, *entry.parent.glob("*.partial")):
        if path != entry:
            with contextlib.suppress(locks.Held), _lock(path, wait=False):
                _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # The file is gone, or Windows still has it mapped.
        path.unlink()


def _lock(path: Path, *, wait: bool = True) -> contextlib.AbstractContextManager[None]:
    return locks.locked(path.with_name(f"{_key(path)}.lock"), wait=wait)


def _key(path: Path) -> str:
    return path.name.partition("-")[0]


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
