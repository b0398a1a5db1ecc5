"""Locators: how a process opens a segment of another, with no link to pass a descriptor over.

Linux lets a user open the descriptors of their own processes, and Windows opens a mapping by its
unguessable name. Neither leaves anything to clean up. macOS has no such way.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from typing import NamedTuple

from manyfit.data.segments import Segment


class Locator(NamedTuple):
    """Leads to a segment on this host, for as long as its owner holds it."""

    id: str
    size: int
    #: The descriptor's path in `/proc`, and its device and inode. None where the id is enough.
    file: tuple[str, int, int] | None

    @classmethod
    def of(cls, segment: Segment) -> Locator:
        if segment.descriptor is None:
            return cls(segment.id, segment.size, None)
        path, status = f"/proc/{os.getpid()}/fd/{segment.descriptor}", os.fstat(segment.descriptor)
        return cls(segment.id, segment.size, (path, status.st_dev, status.st_ino))

    def open(self) -> Segment:
        """Return the segment, to read. Raise `OSError` if it is gone, or the system refuses."""
        with contextlib.suppress(KeyError):
            return Segment.named(self.id)
        descriptor = None if self.file is None else reopen(*self.file, os.O_RDONLY)
        return Segment.adopt(self.id, self.size, descriptor)


def reopen(path: str, device: int, inode: int, flags: int) -> int:
    """Return a new descriptor for a locator's `file`."""
    if sys.platform == "linux":
        # The number may stand for another file by now, and `O_PATH` does not yet open that.
        found = os.open(path, os.O_PATH)
        try:
            status = os.fstat(found)
            if (status.st_dev, status.st_ino) == (device, inode):
                return os.open(f"/proc/self/fd/{found}", flags)
        finally:
            os.close(found)
    raise OSError(errno.ENOENT, "The segment is not there", path)
