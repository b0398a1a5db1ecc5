"""What the scheduler is told. Trials and slots are numbers; a slot is a worker's place."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from manyfit.scheduler.hardware import Device


@dataclass(frozen=True)
class SlotReady:
    slot: int


@dataclass(frozen=True)
class SlotLost:
    """The slot's worker is gone, and its live trials with it."""

    slot: int
    error: BaseException | None = None


@dataclass(frozen=True)
class DeviceLost:
    """The slot's device has failed, for all of its slots."""

    slot: int
    error: BaseException | None = None


@dataclass(frozen=True)
class DeviceAdded:
    """A device has joined, and a worker is starting in each of its slots."""

    device: Device


@dataclass(frozen=True)
class CapacityRaised:
    """Each slot of a device with fixed shares now holds at least so many trials at once."""

    capacity: int


@dataclass(frozen=True)
class Added:
    """There are more trials. Those of equal kind should need the same memory."""

    kinds: Mapping[int, Hashable]
    #: Held trials do nothing until they are `Wanted`. Others train to their end.
    are_held: bool = False


@dataclass(frozen=True)
class Wanted:
    """Advance held trials, each to an epoch, which it may have reached; with None to its end."""

    goals: Mapping[int, int | None]


@dataclass(frozen=True)
class Outdated:
    """An idle held trial has to be built anew before it goes on."""

    trial: int


@dataclass(frozen=True)
class Recalled:
    """A trial that `waits` is to go on, from this epoch if it is still in its worker."""

    trial: int
    epoch: int


@dataclass(frozen=True)
class Tick:
    """Nothing but time has passed."""


@dataclass(frozen=True)
class Report:
    """What a worker says of a trial. Each opening of a trial is a new attempt."""

    trial: int
    attempt: int


@dataclass(frozen=True)
class Opened(Report):
    epoch: int
    #: Equal for trials that run one program on the same batches; None for one that trains alone.
    program: str | None
    #: The size of the group that it would like to train in.
    group_size: int = 1
    #: Whether it does nothing until it is `Recalled`. Meanwhile another may take its place.
    waits: bool = False


@dataclass(frozen=True)
class Paused(Report):
    """The trial reached the epoch that it was sent to, and has more to do."""

    epoch: int


@dataclass(frozen=True)
class Measured(Report):
    #: The most memory of its device that the trial has used so far.
    peak: int
    #: What its worker holds, and gives back only by exiting.
    held: int
    #: Steps in a second, or None for a trial that ended too soon to tell.
    speed: float | None
    #: The number of further such workers for which the host has the memory.
    host_room: float = math.inf


@dataclass(frozen=True)
class OutOfMemory(Report):
    """The trial cannot go on where it is, and its worker has let go of it."""

    error: BaseException | None = None


@dataclass(frozen=True)
class StickyError(Report):
    """The trial met a CUDA error that leaves its worker unusable. Another may have caused it."""

    error: BaseException | None = None


@dataclass(frozen=True)
class Ended(Report):
    """The trial finished or failed, and its worker has let go of it."""


_OfHardware = SlotReady | SlotLost | DeviceLost | DeviceAdded | CapacityRaised
Event = _OfHardware | Added | Wanted | Outdated | Recalled | Tick | Report
