"""Cuts a sequence into consecutive stages of balanced size."""

from __future__ import annotations

import bisect
from collections.abc import Sequence


def balance(sizes: Sequence[int], count: int) -> list[int]:
    """Return the stage of each item, such that the largest stage is as small as it can be.

    No stage stays empty while there are items with a size for it. An item without a size goes with
    the one before.
    """

    def fits(capacity: int) -> bool:
        return max(_fill(sizes, capacity, count), default=0) < count

    capacities = range(max(sizes, default=0), sum(sizes) + 1)
    return _fill(sizes, capacities[bisect.bisect_left(capacities, True, key=fits)], count)


def _fill(sizes: Sequence[int], capacity: int, count: int) -> list[int]:
    """Return the stage of each item, if each stage in turn takes what fits its capacity."""
    stages: list[int] = []
    stage = load = 0
    waiting = sum(size > 0 for size in sizes)
    for size in sizes:
        if size and load and (load + size > capacity or waiting < count - stage):
            stage, load = stage + 1, 0
        load += size
        waiting -= size > 0
        stages.append(stage)
    return stages
