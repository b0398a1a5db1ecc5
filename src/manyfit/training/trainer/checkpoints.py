"""Decides when a trial that goes on training sends a snapshot, from which a retry can start."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

#: To have a checkpoint every so many seconds, a trial spends up to this larger share of its time.
_INTERVAL, _LARGEST_SHARE = 2.0, 0.05


class CheckpointSchedule:
    """Asks for a checkpoint after each epoch, or less often if they would take over `share`."""

    def __init__(self, share: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._share, self._clock, self._due = share, clock, 0.0

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due

    @contextlib.contextmanager
    def taking(self, group_size: int = 1) -> Iterator[None]:
        """Surround the taking of a checkpoint, whose cost decides when the next is due.

        In a group each trial waits for the checkpoints of all.
        """
        began = self._clock()
        yield
        cost = (self._clock() - began) * group_size
        self._due = began + min(cost / self._share, max(_INTERVAL, cost / _LARGEST_SHARE))
