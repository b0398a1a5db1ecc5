"""What the scheduler knows of one trial.

    PARKED <----------------+            (not due for now: its place goes to one that is)
       |                    |
    WAITING -> OPENING -> PAUSED <-> ADVANCING

A live trial can end in any phase. An ended one is forgotten, so its late reports are stale. One
that runs out of memory, or loses its worker or its device, waits again.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from manyfit.scheduler.decisions import Cause


class Phase(enum.Enum):
    PARKED = enum.auto()
    WAITING = enum.auto()
    OPENING = enum.auto()
    PAUSED = enum.auto()
    ADVANCING = enum.auto()


@dataclass(eq=False)
class TrialStatus:
    id: int
    #: The seconds of its `timeout` that remain. They pass only while it is live and due.
    time_left: float
    phase: Phase = Phase.PARKED
    slot: int = -1
    attempt: int = 0
    epoch: int = 0
    program: str | None = None
    #: Whether it has yet to be advanced to its `goal`, which with None is its end.
    is_due: bool = False
    goal: int | None = None
    #: When to stop it; once it is `stopped_for` something, when to kill its worker.
    deadline: float = math.inf
    stopped_for: Cause | None = None
    #: The number of workers that died, or met a sticky error, while they worked on it alone.
    deaths: int = 0
    #: Set when a worker dies with it in a group. Apart, the members show whose fault that is.
    trains_alone: bool = False

    @property
    def is_resident(self) -> bool:
        return self.phase not in (Phase.PARKED, Phase.WAITING)

    @property
    def is_idle(self) -> bool:
        return self.phase is Phase.PAUSED and not self.is_due and self.stopped_for is None

    def is_in_step_with(self, other: TrialStatus) -> bool:
        if self is other:
            return True
        if self.program is None or self.trains_alone or other.trains_alone:
            return False
        return (self.program, self.epoch, self.goal) == (other.program, other.epoch, other.goal)
