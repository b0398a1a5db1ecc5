"""Counts what costs a GPU its time, such as uploads and compilations, for `doctor --benchmark`."""

import os
from collections import Counter

PROCESS = "process"

#: How often each thing has happened in this process.
counts: Counter[str] = Counter()


def so_far(model: object) -> dict[str, int]:
    """Return the counts and the id of this process, as a trial's `after`."""
    return {PROCESS: os.getpid(), **counts}
