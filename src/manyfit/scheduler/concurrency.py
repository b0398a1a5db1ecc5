"""How many trials at once still make a device faster."""

from __future__ import annotations

from collections.abc import Hashable
from statistics import fmean

# Smaller changes in throughput are noise.
_NOTICEABLE = 1.05
# Trials that run nearly as fast as they would alone leave room for more.
_UNHINDERED = 0.9


class ConcurrencyLimit:
    """A limit that doubles for as long as the throughput rises, and steps back if that falls.

    The steps of two architectures cannot be compared. So a trial counts by its pace, which is its
    speed as a fraction of what its kind has alone, and the throughput is the sum of the paces.
    """

    def __init__(self, most: int) -> None:
        self.size, self._most = 1, most
        self._speeds_alone: dict[Hashable, float] = {}
        self._round: dict[int, tuple[Hashable, float | None]] = {}
        self._pace = 1.0
        #: The size and the throughput before a rise that has yet to prove itself.
        self._before: tuple[int, float] | None = None
        #: The kinds that a rise has made slower.
        self._slowed_kinds: set[Hashable] = set()

    def on_speed(self, slot: int, kind: Hashable, speed: float | None, *, room: float) -> bool:
        """Note a speed, or None for a trial too short to have one.

        Return whether the limit has grown, which it does by no more than `room`.
        """
        self._round[slot] = kind, speed
        if len(self._round) < self.size:
            return False
        kinds = {kind for kind, _ in self._round.values()}
        throughput = self.size * self._end_round()
        before, self._before = self._before, None
        if before and throughput * _NOTICEABLE < before[1]:
            self.size = before[0]
            self._slowed_kinds |= kinds
            return False
        has_risen = before is not None and throughput > before[1] * _NOTICEABLE
        has_slack = self._pace >= _UNHINDERED and not kinds <= self._slowed_kinds
        larger = int(min(2 * self.size, self.size + room, self._most))
        if larger == self.size or not (has_risen or has_slack):
            return False
        self._before, self.size = (self.size, throughput), larger
        return True

    def _end_round(self) -> float:
        speeds, alone = list(self._round.values()), self._speeds_alone
        self._round.clear()
        paces = [
            1.0 if speed is None else min(speed / alone[kind], 1.0)
            for kind, speed in speeds
            if speed is None or kind in alone
        ]
        self._pace = 1.0 if self.size == 1 else fmean(paces or [self._pace])
        for kind, speed in speeds:
            if speed is not None:  # A newcomer is taken to be slowed as its neighbours are.
                alone[kind] = max(alone.get(kind, speed / self._pace), speed)
        return self._pace
