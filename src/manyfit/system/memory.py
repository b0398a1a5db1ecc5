"""Memory that processes share, and how much memory is left.

Nothing here has a name in a file system, so the memory goes with the last process that holds
it, however that process ends, and the size of ``/dev/shm`` does not matter.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from manyfit.system import huge_pages

#: Per cgroup version: the controller's folder, the limit, the usage, and the statistics that count
#: file cache, which is part of the usage but is given up on demand.
_CGROUP_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_MFD_CLOEXEC = 1


class _DescriptorMemory:
    """Memory behind a file descriptor: a memfd on Linux, an unlinked file on macOS."""

    def __init__(self, name: str, size: int, descriptor: int | None) -> None:
        assert descriptor is not None
        self._size = size
        self._descriptor = descriptor
        self._is_on_disk = False
        self.descriptor: int | None = descriptor

    @classmethod
    def create(cls, name: str, size: int, file: IO[bytes] | None = None) -> _DescriptorMemory:
        """Create new memory or, with an empty `file`, memory that is that file's contents."""
        memory = cls(name, size, _nameless_file(name) if file is None else os.dup(file.fileno()))
        memory._is_on_disk = file is not None
        os.ftruncate(memory._descriptor, size)
        return memory

    @classmethod
    def of_file(cls, name: str, size: int, path: str) -> _DescriptorMemory:
        return cls(name, size, os.open(path, os.O_RDONLY))

    def write(self, offset: int, data: memoryview) -> None:
        # Where space runs out, a write fails with an error; a store into a mapping is a SIGBUS.
        while data:
            written = os.pwrite(self._descriptor, data, offset)  # type: ignore[attr-defined,unused-ignore]
            offset, data = offset + written, data[written:]

    def reserve(self, offset: int, size: int) -> None:
        """Get the pages of an unused range now, so that no later store into it is a SIGBUS."""
        if sys.platform == "linux" and huge_pages.suit(size) and not self._is_on_disk:
            huge_pages.request(self._descriptor, offset, size)
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._descriptor, offset, size)
                return
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        zeros = memoryview(bytes(min(size, 2**20)))
        for start in range(0, size, len(zeros)):
            self.write(offset + start, zeros[: size - start])

    def map(self, access: int) -> Any:
        """Map the memory, as an `mmap` or as an object that `np.asarray` makes bytes of."""
        if sys.platform == "linux" and huge_pages.suit(self._size) and access != mmap.ACCESS_COPY:
            writable = access == mmap.ACCESS_WRITE
            return huge_pages.AlignedMapping(self._descriptor, 0, self._size, writable=writable)
        return mmap.mmap(self._descriptor, self._size, access=access)

    def flush(self) -> None:
        if sys.platform != "linux":  # There, a mapping and its file are one.
            with mmap.mmap(self._descriptor, self._size) as mapping:
                mapping.flush()

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone when Python exits.
        close(self._descriptor)


class _NamedMemory:
    """A named mapping on Windows, which lasts while any process has it open."""

    descriptor: int | None = None

    def __init__(
        self, name: str, size: int, descriptor: int | None, first: mmap.mmap | None = None
    ) -> None:
        self._name = name
        self._size = size
        if first is None:
            _require_mapping(name)
            first = self.map(mmap.ACCESS_READ)
        self._first = first

    @classmethod
    def create(cls, name: str, size: int, file: IO[bytes] | None = None) -> _NamedMemory:
        descriptor = -1 if file is None else file.fileno()
        return cls(name, size, None, _named_mapping(descriptor, size, name, mmap.ACCESS_WRITE))

    @classmethod
    def of_file(cls, name: str, size: int, path: str) -> _NamedMemory:
        with open(path, "rb") as file:
            return cls(
                name, size, None, _named_mapping(file.fileno(), size, name, mmap.ACCESS_READ)
            )

    def write(self, offset: int, data: memoryview) -> None:
        self._first[offset : offset + len(data)] = data

    def reserve(self, offset: int, size: int) -> None:
        """Do nothing, since Windows set the room aside when it made the mapping."""

    def flush(self) -> None:
        self._first.flush()

    def map(self, access: int) -> mmap.mmap:
        return _named_mapping(-1, self._size, self._name, access)


if sys.platform == "win32":
    import _winapi

    Memory = _NamedMemory
else:
    Memory = _DescriptorMemory


def _nameless_file(name: str) -> int:
    if (descriptor := _memfd(name)) is not None:
        return descriptor
    # On macOS `shm_open` refuses copy-on-write mappings.
    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())


def _memfd(name: str) -> int | None:
    """Create a memfd through the C library, since conda's Python lacks `os.memfd_create`."""
    if sys.platform != "linux" or not hasattr(libc := huge_pages.libc(), "memfd_create"):
        return None
    descriptor = int(libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))
    if descriptor < 0 and ctypes.get_errno() == errno.EMFILE:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return descriptor if descriptor >= 0 else None  # A sandbox may forbid the call.


def _named_mapping(descriptor: int, size: int, name: str, access: int) -> mmap.mmap:
    options: dict[str, Any] = {"tagname": name, "access": access}
    return mmap.mmap(descriptor, size, **options)


def _require_mapping(name: str) -> None:
    """Raise if the mapping is gone, for `mmap` would make a new one, full of zeros."""
    if sys.platform == "win32":
        _winapi.CloseHandle(_winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name))


def still_maps(mapping: mmap.mmap, address: int, path: str) -> bool:
    """Tell whether `path` is the file that `mapping` shows: not deleted, and not replaced."""
    try:
        if os.stat(path).st_size != mapping.size():
            return False
    except OSError:
        return False
    end = address + -(-len(mapping) // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        return os.readlink(f"/proc/self/map_files/{address:x}-{end:x}") == os.path.realpath(path)
    except OSError:  # Only Linux tells. Windows lets nobody replace a mapped file.
        return True


def available_memory(*, with_swap: bool = True) -> tuple[int, str]:
    """Return how many more bytes this process can have, and what sets that bound, in words."""
    import psutil

    host = psutil.virtual_memory().available + (_free_swap() if with_swap else 0)
    return min([(host, "on this machine"), *_cgroup_headroom()])


def _free_swap() -> int:
    import psutil

    try:
        return int(psutil.swap_memory().free)
    except (OSError, RuntimeError):  # Windows with its performance counters turned off.
        return 0


def _cgroup_headroom() -> Iterator[tuple[int, str]]:
    """Yield the free bytes under each memory limit from this process's cgroup up to the root."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    groups = {
        name: line.split(":", 2)[2] for line in lines for name in line.split(":")[1].split(",")
    }
    for controller, limit_file, usage_file, cache_keys in (_CGROUP_V2, _CGROUP_V1):
        group = Path(groups.get(controller, "/").lstrip("/"))
        for level in (group, *group.parents):
            folder = Path("/sys/fs/cgroup", controller, level)
            limit = _number(folder / limit_file)
            if limit is not None:
                used = (_number(folder / usage_file) or 0) - _statistics(folder, cache_keys)
                where = f"under the container's limit of {format_bytes(limit)}"
                yield max(0, limit - max(0, used)), where


def _number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):  # No such file, or "max".
        return None


def _statistics(folder: Path, keys: tuple[str, ...]) -> int:
    try:
        rows = [line.split() for line in (folder / "memory.stat").read_text().splitlines()]
    except OSError:
        return 0
    return sum(int(row[1]) for row in rows if row and row[0] in keys)


def format_bytes(count: int) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
