"""The trials that wait for a worker."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Hashable, Mapping, Sequence

# Looking no further keeps a decision's cost the same, however many trials wait.
_MOST_CANDIDATES = 32


class Waiting:
    """The queue of trials. Those of one kind need the same, so only the first is a candidate."""

    def __init__(self, kinds: Mapping[int, Hashable], patience: int) -> None:
        self._kinds, self._most_skips = kinds, patience
        self._new: dict[Hashable, deque[int]] = {}
        self._positions: dict[int, int] = {}
        self._returned: list[int] = []
        self._times_skipped = self._count = 0
        self._candidates: list[int] | None = None

    def __len__(self) -> int:
        return self._count

    @property
    def candidates(self) -> list[int]:
        """The trials to choose from: interrupted ones, then the others in order of arrival."""
        if self._candidates is None:
            firsts = (queue[0] for queue in itertools.islice(self._new.values(), _MOST_CANDIDATES))
            self._candidates = self._returned[:_MOST_CANDIDATES] + sorted(
                firsts, key=self._positions.__getitem__
            )
        return self._candidates

    @property
    def overdue(self) -> int | None:
        """The first candidate, once it has been skipped too often."""
        return self.candidates[0] if self._times_skipped >= self._most_skips else None

    def of_kind(self, kind: Hashable) -> Sequence[int]:
        """Return a live view of the trials of one kind that have not been put back, in order."""
        return self._new.get(kind, ())

    def add(self, trial: int) -> None:
        self._positions.setdefault(trial, len(self._positions))
        self._new.setdefault(self._kinds[trial], deque()).append(trial)
        self._candidates, self._count = None, self._count + 1

    def take(self, trial: int) -> bool:
        """Remove a candidate, and return whether one with other needs may have come into view."""
        self._times_skipped = 0 if trial == self.candidates[0] else self._times_skipped + 1
        self._candidates, self._count = None, self._count - 1
        if trial in self._returned:
            self._returned.remove(trial)
            return len(self._returned) >= _MOST_CANDIDATES
        queue = self._new[self._kinds[trial]]
        queue.popleft()
        if not queue:
            del self._new[self._kinds[trial]]
        return not queue

    def put_back(self, trial: int) -> None:
        self._returned.append(trial)
        self._candidates, self._count = None, self._count + 1
