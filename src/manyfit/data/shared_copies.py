"""Shared copies, by which a large plain array reaches many tasks for the price of one copy.

A shared copy is never written again. Nothing tells us that the caller changed an array in place, so
an earlier copy is used again only if every byte still agrees.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data.handles import Handle
from manyfit.data.segments import HUGE_BYTES, MANY_SEGMENTS, Segment, address_of
from manyfit.data.sharing import copy_to_segment, handle_over, pieces
from manyfit.data.sliding_windows import windows_in

#: A smaller array is sent as fast as it is mapped.
LARGE = 2**20
#: How many copies outlive their tasks, in case the next call passes the same arrays.
_SPARES = 4

_copies: weakref.WeakValueDictionary[Hashable, Segment] = weakref.WeakValueDictionary()
_strides: weakref.WeakKeyDictionary[Segment, tuple[int, ...]] = weakref.WeakKeyDictionary()
_spares: dict[Hashable, tuple[Segment, weakref.ref[Any]]] = {}
_lock = threading.RLock()


def shared_copy_of(array: NDArray[Any]) -> Handle | None:
    """Return a shared copy of the array as it is now, or None if it had better travel by value.

    Of sliding windows only the base is copied. They count as large as they would be by value.
    """
    if array.nbytes < LARGE or array.dtype.hasobject:
        return None
    windows = windows_in(array)
    if windows is None:
        return _current_copy(array, like=array)
    base = _current_copy(windows.base, like=array)
    return None if base is None else handle_over(base, windows)


def _current_copy(array: NDArray[Any], *, like: NDArray[Any]) -> Handle | None:
    """Return a current copy of `array`. `like` is the caller's array, which else would travel."""
    key = (address_of(array), array.shape, array.strides, array.dtype)
    with _lock:
        segment = _copies.get(key)
        if segment is None or not _is_current(segment, array):
            if len(_strides) >= MANY_SEGMENTS and like.nbytes < HUGE_BYTES:
                return None
            del segment
            _spares.pop(key, None)
            handle = _copy(array)
            segment = _copies[key] = handle.segment
            _strides[segment] = handle.strides
        _keep_spare(key, segment, like)
        return Handle(segment, 0, array.shape, _strides[segment], array.dtype)


def release_shared_copies() -> None:
    """Release the shared copies that no task needs any more."""
    _spares.clear()


def _copy(array: NDArray[Any]) -> Handle:
    try:
        return copy_to_segment(array, writable=False)
    except MemoryError:
        if not _spares:
            raise
    release_shared_copies()
    return copy_to_segment(array, writable=False)


def _is_current(segment: Segment, array: NDArray[Any]) -> bool:
    """Tell whether the copy has the array's bits. As numbers, NaN != NaN and -0.0 == 0.0."""
    earlier, offset = segment.peek(), 0
    for piece in pieces(array):
        word = np.uint64 if len(piece) % 8 == 0 else np.uint8
        if not np.array_equal(piece.view(word), earlier[offset : offset + len(piece)].view(word)):
            return False
        offset += len(piece)
    return True


def _keep_spare(key: Hashable, segment: Segment, array: NDArray[Any]) -> None:
    owner = array.base if isinstance(array.base, np.ndarray) else array
    _spares.pop(key, None)
    _spares[key] = (segment, weakref.ref(owner, lambda _: _spares.pop(key, None)))
    for oldest in list(_spares)[:-_SPARES]:
        _spares.pop(oldest, None)
