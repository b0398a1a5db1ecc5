"""A board on which the processes of one host leave segments for each other to find and fill.

It takes no lock and has no name, so a process that dies holds nobody up and leaves nothing behind.
Only Linux has a way to it. Elsewhere, and on another host, each process keeps its own segments.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from manyfit.data.locators import Locator, reopen
from manyfit.data.segments import ALIGNMENT, Segment

#: The bytes at the start of a posted segment that hold its id, since inodes are used again.
HEADER = ALIGNMENT


class Board(NamedTuple):
    """A list of keys and segments, to which each process appends."""

    locator: Locator

    @classmethod
    @contextlib.contextmanager
    def put_up(cls) -> Iterator[Board | None]:
        """Yield a board that lasts as long as the block, or None if the system has no way to it."""
        segment = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError, MemoryError):
                segment = _signed(Segment.for_writing(HEADER))
        yield cls(Locator.of(segment)) if segment else None

    def find(self, key: str) -> Segment | None:
        """Return the first segment of this key that some process still holds."""
        with contextlib.suppress(OSError), open(_open(self.locator, os.O_RDONLY), "rb") as file:
            for line in file.read()[HEADER:].split(b"\n")[:-1]:
                with contextlib.suppress(OSError, ValueError):
                    posted, id, size, place = json.loads(line)
                    if posted == key:
                        return Segment.adopt(id, size, _open(Locator(id, size, place), os.O_RDWR))
        return None

    def post(self, key: str, segment: Segment) -> None:
        """Offer a segment for as long as this process holds it. This overwrites its `HEADER`."""
        with contextlib.suppress(OSError, MemoryError):
            line = json.dumps([key, *Locator.of(_signed(segment))]) + "\n"
            with open(_open(self.locator, os.O_RDWR | os.O_APPEND), "ab", buffering=0) as file:
                file.write(line.encode())


def _signed(segment: Segment) -> Segment:
    segment.write(0, memoryview(segment.id.encode()))
    return segment


def _open(locator: Locator, flags: int) -> int:
    assert locator.file is not None
    descriptor, signature = reopen(*locator.file, flags), locator.id.encode()
    if sys.platform == "linux" and os.pread(descriptor, len(signature), 0) == signature:
        return descriptor
    os.close(descriptor)
    raise FileNotFoundError(locator.id)
