"""The scheduler's account of one device: its workers, and the memory that each has or is due."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from manyfit.scheduler.concurrency import ConcurrencyLimit
from manyfit.scheduler.hardware import Device
from manyfit.scheduler.memory_needs import MemoryNeed


class WorkerState(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    LEAVING = enum.auto()


@dataclass(eq=False)
class WorkerAccount:
    slot: int
    state: WorkerState = WorkerState.STARTING
    #: The limit that it has or, if it is leaving, that its successor gets.
    room: int | None = None
    held: int = 0
    #: What is kept for each of its trials.
    leases: dict[int, int] = field(default_factory=dict)
    unadmitted: list[int] = field(default_factory=list)

    @property
    def claim(self) -> int:
        """What it will hold."""
        return max(0 if self.state is WorkerState.LEAVING else self.held, *self.leases.values(), 0)

    def suits(self, need: MemoryNeed) -> bool:
        return self.room == need.room and not (need.wants_new_worker and self.held)


@dataclass(eq=False)
class DeviceAccount:
    device: Device
    workers: list[WorkerAccount]
    #: None where the user has said how many share the device.
    crowd: ConcurrencyLimit | None

    @property
    def busy(self) -> list[WorkerAccount]:
        return [worker for worker in self.workers if worker.leases]

    @property
    def free(self) -> int:
        """With what idle workers hold, since those can be dismissed."""
        return self.device.memory - sum(worker.claim for worker in self.busy)

    @property
    def idle(self) -> list[WorkerAccount]:
        return [w for w in self.workers if w.state is WorkerState.READY and not w.leases]

    @property
    def is_crowded(self) -> bool:
        return self.crowd is not None and len(self.busy) >= self.crowd.size

    @property
    def awaits_exits(self) -> bool:
        """Whether workers that are leaving still hold memory that has been promised to others."""
        leaving = sum(worker.held for worker in self.workers if worker.state is WorkerState.LEAVING)
        return leaving > 0 and leaving + sum(w.claim for w in self.workers) > self.device.memory
