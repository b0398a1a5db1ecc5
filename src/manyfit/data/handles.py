"""Handles: the few bytes that stand for an array on its way to another process."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyfit.data.segments import Segment, address_of
from manyfit.data.sliding_windows import overlaps
from manyfit.system.memory import still_maps

_files: weakref.WeakValueDictionary[tuple[int, ...], Segment] = weakref.WeakValueDictionary()
_has_frozen = False


class Handle(NamedTuple):
    """The position and layout of an array in a segment."""

    segment: Segment
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def extent(self) -> tuple[int, int]:
        """Return the offsets in the segment at which the array's bytes begin and end."""
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        before, after = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.offset + before, self.offset + after + self.dtype.itemsize

    def view(self) -> NDArray[Any]:
        """Return the array, which only the process that shared it can write to."""
        array = self._over(self.segment.view())
        return array if array.flags.writeable else freeze(array)

    def private_view(self) -> NDArray[Any]:
        """Return a copy-on-write view of the array."""
        return self._over(self.segment.private_view())

    def writable_view(self) -> NDArray[Any]:
        """Return a writable view of the array, for a worker of manyfit's own to fill."""
        return self._over(self.segment.writable_view())

    def _over(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        array = np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)
        # A write to one window would show in its neighbours.
        return freeze(array) if overlaps(array) else array


def handle_of(array: NDArray[Any]) -> Handle | None:
    """Return the handle of a view of shared memory or of a mapped file; None for other arrays."""
    if array.base is None or array.size == 0:
        return None
    place = Segment.holding(address_of(array)) or _place_in_file(array)
    return None if place is None else Handle(*place, array.shape, array.strides, array.dtype)


def is_foreign_shared(array: NDArray[Any]) -> bool:
    """Tell whether the array views a `RawArray`, `SharedMemory` or `mmap` that a fork shares."""
    chain = list(_owners(array))
    if any(isinstance(owner, np.memmap) and owner.mode == "c" for owner in chain):
        return False
    return isinstance(chain[-1], mmap.mmap) or hasattr(chain[-1], "_wrapper")


def freeze(array: NDArray[Any]) -> NDArray[Any]:
    """Make `array` read-only, for a reason that `explain_read_only` will give."""
    global _has_frozen
    _has_frozen = True
    array.flags.writeable = False
    return array


def explain_read_only(error: BaseException) -> str | None:
    """Return a note for NumPy's terse refusal to write, if a shared array may be its cause."""
    if type(error) is not ValueError or "read-only" not in str(error) or not _has_frozen:
        return None
    return (
        "Shared arrays, memory maps and sliding windows are read-only in workers, since others see "
        "the same memory. Change the array in the caller, or make a new one in the task "
        "(`x = x / 255`, `x.copy()`) and return it."
    )


def _owners(array: NDArray[Any]) -> Iterator[Any]:
    """Yield the array, its base, that object's base, and so on."""
    owner: Any = array
    while owner is not None:
        yield owner
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)


def _place_in_file(array: NDArray[Any]) -> tuple[Segment, int] | None:
    # A slice of a memory map keeps its parent's `offset`, so only the outermost map's is true.
    for whole in _owners(array):
        if isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap):
            break
    else:
        return None
    if whole.filename is None or whole.mode == "c":  # No file that we can open has its bytes.
        return None
    path, mapping = os.fspath(whole.filename), whole.base
    if not still_maps(mapping, address_of(np.frombuffer(mapping, np.uint8)), path):
        return None
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino, status.st_size)
    segment = _files.get(identity)
    if segment is None:
        segment = _files[identity] = Segment.of_file(path)
    return segment, whole.offset + address_of(array) - address_of(whole)
