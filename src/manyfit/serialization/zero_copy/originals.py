"""Finds the shared memory behind an array that came from the caller."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data import Handle, Segment
from manyfit.data.segments import address_of

#: The copy of a smaller array is not worth a detour.
_LEAST_BYTES = 8 * 2**20
#: Arrays are compared in pieces, which keeps the temporary result small.
_PIECE_BYTES = 2**20

#: The bytes of each copy-on-write view, by their address and the snapshot that they show.
_snapshots: weakref.WeakValueDictionary[tuple[int, Segment], NDArray[np.uint8]] = (
    weakref.WeakValueDictionary()
)


def remember_snapshot(view: NDArray[Any], segment: Segment) -> None:
    """Note that `view` is a `private_view` into `segment`."""
    data: Any = view.base
    _snapshots[address_of(data), segment] = data


def is_from_caller(value: object) -> bool:
    """Return whether `value` is a large view of a shared array, a memory map or a snapshot."""
    return type(value) is np.ndarray and value.nbytes >= _LEAST_BYTES and _find(value) is not None


def original_of(value: object) -> Handle | None:
    """Return where a large array's values lie in memory that no task can write to, if they do.

    A task's view of a snapshot is writable. TensorFlow gets the snapshot itself, if the two still
    agree, so a later write reaches TensorFlow no more than it would reach a copy.
    """
    if type(value) is not np.ndarray or value.nbytes < _LEAST_BYTES:
        return None
    found = _find(value)
    if found is None:
        return None
    segment, offset, private = found
    handle = Handle(segment, offset, value.shape, value.strides, value.dtype)
    if private is None:
        return handle
    span = slice(*handle.extent())
    return handle if _agree(private[span], segment.view()[span]) else None


def _find(array: NDArray[Any]) -> tuple[Segment, int, NDArray[np.uint8] | None] | None:
    address = address_of(array)
    for (start, segment), private in list(_snapshots.items()):
        if 0 <= address - start < segment.size:
            return segment, address - start, private
    place = Segment.holding(address)
    # What a task has shared itself, it can write to.
    return None if place is None or place[0].made_here else (*place, None)


def _agree(ours: NDArray[np.uint8], theirs: NDArray[np.uint8]) -> bool:
    pieces = (slice(start, start + _PIECE_BYTES) for start in range(0, len(ours), _PIECE_BYTES))
    return all(np.array_equal(ours[piece], theirs[piece]) for piece in pieces)
