"""Reads a file's arrays into memory or, if they do not fit, maps them from disk."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data.allocation import fits_only_in_memory, memory_to_spare, nameless_on_disk
from manyfit.data.handles import handle_of
from manyfit.data.progress_bar import ProgressBar
from manyfit.data.readers.stored import StoredArray, Unreadable
from manyfit.data.segments import HUGE_BYTES, MANY_SEGMENTS, WORTH_CHECKING, Segment
from manyfit.system.memory import format_bytes
from manyfit.system.process import ranks

#: A smaller array is not worth the file descriptor that a mapping takes.
_WORTH_MAPPING = 2**20


def read_arrays(arrays: Sequence[StoredArray], label: str) -> list[NDArray[Any]]:
    """Return the arrays as shared arrays. If they fit nowhere, raise before any is read."""
    size = sum(stored.nbytes for stored in arrays)
    if ranks.rank() and size >= WORTH_CHECKING and all(stored.source_file for stored in arrays):
        with contextlib.suppress(MemoryError, OSError):  # There is no disk to convert it on.
            return [_mapped_for_another_rank(stored) for stored in arrays]
    on_disk = _too_large(arrays)
    results = []
    with contextlib.closing(ProgressBar(label, size)) as bar:
        for stored in arrays:
            fill = functools.partial(_fill, stored, bar.advance)
            array = None if stored in on_disk else _in_memory(stored, fill)
            if array is None:
                on_disk.add(stored)
                array = _on_disk(stored, fill, bar.advance)
            results.append(array.T if stored.is_transposed else array)
    for stored in arrays:
        if stored.warning:
            warnings.warn(stored.warning, stacklevel=3)
    if on_disk:
        warnings.warn(
            f"{format_bytes(sum(stored.nbytes for stored in on_disk))} of {label} is too much for "
            "the free memory, so it is mapped from disk. It is read-only, and shuffled training "
            "may be as slow as that disk.",
            stacklevel=3,
        )
    return results


def _mapped_for_another_rank(stored: StoredArray) -> NDArray[Any]:
    """Map an array copy-on-write from disk, for an MPI rank other than the first.

    Every rank runs the script, but only the first trains from the data that it loads. A mapping
    takes no memory of the other ranks' own until they write to it.
    """
    fill = functools.partial(_fill, stored, lambda _: None)
    if stored.nbytes < _WORTH_MAPPING:
        array = np.zeros(stored.shape, stored.dtype)
        fill(array)
    else:
        if stored.offset is None:
            from manyfit.data import cache

            cache.needs_converting(stored)  # This removes outdated entries.
        handle = handle_of(_on_disk(stored, fill, lambda _: None))
        assert handle is not None
        array = handle.private_view()
    return array.T if stored.is_transposed else array


def _too_large(arrays: Sequence[StoredArray]) -> set[StoredArray]:
    """Return the arrays that must stay on disk. Memory goes to the smallest first."""
    if sum(stored.nbytes for stored in arrays) < WORTH_CHECKING:
        return set()
    spare, large = memory_to_spare(), set()
    for stored in sorted(arrays, key=lambda stored: stored.nbytes):
        spare -= stored.nbytes
        if spare < 0 and stored.nbytes:
            large.add(stored)
    if not large:
        return large
    from manyfit.data import cache

    to_convert = {
        stored for stored in large if stored.offset is None and cache.needs_converting(stored)
    }
    for_disk = sum(stored.nbytes for stored in to_convert)
    for_memory = for_disk + sum(stored.nbytes for stored in arrays if stored not in large)
    if to_convert and fits_only_in_memory(for_memory, for_disk=for_disk):
        return large - to_convert
    return large


def _in_memory(stored: StoredArray, fill: Callable[[NDArray[Any]], None]) -> NDArray[Any] | None:
    """Read an array into memory. Return None if the system refuses the memory after all."""
    if stored.nbytes == 0 or (Segment.count() >= MANY_SEGMENTS and stored.nbytes < HUGE_BYTES):
        # A segment takes file descriptors, and a loop over small files would use them all up.
        array = np.zeros(stored.shape, stored.dtype)
    else:
        try:
            array = np.ndarray(stored.shape, stored.dtype, Segment.of_zeros(stored.nbytes).view())
        except MemoryError:
            return None
    fill(array)
    return array


def _on_disk(
    stored: StoredArray, fill: Callable[[NDArray[Any]], None], advance: Callable[[int], None]
) -> NDArray[Any]:
    """Map an array from its own file, from the cache, or from a file without a name."""
    if stored.source_file is None:  # Nothing would tell when a copy is outdated, so none is kept.
        array = np.ndarray(stored.shape, stored.dtype, nameless_on_disk(stored.nbytes).view())
        fill(array)
        array.flags.writeable = False
        return array
    if stored.offset is None:
        from manyfit.data import cache

        segment, was_read = cache.converted(stored, fill)
    else:
        segment, was_read = Segment.of_file(stored.source_file.path), False
    if not was_read:
        _require_unchanged(stored)
        advance(stored.nbytes)
    return np.ndarray(stored.shape, stored.dtype, segment.view(), stored.offset or 0)


def _fill(stored: StoredArray, advance: Callable[[int], None], array: NDArray[Any]) -> None:
    if stored.nbytes:
        advance(0)
        stored.fill(array, advance)
    _require_unchanged(stored)


def _require_unchanged(stored: StoredArray) -> None:
    if stored.source_file is not None and not stored.source_file.is_current():
        raise Unreadable("it changed while it was read. Load it again once it is complete.")
