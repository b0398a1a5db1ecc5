"""Divides a long range of bytes among threads, since one core is slower than memory."""

from __future__ import annotations

import os
from collections.abc import Callable

#: The size of a thread's range is a multiple of every page size and every number's size.
_RANGE_BYTES = 32 * 2**20
_THREADS = min(4, os.cpu_count() or 1)


def for_each_range(
    size: int,
    work: Callable[[int, int], object],
    report: Callable[[int], object] = lambda length: None,
) -> None:
    """Call `work(start, length)` in threads, and `report(length)` in this one as each ends."""

    def one(start: int) -> int:
        length = min(_RANGE_BYTES, size - start)
        work(start, length)
        return length

    if size <= _RANGE_BYTES:
        report(one(0))
        return
    from concurrent.futures import ThreadPoolExecutor

    threads = ThreadPoolExecutor(_THREADS, "manyfit-range")
    try:
        for length in threads.map(one, range(0, size, _RANGE_BYTES)):
            report(length)
    finally:
        threads.shutdown(cancel_futures=True)
