"""Huge pages for shared memory, on Linux.

NumPy's own arrays get pages of 2 MiB, while shared memory gets pages of 4 KiB unless it asks, and
then takes five times as long to fill. Asking needs a mapping that begins on such a page's boundary,
which Python's `mmap` cannot give.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from typing import Any

_HUGE_PAGE = 2 * 2**20
#: A smaller mapping is quick to fill anyway.
_WORTH_IT = 8 * _HUGE_PAGE
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


def suit(size: int) -> bool:
    """Tell whether to use huge pages for so many bytes. NumPy's switch holds for these too."""
    is_possible = sys.maxsize > 2**32
    return is_possible and size >= _WORTH_IT and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0"


if sys.platform == "linux":

    class AlignedMapping:
        """A shared mapping that begins on a huge page's boundary. `np.asarray` gives its bytes."""

        def __init__(self, descriptor: int, offset: int, size: int, *, writable: bool) -> None:
            self._unmap: Any = None
            room = size + _HUGE_PAGE
            start = _map(None, room, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            self._unmap = functools.partial(libc().munmap, start, room)
            protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
            aligned, flags = start + -start % _HUGE_PAGE, mmap.MAP_SHARED | _MAP_FIXED
            self.address = _map(aligned, size, protection, flags, descriptor, offset)
            self.__array_interface__ = {
                "version": 3,
                "shape": (size,),
                "typestr": "|u1",
                "data": (self.address, not writable),
            }

        def __del__(self) -> None:
            if self._unmap is not None:
                self._unmap()

    def request(descriptor: int, offset: int, size: int) -> None:
        """Back a range of a new memfd with huge pages, if the kernel (6.1 and later) can."""
        size -= size % _HUGE_PAGE
        with contextlib.suppress(OSError):
            for page in range(offset, offset + size, _HUGE_PAGE):
                os.pwrite(descriptor, b"\0", page)  # The kernel passes over what is wholly empty.
            mapping = AlignedMapping(descriptor, offset, size, writable=True)
            libc().madvise(mapping.address, size, _MADV_COLLAPSE)


def _map(*arguments: int | None) -> int:
    address = int(libc().mmap(*arguments))
    if address == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return address


@functools.cache
def libc() -> Any:
    library: Any = ctypes.CDLL(None, use_errno=True)
    address_and_size, number = [ctypes.c_void_p, ctypes.c_size_t], ctypes.c_int
    library.mmap.argtypes = [*address_and_size, number, number, number, ctypes.c_int64]
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes = address_and_size
    library.madvise.argtypes = [*address_and_size, number]
    return library
