"""Gives each waiting trial a worker, within its device's memory.

A framework keeps the GPU memory that it has taken until its process exits, and takes a limit only
when it starts. So making room means replacing workers, and a trial is placed in two steps. It is
*leased* a worker as soon as the trials of a device leave enough for it. It is *admitted* when the
processes that were in its way are gone.
"""

from __future__ import annotations

import math
from collections import Counter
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
_WORTH_OF_A_WARM_WORKER = 1 / 16
# How often the first waiting trial is skipped, per slot, before a device is reserved for it.
_SKIPS_PER_SLOT = 2


@dataclass(frozen=True)
class Admit:
    slot: int
    trial: int


@dataclass(frozen=True)
class Dismiss:
    slot: int


class Packer:
    """Tracks workers and waiting trials. Tell it what has happened, and then call `place`."""

    def __init__(self, devices: Sequence[Device], capacity: int) -> None:
        self._capacity = capacity
        self._kinds: dict[int, Hashable] = {}
        self._sizes_of_kinds: Counter[Hashable] = Counter()
        self._workers: dict[int, WorkerAccount] = {}
        self._accounts: dict[int, DeviceAccount] = {}
        for device in devices:
            self._add_account(device)
        self._needs = MemoryNeeds(devices)
        self._waiting = Waiting(self._kinds, _SKIPS_PER_SLOT * len(self._workers))
        self._affinity = Affinity(self._kinds)
        self._destinations: dict[int, int] = {}
        #: The device that takes no other trial until the overdue one has found a place.
        self._reserved: DeviceAccount | None = None
        # Dicts for their order. An underused device has a worker to spare, but no trial fits it.
        self._changed: dict[DeviceAccount, None] = {}
        self._underused: dict[DeviceAccount, None] = {}

    @property
    def has_devices(self) -> bool:
        return bool(self._accounts)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting.candidates)

    def is_usable(self, slot: int) -> bool:
        return slot in self._accounts

    def raise_capacity(self, capacity: int) -> None:
        """Let each worker with a fixed share hold at least so many trials at once."""
        self._capacity = max(self._capacity, capacity)
        self._changed |= dict.fromkeys(self._accounts.values())

    def on_device_added(self, device: Device) -> None:

        self._add_account(device)
        self._needs.fit_to(account.device for account in self._accounts.values())

    def on_added(self, trial: int, kind: Hashable) -> None:
        self._kinds[trial] = kind
        self._sizes_of_kinds[kind] += 1
        self._needs.add(trial, kind)

    def enqueue(self, trial: int) -> None:
        self._waiting.add(trial)
        self._changed |= self._underused

    def on_ready(self, slot: int) -> None:
        self._workers[slot].state = WorkerState.READY
        self._changed[self._accounts[slot]] = None

    def on_leaving(self, slot: int) -> None:
        worker = self._workers[slot]
        worker.state, worker.room = WorkerState.LEAVING, None

    def on_gone(self, slot: int) -> int | None:
        """Note that a slot's worker has exited, and return the room for its successor."""
        worker = self._workers[slot]
        worker.state, worker.held = WorkerState.STARTING, 0
        self._affinity.forget(slot)
        self._changed[self._accounts[slot]] = None
        return worker.room

    def on_device_lost(self, slot: int) -> tuple[int, ...]:
        """Remove a slot's device, and return all its slots.

        The caller has to `put_back` the trials that were admitted there.
        """
        account = self._accounts[slot]
        for worker in account.workers:
            del self._accounts[worker.slot]
            self._affinity.forget(worker.slot)
            for trial in worker.unadmitted:
                self.put_back(trial)
        self._changed.pop(account, None)
        self._underused.pop(account, None)
        self._reserved = None
        self._needs.fit_to(other.device for other in self._accounts.values())
        self._changed |= self._underused
        return account.device.slots

    def similar_waiting(self, trial: int) -> int:
        """Return the waiting trials of this trial's kind, up to one worker's share of all."""
        if not (queue := self._waiting.of_kind(self._kinds[trial])):
            return 0
        accounts = set(self._accounts.values())
        if all(account.concurrency for account in accounts):  # One stack can fill a GPU.
            return min(len(queue), math.ceil(len(self._kinds) / len(accounts)) - 1)
        takers = sum(b.concurrency.size if b.concurrency else len(b.workers) for b in accounts)
        return min(len(queue), len(self._waiting) // takers)

    def fill_group(self, slot: int, trial: int, size: int) -> None:
        """Lease more trials of a lone trial's kind to its worker, for a group of up to `size`.

        The worker takes no more than its share of them, so that the workers end together. Groups
        shrink towards the end of a run, but on packed GPUs they are equal, and share a program.
        """
        account, worker, kind = self._accounts[slot], self._workers[slot], self._kinds[trial]
        if (
            size == 1
            or worker.state is not WorkerState.READY
            or len(worker.leases) > 1
            or account is self._reserved
        ):
            return
        queue = self._waiting.of_kind(kind)
        if account.concurrency and size <= len(queue):
            size = _equal_part(self._sizes_of_kinds[kind], size, len(set(self._accounts.values())))
        for _ in range(min(size - 1, self.similar_waiting(trial))):
            other = queue[0]
            need = self._needs.on(account.device, other)
            if need is None or not worker.suits(need):
                break
            worker.leases[other] = worker.leases[trial]
            worker.unadmitted.append(other)
            self._waiting.take(other)
            self._changed |= {account: None} | self._underused

    def on_measured(self, slot: int, report: Measured) -> None:
        account, worker, trial = self._accounts[slot], self._workers[slot], report.trial
        if account.concurrency is None:
            return
        before = worker.claim
        worker.held = max(report.held, 1)
        worker.leases[trial] = self._needs.after_measuring(trial, report.peak)
        if self._needs.learn_peak(trial, report.peak):
            self._changed |= self._underused
        has_grown = account.is_full and account.concurrency.on_speed(
            slot, self._kinds[trial], report.speed, room=report.host_room
        )
        if has_grown or worker.claim != before:
            self._changed[account] = None

    def on_ended(self, slot: int, trial: int) -> None:
        if self._needs.learn_enough(trial, self.release(slot, trial)):
            self._changed |= self._underused

    def on_out_of_memory(self, slot: int, trial: int) -> Cause | None:
        """Release a trial that ran out of memory, and return why it gets no retry, if so."""
        account, had = self._accounts[slot], self.release(slot, trial)
        others = sum(worker.claim for worker in account.workers if worker.slot != slot)
        was_free = 0 if account.concurrency is None else account.device.memory - others
        self._changed |= self._underused
        return self._needs.raise_floor(trial, had, was_free)

    def release(self, slot: int, trial: int) -> int:
        """End a trial's lease, and return the memory that was reserved for it."""
        self._changed[self._accounts[slot]] = None
        return self._workers[slot].leases.pop(trial)

    def put_back(self, trial: int, destination: int | None = None) -> None:
        """Queue an interrupted trial again, for the slot `destination` if that is given."""
        self._waiting.put_back(trial)
        self._affinity.exempt(trial)
        if destination is not None:
            self._destinations[trial] = destination
        self._changed |= self._underused

    def place(self) -> Iterator[Admit | Dismiss]:
        """Yield the admissions and dismissals that are due.

        The devices take one trial each in rotation, so that the last trials are spread over them.
        """
        while self._changed:
            account = next(iter(self._changed))
            del self._changed[account]
            self._underused.pop(account, None)
            if choice := self._choose(account):
                yield from self._lease(account, *choice)
            yield from self._make_room(account)
            yield from self._admit(account)

    def _add_account(self, device: Device) -> None:
        workers = [WorkerAccount(slot) for slot in device.slots]
        self._workers |= {worker.slot: worker for worker in workers}
        concurrency = ConcurrencyLimit(len(device.slots)) if device.share is None else None
        self._accounts |= dict.fromkeys(device.slots, DeviceAccount(device, workers, concurrency))

    def _choose(self, account: DeviceAccount) -> tuple[int, MemoryNeed, WorkerAccount] | None:
        """Choose a device's next trial and its worker: the overdue one, or the most urgent."""
        idle = [] if account.is_full else account.idle
        sharing = [] if account.concurrency else [w for w in account.busy if self._has_space(w)]
        if not idle and not sharing:
            return None
        self._underused[account] = None
        free, overdue = account.free, self._overdue()
        options = []
        for trial in self._waiting.candidates[: 1 if account is self._reserved else None]:
            if (need := self._needs.on(account.device, trial)) is None:
                continue
            workers = [w for w in sharing if w.suits(need)] + idle * (need.memory <= free)
            if workers and (destination := self._destination_of(trial)) is not None:
                workers = [worker for worker in workers if worker.slot == destination]
            if workers:
                options.append((trial, need, workers))
        if not options:
            return None
        trial, need, workers = max(
            options, key=lambda o: (o[0] == overdue, self._rank(account, *o))
        )
        return trial, need, max(workers, key=lambda w: self._preference(account, w, trial, need))

    def _rank(
        self, account: DeviceAccount, trial: int, need: MemoryNeed, workers: list[WorkerAccount]
    ) -> tuple[int, ...]:
        """Return the key by which a device chooses among the trials that fit it.

        Trials that only another worker has compiled come last. With equal shares retries come
        first, and then the order given.
        """
        warm_slots = self._affinity.of(trial)
        is_at_home = not warm_slots or any(worker.slot in warm_slots for worker in workers)
        if account.concurrency:
            return is_at_home, *self._needs.urgency(trial, need)
        return need.memory, is_at_home

    def _destination_of(self, trial: int) -> int | None:
        slot = self._destinations.get(trial)
        is_able = slot in self._accounts and self._needs.on(self._accounts[slot].device, trial)
        return slot if is_able else None

    def _has_space(self, worker: WorkerAccount) -> bool:
        return worker.state is WorkerState.READY and len(worker.leases) < self._capacity

    def _overdue(self) -> int | None:
        trial = self._waiting.overdue
        # With equal shares, its warm workers take it first anyway.
        if trial is None or any(
            not self._accounts[slot].concurrency for slot in self._affinity.of(trial)
        ):
            self._reserved = None
            return None
        if self._reserved is None or self._needs.on(self._reserved.device, trial) is None:
            able = (
                account
                for account in self._accounts.values()
                if self._needs.on(account.device, trial)
            )
            self._reserved = max(able, key=lambda account: account.free)
        return trial

    def _preference(
        self, account: DeviceAccount, worker: WorkerAccount, trial: int, need: MemoryNeed
    ) -> tuple[int, ...]:
        """Return the key by which a trial chooses its worker.

        The best is the warmest of those that need no restart, or else the one that holds least.
        """
        can_stay = self._can_stay(account, worker, need)
        is_warm = worker.slot in self._affinity.of(trial)
        return can_stay, bool(worker.leases), is_warm, worker.held if can_stay else -worker.held

    def _can_stay(self, account: DeviceAccount, worker: WorkerAccount, need: MemoryNeed) -> bool:
        most = min(need.memory + _WORTH_OF_A_WARM_WORKER * account.device.memory, account.free)
        return worker.suits(need) and (bool(worker.leases) or worker.held <= most)

    def _lease(
        self, account: DeviceAccount, trial: int, need: MemoryNeed, worker: WorkerAccount
    ) -> Iterator[Dismiss]:
        if not self._can_stay(account, worker, need):
            worker.state, worker.room = WorkerState.LEAVING, need.room
            yield Dismiss(worker.slot)
        worker.leases[trial] = need.memory
        worker.unadmitted.append(trial)
        self._destinations.pop(trial, None)
        self._needs.on_started(trial)
        self._affinity.add(trial, worker.slot)
        if self._waiting.take(trial) or self._reserved:
            self._changed |= self._underused
        self._changed[account] = None

    def _make_room(self, account: DeviceAccount) -> Iterator[Dismiss]:
        holders = sorted((worker for worker in account.idle if worker.held), key=lambda w: w.held)
        while holders and sum(worker.held for worker in holders) > account.free:
            slot = holders.pop().slot
            self.on_leaving(slot)
            yield Dismiss(slot)

    def _admit(self, account: DeviceAccount) -> Iterator[Admit]:
        due = [w for w in account.workers if w.unadmitted and w.state is WorkerState.READY]
        if not due or account.awaits_exits:
            return
        for worker in due:
            # Under a limit it may come to hold all of that. Otherwise a measurement will tell.
            worker.held = max(worker.held, 1) if account.concurrency else worker.claim
            while worker.unadmitted:
                yield Admit(worker.slot, worker.unadmitted.pop(0))


def _equal_part(trials: int, most: int, devices: int) -> int:
    """Return the size of equal groups that leave no device idle in their last round."""
    groups = math.ceil(trials / most)
    return math.ceil(trials / (groups + -groups % devices)) if groups > 1 else most
