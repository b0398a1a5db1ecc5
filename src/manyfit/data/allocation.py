"""Allocates shared arrays, which their creator or its workers fill in place."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from manyfit.data.handles import handle_of
from manyfit.data.segments import WORTH_CHECKING, Segment
from manyfit.system import disk
from manyfit.system.memory import available_memory, format_bytes

#: How much of the free memory data may take while there is a disk. Workers need the rest.
_SHARE_OF_MEMORY = 0.8


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return a shared array of zeros whose pages are reserved, so that no write is a bus error.

    What memory cannot hold lies in a file without a name, which goes with the array.

    Raises:
        MemoryError: Neither memory nor the disk has room.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size == 0:
        return np.zeros(shape, dtype)
    segment = None
    if size < WORTH_CHECKING or size <= memory_to_spare() or fits_only_in_memory(size):
        with contextlib.suppress(MemoryError):  # The system may refuse all the same.
            segment = Segment.of_zeros(size)
    return np.ndarray(shape, dtype, (segment or nameless_on_disk(size)).view())


def for_filling(array: NDArray[Any]) -> NDArray[Any]:
    """In a worker, return a view of an array from `allocate` whose writes every process sees."""
    handle = handle_of(array)
    return array if handle is None else handle.writable_view()


def replicate(id: str, size: int, needed: int) -> Segment:
    """Create a replica of another host's segment: in memory if `needed` bytes fit, else on disk."""
    if needed < WORTH_CHECKING or needed <= memory_to_spare() or fits_only_in_memory(needed):
        return Segment.replica(id, size)
    with room_on_disk(needed) as folder, tempfile.TemporaryFile(dir=folder) as file:
        return Segment.replica(id, size, file)


def memory_to_spare() -> int:
    """Return how many bytes of data had better be in memory than on disk."""
    return int(available_memory(with_swap=False)[0] * _SHARE_OF_MEMORY)


def fits_only_in_memory(size: int, *, for_disk: int | None = None) -> bool:
    """Tell whether the disk has no room for `size` bytes, though all free memory has.

    Raises `MemoryError` if neither has room.

    `for_disk` is how many bytes the disk would have to take, where that is not all.
    """
    try:
        with room_on_disk(size if for_disk is None else for_disk):
            return False
    except MemoryError:
        if size > available_memory()[0]:
            raise
    return True


def nameless_on_disk(size: int) -> Segment:
    """Create a segment of zeros in a file without a name, which goes with the segment."""
    with room_on_disk(size) as folder, tempfile.TemporaryFile(dir=folder) as file:
        return Segment.of_zeros(size, file)


@contextlib.contextmanager
def room_on_disk(size: int) -> Iterator[Path]:
    """Yield a folder for `size` bytes. Raise `MemoryError` if it is, or proves, too small."""
    try:
        folder = disk.array_folder()
        free = disk.free_space(folder)
    except OSError as error:
        raise _no_room(size, f"there is no folder for it on disk ({error})") from None
    if size > free:
        raise _no_room(size, f"{format_bytes(free)} in {folder}")
    try:
        yield folder
    except MemoryError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        raise _no_room(size, f"{folder} refused it ({error.__cause__.strerror})") from None


def _no_room(size: int, on_disk: str) -> MemoryError:
    free, where = available_memory()
    return MemoryError(
        f"This data needs {format_bytes(size)}, and neither memory nor disk has room: "
        f"{format_bytes(free)} is free {where}, and {on_disk}. Set {disk.VARIABLE} to a folder on "
        "a larger disk, or use less data or a smaller dtype."
    )
