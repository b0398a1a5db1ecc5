"""What the scheduler wants done, each in one slot."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Cause(enum.Enum):
    WORKER_LOST = enum.auto()
    DEVICE_LOST = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    #: Out of memory, like several of its kind that had a device to themselves.
    HOPELESS = enum.auto()
    TIMED_OUT = enum.auto()
    #: The time of the whole run is up.
    OUT_OF_TIME = enum.auto()


@dataclass(frozen=True)
class Decision:
    slot: int


@dataclass(frozen=True)
class Start(Decision):
    """Start a worker in place of one that is gone."""

    #: The worker's part of the device's memory, if not the slot's own.
    room: int | None = None


@dataclass(frozen=True)
class Open(Decision):
    """Build the trial in the slot's worker: from its latest snapshot, if it has one."""

    trial: int
    attempt: int


@dataclass(frozen=True)
class Advance(Decision):
    """Train these trials in step, up to an epoch or, with None, to their end."""

    trials: tuple[int, ...]
    to_epoch: int | None


@dataclass(frozen=True)
class Close(Decision):
    """Forget the trial, which goes on elsewhere or later."""

    trial: int


@dataclass(frozen=True)
class Kill(Decision):
    """End the worker: it did not heed a `Stop`, its memory is needed, or its device has failed."""


@dataclass(frozen=True)
class Stop(Decision):
    """End the trial where it stands, even in the middle of an advance, and keep its model."""

    trial: int
    cause: Cause = Cause.TIMED_OUT


@dataclass(frozen=True)
class Postpone(Decision):
    """The trial waits again, and will be opened from its last checkpoint."""

    trial: int
    cause: Cause


@dataclass(frozen=True)
class Abandon(Decision):
    """The trial is given up, and will report nothing more. Its slot is -1 if it never had one."""

    trial: int
    cause: Cause
    #: The error of the event that has ended the trial, unless the cause is a time limit.
    error: BaseException | None = None
