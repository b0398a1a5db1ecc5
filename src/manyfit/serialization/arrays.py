"""How a NumPy array travels: as a handle, as a snapshot or by value."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data import Handle, Segment, freeze, handle_of, is_foreign_shared, shared_copy_of
from manyfit.serialization.reducing import PicklingContext

#: Set while a payload is opened for code that promises not to write to its arrays.
reading_only: ContextVar[bool] = ContextVar("reading_only", default=False)


def reduce_array(pickler: PicklingContext, array: NDArray[Any]) -> Any:
    transfer = pickler.transfer
    handle = handle_of(array) if transfer.carries_segments else None
    # Memory that a worker made would be gone on Windows before its caller could open it.
    if handle is not None and (transfer.outbound or not handle.segment.made_here):
        return _open_view, _handle_arguments(pickler, handle)
    if transfer.outbound and transfer.carries_segments:
        # Under a fork, writes to such memory reach the caller. Refuse them rather than lose them.
        is_read_only = array.base is not None and is_foreign_shared(array)
        if id(array) not in transfer.snapshots:
            transfer.snapshots[id(array)] = (array, shared_copy_of(array))
        handle = transfer.snapshots[id(array)][1]
        if handle is not None:
            return _open_view if is_read_only else _open_snapshot, _handle_arguments(
                pickler, handle
            )
        if is_read_only:
            return freeze, (np.array(array),)
    plain = np.asarray(array)
    # Protocol 5 saves a copy, but would keep a read-only array read-only.
    return plain.__reduce_ex__(5 if plain.flags.writeable else 4)


def _handle_arguments(pickler: PicklingContext, handle: Handle) -> tuple[Any, ...]:
    """Return the arguments that open `handle` in the receiver, and send its segment along."""
    pickler.segments[handle.segment.id] = handle.segment
    handle.segment.stamp(*handle.extent())
    return (handle.segment.id, *handle[1:])


def _open_view(segment: str, *layout: Any) -> NDArray[Any]:
    handle = Handle(Segment.named(segment), *layout)
    if not handle.segment.made_here:  # Else this is the caller, whose libraries are left alone.
        from manyfit.serialization import zero_copy

        zero_copy.install()
    return handle.view()


def _open_snapshot(segment: str, *layout: Any) -> NDArray[Any]:
    if reading_only.get():
        return _open_view(segment, *layout)
    handle = Handle(Segment.named(segment), *layout)
    array = handle.private_view()
    if not handle.segment.made_here:
        from manyfit.serialization import zero_copy

        zero_copy.install()
        zero_copy.remember_snapshot(array, handle.segment)
    return array
