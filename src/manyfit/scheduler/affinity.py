"""The workers that have had a kind of trial, and so need not compile it again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set


class Affinity:
    """Leaves a trial to the workers that have had its kind, while the others have work to do."""

    def __init__(self, kinds: Mapping[int, Hashable]) -> None:
        self._kinds = kinds
        self._slots: dict[Hashable, set[int]] = {}
        self._exempt: set[int] = set()

    def of(self, trial: int) -> Set[int]:
        """Return the slots whose workers have had the trial's kind."""
        slots = None if trial in self._exempt else self._slots.get(self._kinds[trial])
        return slots or frozenset()

    def add(self, trial: int, slot: int) -> None:
        self._slots.setdefault(self._kinds[trial], set()).add(slot)

    def exempt(self, trial: int) -> None:
        """Let an interrupted trial go on wherever there is room first."""
        self._exempt.add(trial)

    def forget(self, slot: int) -> None:
        """Forget what a slot's worker has had, since that worker is gone."""
        for slots in self._slots.values():
            slots.discard(slot)
