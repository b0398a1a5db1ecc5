"""Which waiting trial gets which worker, within its device's memory.

A framework keeps the GPU memory that it has taken until its process exits, and takes a limit only
when it starts. So making room means replacing workers, and a trial is placed in two steps. It is
*leased* a worker as soon as the trials of a device leave enough for it. It is *admitted* when the
processes that were in its way are gone.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from manyfit.scheduler.accounts import DeviceAccount, WorkerAccount, WorkerState
from manyfit.scheduler.affinity import Affinity
from manyfit.scheduler.concurrency import ConcurrencyLimit
from manyfit.scheduler.decisions import Cause
from manyfit.scheduler.events import Measured
from manyfit.scheduler.hardware import Device
from manyfit.scheduler.memory_needs import MemoryNeed, MemoryNeeds
from manyfit.scheduler.waiting import Waiting

# A warm worker spares a trial its start. That is worth this much of a device, held for nothing.
_WASTE = 1 / 16
# How often the first trial in line is passed over, for each slot, before a device is kept for it.
_PATIENCE = 2


@dataclass(frozen=True)
class Admit:
    slot: int
    trial: int


@dataclass(frozen=True)
class Dismiss:
    slot: int


class Packer:
    """Tell it what has happened, and then ask it to `place`."""

    def __init__(self, devices: Sequence[Device], capacity: int) -> None:
        self._capacity = capacity
        self._kinds: dict[int, Hashable] = {}
        self._workers: dict[int, WorkerAccount] = {}
        self._bins: dict[int, DeviceAccount] = {}
        for device in devices:
            self._add_bin(device)
        self._needs = MemoryNeeds(devices)
        self._waiting = Waiting(self._kinds, _PATIENCE * len(self._workers))
        self._homes = Affinity(self._kinds)
        self._destinations: dict[int, int] = {}
        #: The device that takes no other trial until the overdue one has found a place.
        self._kept: DeviceAccount | None = None
        # Dicts for their order. A hungry device has a worker to spare, but nothing that fits.
        self._changed: dict[DeviceAccount, None] = {}
        self._hungry: dict[DeviceAccount, None] = {}

    @property
    def has_devices(self) -> bool:
        return bool(self._bins)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting.candidates)

    def is_usable(self, slot: int) -> bool:
        return slot in self._bins

    def hold(self, capacity: int) -> None:
        """From now on a worker with a fixed share holds at least so many trials at once."""
        self._capacity = max(self._capacity, capacity)
        self._changed |= dict.fromkeys(self._bins.values())

    def on_device_added(self, device: Device) -> None:
        """A worker is starting in each of its slots."""
        self._add_bin(device)
        self._needs.fit_to(bin.device for bin in self._bins.values())

    def on_added(self, trial: int, kind: Hashable) -> None:
        self._kinds[trial] = kind
        self._needs.add(trial, kind)

    def line_up(self, trial: int) -> None:
        self._waiting.add(trial)
        self._changed |= self._hungry

    def on_ready(self, slot: int) -> None:
        self._workers[slot].state = WorkerState.READY
        self._changed[self._bins[slot]] = None

    def on_leaving(self, slot: int) -> None:
        worker = self._workers[slot]
        worker.state, worker.room = WorkerState.LEAVING, None

    def on_gone(self, slot: int) -> int | None:
        """The room to start its successor with."""
        worker = self._workers[slot]
        worker.state, worker.held = WorkerState.STARTING, 0
        self._homes.forget(slot)
        self._changed[self._bins[slot]] = None
        return worker.room

    def on_device_lost(self, slot: int) -> tuple[int, ...]:
        """Its slots. Their admitted trials are the caller's to `put_back`."""
        bin = self._bins[slot]
        for worker in bin.workers:
            del self._bins[worker.slot]
            self._homes.forget(worker.slot)
            for trial in worker.unadmitted:
                self.put_back(trial)
        self._changed.pop(bin, None)
        self._hungry.pop(bin, None)
        self._kept = None
        self._needs.fit_to(other.device for other in self._bins.values())
        self._changed |= self._hungry
        return bin.device.slots

    def part_of_those_like(self, trial: int) -> int:
        if not (line := self._waiting.of_kind(self._kinds[trial])):
            return 0
        takers = sum(b.crowd.size if b.crowd else len(b.workers) for b in set(self._bins.values()))
        return len(line) // takers

    def find_company(self, slot: int, trial: int, size: int) -> None:
        """Lease more of its kind to a lone trial's worker, for a group of at most `size`.

        It takes no more than its part of those that wait. So groups shrink towards the end of a
        run, and the workers end together.
        """
        bin, worker, kind = self._bins[slot], self._workers[slot], self._kinds[trial]
        if (
            size == 1
            or worker.state is not WorkerState.READY
            or len(worker.leases) > 1
            or bin is self._kept
        ):
            return
        line = self._waiting.of_kind(kind)
        for _ in range(min(size - 1, self.part_of_those_like(trial))):
            other = line[0]
            need = self._needs.on(bin.device, other)
            if need is None or not worker.suits(need) or other in self._destinations:
                break
            worker.leases[other] = worker.leases[trial]
            worker.unadmitted.append(other)
            self._waiting.take(other)
            self._changed |= {bin: None} | self._hungry

    def on_measured(self, slot: int, report: Measured) -> None:
        bin, worker, trial = self._bins[slot], self._workers[slot], report.trial
        if bin.crowd is None:
            return
        before = worker.claim
        worker.held = max(report.held, 1)
        worker.leases[trial] = self._needs.after_measuring(trial, report.peak)
        if self._needs.learn_peak(trial, report.peak):
            self._changed |= self._hungry
        has_grown = bin.is_crowded and bin.crowd.see(
            slot, self._kinds[trial], report.speed, room=report.host_room
        )
        if has_grown or worker.claim != before:
            self._changed[bin] = None

    def on_ended(self, slot: int, trial: int) -> None:
        if self._needs.learn_enough(trial, self.release(slot, trial)):
            self._changed |= self._hungry

    def on_out_of_memory(self, slot: int, trial: int) -> Cause | None:
        """Why it gets no more, if so."""
        bin, had = self._bins[slot], self.release(slot, trial)
        others = sum(worker.claim for worker in bin.workers if worker.slot != slot)
        was_free = 0 if bin.crowd is None else bin.device.memory - others
        self._changed |= self._hungry
        return self._needs.raise_floor(trial, had, was_free)

    def release(self, slot: int, trial: int) -> int:
        """What was kept for it."""
        self._changed[self._bins[slot]] = None
        return self._workers[slot].leases.pop(trial)

    def put_back(self, trial: int, destination: int | None = None) -> None:
        self._waiting.put_back(trial)
        self._homes.exempt(trial)
        if destination is not None:
            self._destinations[trial] = destination
        self._changed |= self._hungry

    def place(self) -> Iterator[Admit | Dismiss]:
        """Each device takes one trial in its turn, so that the last ones are spread."""
        while self._changed:
            bin = next(iter(self._changed))
            del self._changed[bin]
            self._hungry.pop(bin, None)
            if choice := self._choose(bin):
                yield from self._lease(bin, *choice)
            yield from self._make_room(bin)
            yield from self._admit(bin)

    def _add_bin(self, device: Device) -> None:
        workers = [WorkerAccount(slot) for slot in device.slots]
        self._workers |= {worker.slot: worker for worker in workers}
        crowd = ConcurrencyLimit(len(device.slots)) if device.share is None else None
        self._bins |= dict.fromkeys(device.slots, DeviceAccount(device, workers, crowd))

    def _choose(self, bin: DeviceAccount) -> tuple[int, MemoryNeed, WorkerAccount] | None:
        """The overdue trial, or else the most urgent that fits."""
        idle = [] if bin.is_crowded else bin.idle
        partners = [] if bin.crowd else [w for w in bin.busy if self._has_space(w)]
        if not idle and not partners:
            return None
        self._hungry[bin] = None
        free, overdue = bin.free, self._overdue()
        options = []
        for trial in self._waiting.candidates[: 1 if bin is self._kept else None]:
            if (need := self._needs.on(bin.device, trial)) is None:
                continue
            workers = [w for w in partners if w.suits(need)] + idle * (need.memory <= free)
            if workers and (destination := self._destination_of(trial)) is not None:
                workers = [worker for worker in workers if worker.slot == destination]
            if workers:
                options.append((trial, need, workers))
        if not options:
            return None
        trial, need, workers = max(options, key=lambda o: (o[0] == overdue, self._rank(bin, *o)))
        return trial, need, max(workers, key=lambda w: self._merit(bin, w, trial, need))

    def _rank(
        self, bin: DeviceAccount, trial: int, need: MemoryNeed, workers: list[WorkerAccount]
    ) -> tuple[int, ...]:
        """With equal shares: retries, then the order given, but those of other homes last."""
        if bin.crowd:
            return self._needs.urgency(trial, need)
        homes = self._homes.of(trial)
        return need.memory, not homes or any(worker.slot in homes for worker in workers)

    def _destination_of(self, trial: int) -> int | None:
        slot = self._destinations.get(trial)
        is_able = slot in self._bins and self._needs.on(self._bins[slot].device, trial)
        return slot if is_able else None

    def _has_space(self, worker: WorkerAccount) -> bool:
        return worker.state is WorkerState.READY and len(worker.leases) < self._capacity

    def _overdue(self) -> int | None:
        trial = self._waiting.overdue
        if trial is None or self._homes.of(trial):  # There it is first in line anyway.
            self._kept = None
            return None
        if self._kept is None or self._needs.on(self._kept.device, trial) is None:
            able = (bin for bin in self._bins.values() if self._needs.on(bin.device, trial))
            self._kept = max(able, key=lambda bin: bin.free)
        return trial

    def _merit(
        self, bin: DeviceAccount, worker: WorkerAccount, trial: int, need: MemoryNeed
    ) -> tuple[int, ...]:
        """One that can stay, and among those the warmest. Else the one that is least missed."""
        can_stay = self._can_stay(bin, worker, need)
        is_home = worker.slot in self._homes.of(trial)
        return can_stay, bool(worker.leases), is_home, worker.held if can_stay else -worker.held

    def _can_stay(self, bin: DeviceAccount, worker: WorkerAccount, need: MemoryNeed) -> bool:
        most = min(need.memory + _WASTE * bin.device.memory, bin.free)
        return worker.suits(need) and (bool(worker.leases) or worker.held <= most)

    def _lease(
        self, bin: DeviceAccount, trial: int, need: MemoryNeed, worker: WorkerAccount
    ) -> Iterator[Dismiss]:
        if not self._can_stay(bin, worker, need):
            worker.state, worker.room = WorkerState.LEAVING, need.room
            yield Dismiss(worker.slot)
        worker.leases[trial] = need.memory
        worker.unadmitted.append(trial)
        self._destinations.pop(trial, None)
        self._needs.on_started(trial)
        if bin.crowd is None:
            self._homes.settle(trial, worker.slot)
        if self._waiting.take(trial) or self._kept:
            self._changed |= self._hungry
        self._changed[bin] = None

    def _make_room(self, bin: DeviceAccount) -> Iterator[Dismiss]:
        holders = sorted((worker for worker in bin.idle if worker.held), key=lambda w: w.held)
        while holders and sum(worker.held for worker in holders) > bin.free:
            slot = holders.pop().slot
            self.on_leaving(slot)
            yield Dismiss(slot)

    def _admit(self, bin: DeviceAccount) -> Iterator[Admit]:
        due = [w for w in bin.workers if w.unadmitted and w.state is WorkerState.READY]
        if not due or bin.awaits_exits:
            return
        for worker in due:
            # Under a limit it may come to hold all of that. Otherwise a measurement will tell.
            worker.held = max(worker.held, 1) if bin.crowd else worker.claim
            while worker.unadmitted:
                yield Admit(worker.slot, worker.unadmitted.pop(0))
