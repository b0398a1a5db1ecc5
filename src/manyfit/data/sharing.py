"""`manyfit.share`, and the copying of an array into shared memory."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from manyfit.data.handles import Handle, handle_of
from manyfit.data.loading import load_dataset
from manyfit.data.segments import Segment
from manyfit.data.sliding_windows import Windows, windows_in

#: An array that is not contiguous is copied through a buffer of this size.
_PIECE_BYTES = 4 * 2**20


def share(array: ArrayLike) -> NDArray[Any]:
    """Return `array` in memory that workers read without a copy.

    The result is an ordinary `ndarray`. It and its views reach workers as small handles. The
    caller may write to it between calls; workers see it read-only. The memory is freed with its
    last view, so there is nothing to close. An array that is already shared, or mapped from a
    file, is returned as it is. Sliding windows stay windows, over one copy of their series, and
    are read-only. An open `h5py.Dataset` is read as `manyfit.load` reads it.

    Rebind the name, so that the original is freed: `x = manyfit.share(x)`.

    Raises:
        TypeError: `array` is not one dense array, holds Python objects, or has a mask.
        MemoryError: There is no room for the copy.
    """
    if isinstance(array, getattr(sys.modules.get("h5py"), "Dataset", ())):
        return load_dataset(array)
    _require_one_array(array)
    source = array if isinstance(array, np.memmap) else np.asarray(array)
    if source.dtype.hasobject:
        raise TypeError(
            f"An array of Python objects (dtype {source.dtype}) cannot be shared: it holds "
            "pointers into this process. Convert it with `.astype('float32')` or `.astype(str)`, "
            "or pass it as it is, and each task gets a copy."
        )
    if source.nbytes == 0 or handle_of(source) is not None:
        return source
    if windows := windows_in(source):
        return handle_over(copy_to_segment(windows.base, writable=True), windows).view()
    return copy_to_segment(source, writable=True).view()


def _require_one_array(value: object) -> None:
    """Refuse what `np.asarray` would make something else of, such as an array of a file's names."""
    if isinstance(value, str | os.PathLike):
        raise TypeError("`share` takes an array, not a path. Use `manyfit.load(path)`.")
    if isinstance(value, Mapping):
        raise TypeError(
            f"`share` takes one array, not a {type(value).__name__} of them. Share each on its "
            "own: `manyfit.share(data[name])`."
        )
    if hasattr(value, "tocsr"):
        raise TypeError(
            "A sparse matrix cannot be shared. Pass it as it is: its large parts are in memory "
            "once for all tasks. Or share `matrix.toarray()`."
        )
    if hasattr(value, "mask") and isinstance(value, np.ndarray):
        raise TypeError(
            "Sharing a masked array would drop its mask. Share `array.filled()`, or `array.data` "
            "and `array.mask` each on its own."
        )


def handle_over(base: Handle, windows: Windows) -> Handle:
    """Return the handle of sliding windows over a copy of their base."""
    offset, strides = windows.layout_over(base.strides)
    return Handle(base.segment, base.offset + offset, windows.shape, strides, base.dtype)


def copy_to_segment(array: NDArray[Any], *, writable: bool) -> Handle:
    segment = Segment.create(array.nbytes, (p.data for p in pieces(array)), writable=writable)
    fortran = _is_fortran(array)
    strides, step = [], array.itemsize
    for length in array.shape if fortran else reversed(array.shape):
        strides.append(step)
        step *= length
    return Handle(
        segment, 0, array.shape, tuple(strides if fortran else strides[::-1]), array.dtype
    )


def pieces(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """Yield the array's bytes in the order of its copy, a few megabytes at a time."""
    return _pieces_in_c_order(np.atleast_1d(array.T if _is_fortran(array) else array))


def _pieces_in_c_order(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    rows = _PIECE_BYTES // (array.nbytes // len(array))
    if rows == 0 and array.ndim > 1:
        for row in array:
            yield from _pieces_in_c_order(row)
        return
    rows = max(rows, 1)
    for start in range(0, len(array), rows):
        yield np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8)


def _is_fortran(array: NDArray[Any]) -> bool:
    return array.flags.f_contiguous and not array.flags.c_contiguous
