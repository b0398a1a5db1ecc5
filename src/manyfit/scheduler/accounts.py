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
    #: The worker's memory limit or, if the worker is leaving, that of its successor.
    room: int | None = None
    #: The memory that its framework has taken, and gives back only by exiting.
    held: int = 0
    #: The memory that is reserved for each of its trials.
    leases: dict[int, int] = field(default_factory=dict)
    #: The leased trials that have not been opened yet.
    unadmitted: list[int] = field(default_factory=list)

    @property
    def claim(self) -> int:
        """The memory that the worker will hold once its leased trials run."""
        return max(0 if self.state is WorkerState.LEAVING else self.held, *self.leases.values(), 0)

    def suits(self, need: MemoryNeed) -> bool:
        return self.room == need.room and not (need.wants_new_worker and self.held)


@dataclass(eq=False)
class DeviceAccount:
    device: Device
    workers: list[WorkerAccount]
    #: None where the user has said how many workers share the device.
    concurrency: ConcurrencyLimit | None

    @property
    def busy(self) -> list[WorkerAccount]:
        return [worker for worker in self.workers if worker.leases]

    @property
    def free(self) -> int:
        """The memory that busy workers leave. Idle ones do not count: they can be dismissed."""
        return self.device.memory - sum(worker.claim for worker in self.busy)

    @property
    def idle(self) -> list[WorkerAccount]:
        return [w for w in self.workers if w.state is WorkerState.READY and not w.leases]

    @property
    def is_full(self) -> bool:
        return self.concurrency is not None and len(self.busy) >= self.concurrency.size

    @property
    def awaits_exits(self) -> bool:
        """Tell whether leaving workers still hold memory that has been promised to others."""
        leaving = sum(worker.held for worker in self.workers if worker.state is WorkerState.LEAVING)
        return leaving > 0 and leaving + sum(w.claim for w in self.workers) > self.device.memory
