"""Segments: the pieces of shared memory that arrays live in.

Ownership is by reference alone. An array holds its `_Mapping`, which holds its `Segment`, which
holds the operating system's object; when the last array goes, so does the memory.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from manyfit.data.threaded_ranges import for_each_range
from manyfit.system import huge_pages
from manyfit.system.memory import Memory, available_memory, format_bytes

#: Below this, asking how much memory is free takes longer than filling it.
WORTH_CHECKING = 16 * 2**20
#: TensorFlow aborts the process on a zero-copy tensor that starts at no multiple of this.
ALIGNMENT = 64
#: The unit in which a segment goes to another host.
BLOCK = 2**20
#: Each segment takes a file descriptor, of which macOS allows 256. Past this many, an array that
#: can do without a segment gets one only if it has `HUGE_BYTES`.
MANY_SEGMENTS = 48
HUGE_BYTES = 64 * 2**20
_NO_ROOM = (errno.ENOMEM, errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
_NO_ROOM_ON_WINDOWS = (8, 112, 1450, 1455)

_segments: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_stamps = itertools.count(1)


class Segment:
    """One memory object of the operating system. A process has one `Segment` for each id."""

    def __init__(self, id: str, size: int, memory: Memory, *, made_here: bool) -> None:
        self.id = id
        self.size = size
        self.made_here = made_here
        #: False for a shared copy, which is never written again.
        self.may_change = True
        #: For each `BLOCK`, a number that changes when an array in it is serialized; 0 until then.
        self.stamps = np.full(-(-size // BLOCK), 0 if made_here else -1, np.int64)
        self._memory = memory
        self._writable = False
        self._mapping: NDArray[np.uint8] | None = None
        self._address = 0
        with _lock:
            _segments[id] = self

    @property
    def descriptor(self) -> int | None:
        """The descriptor to pass to another process. It is None on Windows, where the id does."""
        return self._memory.descriptor

    @classmethod
    def create(cls, size: int, contents: Iterable[memoryview], *, writable: bool) -> Segment:
        """Create a segment that holds `contents`. `writable` applies to this process only."""
        if size >= WORTH_CHECKING:
            # The system grants any size, and kills the process when the pages are not there.
            free, where = available_memory()
            if size > free:
                raise _short_of_memory(size, f"only {format_bytes(free)} is free {where}")
        id = _new_id()
        with _refusal_explained(size):
            memory = Memory.create(id, size)
            offset = 0
            for piece in contents:
                memory.write(offset, piece)
                offset += len(piece)
        segment = cls(id, size, memory, made_here=True)
        segment._writable = segment.may_change = writable
        return segment

    @classmethod
    def of_zeros(cls, size: int, file: IO[bytes] | None = None) -> Segment:
        """Create a writable segment with all its pages reserved, in memory or in an empty `file`.

        The caller has seen to it that there is room.
        """
        id = _new_id()
        with _refusal_explained(size):
            memory = Memory.create(id, size, file)
            for_each_range(size, memory.reserve)
        segment = cls(id, size, memory, made_here=True)
        segment._writable = True
        return segment

    @classmethod
    def for_writing(cls, size: int, file: IO[bytes] | None = None) -> Segment:
        """Create a segment, in memory or in an empty `file`, that takes room as it is written."""
        id = _new_id()
        with _refusal_explained(size):
            return cls(id, size, Memory.create(id, size, file), made_here=True)

    @classmethod
    def of_file(cls, path: str) -> Segment:
        """Create a read-only segment that shows a whole file."""
        id, size = _new_id(), os.path.getsize(path)
        return cls(id, size, Memory.of_file(id, size, path), made_here=True)

    @classmethod
    def replica(cls, id: str, size: int, file: IO[bytes] | None = None) -> Segment:
        """Create this host's copy of a remote segment. Only what `write` is given takes room."""
        with _refusal_explained(size):
            return cls(id, size, Memory.create(id, size, file), made_here=False)

    @classmethod
    def adopt(cls, id: str, size: int, descriptor: int | None) -> Segment:
        """Return the segment that another process sent, and take ownership of `descriptor`."""
        with _lock:
            known = _segments.get(id)
            if known is None:
                return cls(id, size, Memory(id, size, descriptor), made_here=False)
        if descriptor is not None:
            os.close(descriptor)
        return known

    @staticmethod
    def named(id: str) -> Segment:
        """Return the segment with this id, which something in this process must be holding."""
        return _segments[id]

    @staticmethod
    def count() -> int:
        """Count the segments that this process holds."""
        return len(_segments)

    @staticmethod
    def holding(address: int) -> tuple[Segment, int] | None:
        """Return the segment whose `view()` holds this address, and the address's offset in it."""
        for reference in _segments.valuerefs():
            segment = reference()
            if segment and segment._address and 0 <= address - segment._address < segment.size:
                return segment, address - segment._address
        return None

    def view(self) -> NDArray[np.uint8]:
        """Return the bytes that every process sees."""
        with _lock:
            if self._mapping is None:
                access = mmap.ACCESS_WRITE if self._writable else mmap.ACCESS_READ
                self._mapping = self._map(access)
                self._address = address_of(self._mapping)
        return np.asarray(_Mapping(self, self._mapping))

    def peek(self) -> NDArray[np.uint8]:
        """Return the bytes read-only, in a mapping that ends as soon as they are dropped."""
        return np.asarray(_Mapping(self, self._map(mmap.ACCESS_READ)))

    def writable_view(self) -> NDArray[np.uint8]:
        """Return the bytes writable in any process, in a mapping that ends with them."""
        return np.asarray(_Mapping(self, self._map(mmap.ACCESS_WRITE)))

    def private_view(self) -> NDArray[np.uint8]:
        """Return the bytes copy-on-write, so that no write to them reaches anybody else."""
        try:
            mapping = self._map(mmap.ACCESS_COPY)
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise
            raise MemoryError(
                f"A task's own view of a {format_bytes(self.size)} array was refused "
                f"({error.strerror}): this system reserves that much for each task that might "
                "write to it. Pass `manyfit.share(array)`, which is read-only and reserves nothing."
            ) from None
        return np.asarray(_Mapping(self, mapping))

    def write(self, offset: int, data: memoryview) -> None:
        with _refusal_explained(self.size):
            self._memory.write(offset, data)

    def prefer_huge_pages(self, size: int) -> None:
        """Ask for pages that are quick to fill and to map, for the start of a new segment."""
        if sys.platform == "linux" and self.descriptor is not None and huge_pages.suit(size):
            huge_pages.request(self.descriptor, 0, size)

    def stamp(self, start: int, stop: int) -> None:
        """Note that these bytes are on their way to a worker, which may be on another host."""
        self.stamps[start // BLOCK : -(-stop // BLOCK)] = next(_stamps)

    def flush(self) -> None:
        """Hand what was written to a segment in a file over to that file, for `os.fsync`."""
        self._memory.flush()

    def _map(self, access: int) -> NDArray[np.uint8]:
        with _limit_of_files_explained():
            mapping = self._memory.map(access)
        if isinstance(mapping, mmap.mmap):
            return np.frombuffer(mapping, np.uint8)
        return np.asarray(mapping)

    def __repr__(self) -> str:
        return f"<Segment {self.id} of {format_bytes(self.size)}>"


class _Mapping:
    """The `base` of every array in a segment."""

    def __init__(self, segment: Segment, data: NDArray[np.uint8]) -> None:
        self._held = (segment, data)
        self.__array_interface__ = data.__array_interface__


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _new_id() -> str:
    # On Windows the name is all that it takes to open a mapping, so it must be unguessable.
    return f"manyfit-{os.urandom(16).hex()}"


@contextlib.contextmanager
def _refusal_explained(size: int) -> Iterator[None]:
    try:
        with _limit_of_files_explained():
            yield
    except OSError as error:
        if error.errno in _NO_ROOM or getattr(error, "winerror", None) in _NO_ROOM_ON_WINDOWS:
            raise _short_of_memory(size, f"the system refused it ({error.strerror})") from error
        raise


@contextlib.contextmanager
def _limit_of_files_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise OSError(
            errno.EMFILE,
            f"Too many open files. This process holds {Segment.count()} shared arrays, and each "
            "takes up to two. Share fewer and larger ones, whose views take none, or raise the "
            "limit with `ulimit -n`",
        ) from None


def _short_of_memory(size: int, reason: str) -> MemoryError:
    return MemoryError(
        f"Sharing this array needs {format_bytes(size)} of memory, but {reason}. "
        "Use a smaller dtype, raise the limit, or keep the array on disk: "
        "`np.load(path, mmap_mode='r')` reaches workers without a copy."
    )
