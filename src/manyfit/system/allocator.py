"""Has glibc keep the memory that is freed, for the next step of a training to use.

By default it maps each large buffer anew and unmaps it again. A step on the CPU then spends most of
its time in page faults.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
# Freed memory beyond this many bytes still goes back to the system.
_MOST_KEPT = 2**30
# Only the main arena can grow past 64 MiB, so all threads have to share it, and its lock.
_MOST_THREADS = 4


@contextlib.contextmanager
def keeping_freed_memory(threads: int) -> Iterator[None]:
    """Have glibc keep freed memory during the block, unless the user has tuned it.

    Enter the block before the process starts its threads.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if (
        libc is None
        or not hasattr(libc, "gnu_get_libc_version")
        or is_tuned
        or threads > _MOST_THREADS
    ):
        yield
        return
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
    try:
        yield
    finally:
        # The highest values that glibc would have adapted to, which it no longer does.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)
