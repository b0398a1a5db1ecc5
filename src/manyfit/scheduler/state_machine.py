"""The state machine, which takes each trial through the phases of its `TrialStatus`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from manyfit.scheduler import decisions as do
from manyfit.scheduler import events as on
from manyfit.scheduler.hardware import Device
from manyfit.scheduler.packer import Admit, Packer
from manyfit.scheduler.trial_status import Phase, TrialStatus

#: How often a trial goes on after its worker has died.
RETRIES = 2
#: The phase that each report is due in. `Ended` may come in any.
_EXPECTED_PHASE = {on.Opened: Phase.OPENING, on.Paused: Phase.ADVANCING}


class Scheduler:
    """Takes every trial to its end. A worker is starting in each slot when it begins.

    Args:
        kinds: The kinds of the first trials, as in `Added`.
        capacity: The trials that a slot holds at once, on a device with fixed shares.
        timeout: The seconds that a trial has.
        ends_at: When the time of the whole run is up.
        grace: The seconds between asking a trial to stop and killing its worker.
    """

    def __init__(
        self,
        kinds: Sequence[Hashable],
        devices: Sequence[Device],
        *,
        capacity: int = 1,
        timeout: float | None = None,
        ends_at: float = math.inf,
        grace: float = 5.0,
    ) -> None:
        self._grace = grace
        self._timeout, self.ends_at = timeout or math.inf, ends_at
        self._packer = Packer(devices, capacity)
        self._unfinished: dict[int, TrialStatus] = {}
        self._live_trials: dict[int, list[TrialStatus]] = {s: [] for d in devices for s in d.slots}
        self._timed: dict[int, TrialStatus] = {}
        self._dying: set[int] = set()
        #: How many trials each slot's present worker has been given.
        self._opened: Counter[int] = Counter()
        #: Slots without a worker, and the room to start one with when there is work again.
        self._vacant: dict[int, int | None] = {}
        # Dicts for their order: the slots that an event has touched, and those with nothing to do.
        self._touched: dict[int, None] = {}
        self._idle_slots: dict[int, None] = {}
        self._now, self.is_out_of_time = 0.0, False
        #: Once no device is left, all trials fail with the error of the last one.
        self._device_error: BaseException | None = None
        self._add(on.Added(dict(enumerate(kinds))))

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    @property
    def next_deadline(self) -> float:
        """The time at which a `Tick` is due, if nothing else happens."""
        deadlines = [trial.deadline for trial in self._timed.values()]
        return min([*deadlines, math.inf if self.is_out_of_time else self.ends_at])

    @property
    def has_time_limit(self) -> bool:
        return min(self._timeout, self.ends_at) < math.inf

    def similar_waiting(self, trial: int) -> int:
        """Return the waiting trials of this trial's kind, up to one worker's share of all."""
        return self._packer.similar_waiting(trial)

    def is_due(self, trial: int) -> bool:
        """Return whether a trial has work left: up to its end or, if it is held, to its goal."""
        return trial in self._unfinished and self._unfinished[trial].is_due

    def is_usable(self, slot: int) -> bool:
        """Return whether the slot's device still works."""
        return self._packer.is_usable(slot)

    def attempts_in(self, slot: int) -> list[on.Report]:
        return [on.Report(trial.id, trial.attempt) for trial in self._live_trials[slot]]

    def is_stale(self, report: on.Report) -> bool:
        """Return whether a report is from an attempt that is over."""
        trial = self._unfinished.get(report.trial)
        return trial is None or trial.attempt != report.attempt or not trial.is_resident

    def handle(self, event: on.Event, now: float = 0.0) -> list[do.Decision]:
        """Take in an event that happened at the time `now`, and return what to do."""
        self._now = now
        decisions = [*self._on_event(event), *self._enforce_deadlines()]
        if self.is_out_of_time or not self._packer.has_devices:
            return [*decisions, *self._give_up_the_rest()]
        decisions += self._place()
        while self._touched:
            decisions += self._advance(self._touched.popitem()[0])
        while self._idle_slots and self._packer.has_waiting:
            decisions += self._park_for_waiting(next(iter(self._idle_slots)))
        while self._vacant and self._unfinished:
            decisions.append(do.Start(*self._vacant.popitem()))
        return decisions

    def _on_event(self, event: on.Event) -> Iterator[do.Decision]:
        match event:
            case on.Report() if not self.is_stale(event):
                yield from self._on_report(self._unfinished[event.trial], event)
            case on.Added():
                self._add(event)
            case on.Wanted(goals):
                for trial in filter(self._unfinished.__contains__, goals):
                    self._want(self._unfinished[trial], goals[trial])
            case on.Outdated(n) if n in self._unfinished and self._unfinished[n].is_idle:
                yield self._park(self._unfinished[n])
            case on.Recalled(n, epoch) if n in self._unfinished:
                self._recall(self._unfinished[n], epoch)
            case on.SlotReady(slot) if self._packer.is_usable(slot):
                self._packer.on_ready(slot)
            case on.SlotLost(slot, error) if self._packer.is_usable(slot):
                yield from self._on_slot_lost(slot, error)
            case on.DeviceLost(slot, error) if self._packer.is_usable(slot):
                self._device_error = error
                yield from self._on_device_lost(slot)
            case on.DeviceAdded(device):
                self._live_trials |= {slot: [] for slot in device.slots}
                self._packer.on_device_added(device)
            case on.CapacityRaised(capacity):
                self._packer.raise_capacity(capacity)

    def _add(self, added: on.Added) -> None:
        for number, kind in added.kinds.items():
            trial = self._unfinished[number] = TrialStatus(number, self._timeout)
            self._packer.on_added(number, kind)
            if not added.are_held:
                self._want(trial, None)

    def _want(self, trial: TrialStatus, goal: int | None) -> None:
        trial.is_due, trial.goal = True, goal
        if trial.phase is Phase.PARKED:
            trial.phase = Phase.WAITING
            self._packer.enqueue(trial.id)
        elif trial.is_resident:
            self._start_clock(trial)
            self._touched[trial.slot] = None

    def _recall(self, trial: TrialStatus, epoch: int) -> None:
        trial.epoch = epoch
        if trial.phase is Phase.PARKED:  # Its turn has come before, so it goes first.
            trial.phase = Phase.WAITING
            self._packer.put_back(trial.id)
        self._want(trial, None)

    def _on_report(self, trial: TrialStatus, report: on.Report) -> Iterator[do.Decision]:
        for kind, phase in _EXPECTED_PHASE.items():
            if isinstance(report, kind) and trial.phase is not phase:
                raise RuntimeError(f"{report} is impossible for {trial}.")
        slot = trial.slot
        self._touched[slot] = None
        match report:
            case on.Opened():
                trial.phase, trial.epoch, trial.program = Phase.PAUSED, report.epoch, report.program
                if report.waits:
                    trial.is_due = False
                    self._stop_clock(trial)
                # A retry is safer alone, and under a time limit no trial may slow another.
                elif trial.attempt == 1 and not self.has_time_limit:
                    self._packer.fill_group(slot, trial.id, report.group_size)
            case on.Paused():
                trial.phase, trial.epoch = Phase.PAUSED, report.epoch
                if trial.goal is not None and trial.epoch >= trial.goal and not trial.stopped_for:
                    trial.is_due, trial.deaths = False, 0
                    self._stop_clock(trial)
            case on.Measured():
                self._packer.on_measured(slot, report)
            case on.OutOfMemory():
                if cause := self._packer.on_out_of_memory(slot, trial.id):
                    yield self._abandon(trial, cause, report.error)
                else:
                    yield from self._postpone(trial, do.Cause.OUT_OF_MEMORY)
                # The framework keeps all that it took, and may be in no state to go on.
                yield from self._replace_worker(slot)
            case on.StickyError():
                yield from self._on_sticky_error(trial, report.error)
            case on.Ended():
                self._packer.on_ended(slot, trial.id)
                self._evict(trial)
                del self._unfinished[trial.id]

    def _on_sticky_error(
        self, trial: TrialStatus, error: BaseException | None
    ) -> Iterator[do.Decision]:
        """Fail the trial only if the error is its own. CUDA reports errors late, to any caller.

        It is the trial's own if the worker has had no other, or if it recurs outside a group.
        """
        slot = trial.slot
        group = [other for other in self._live_trials[slot] if other.phase is Phase.ADVANCING]
        suspects = group if trial in group else [trial]
        _blame(suspects)
        self._packer.release(slot, trial.id)
        if self._opened[slot] == 1 or (len(suspects) == 1 and trial.deaths > 1):
            yield self._abandon(trial, do.Cause.WORKER_LOST, error)
        else:  # In the new worker, where a second error costs no other trial its place.
            yield from self._postpone(trial, do.Cause.WORKER_LOST, destination=slot)
        yield from self._replace_worker(slot)

    def _replace_worker(self, slot: int) -> Iterator[do.Decision]:
        for live_trial in list(self._live_trials[slot]):
            self._packer.release(slot, live_trial.id)
            yield from self._postpone(live_trial, do.Cause.WORKER_LOST)
        yield from self._dismiss(slot)

    def _on_slot_lost(self, slot: int, error: BaseException | None) -> Iterator[do.Decision]:
        del self._opened[slot]
        live_trials = list(self._live_trials[slot])
        if slot not in self._dying:
            _blame(_at_work(live_trials))
        self._dying.discard(slot)
        for trial in live_trials:
            self._packer.release(slot, trial.id)
            if trial.deaths > RETRIES:
                yield self._abandon(trial, do.Cause.WORKER_LOST, error)
            else:
                yield from self._postpone(trial, do.Cause.WORKER_LOST)
        self._vacant[slot] = self._packer.on_gone(slot)

    def _on_device_lost(self, first: int) -> Iterator[do.Decision]:
        for slot in self._packer.on_device_lost(first):
            self._vacant.pop(slot, None)
            for trial in list(self._live_trials[slot]):
                yield from self._postpone(trial, do.Cause.DEVICE_LOST)
            yield from self._kill(slot)

    def _enforce_deadlines(self) -> Iterator[do.Decision]:
        if self._now >= self.ends_at and not self.is_out_of_time:
            self.is_out_of_time = True
            for live_trials in self._live_trials.values():
                running = [trial for trial in live_trials if trial.stopped_for is None]
                yield from (self._stop(trial, do.Cause.OUT_OF_TIME) for trial in running)
        for trial in list(self._timed.values()):
            if self._now < trial.deadline:
                continue
            if trial.stopped_for:
                trial.deadline = math.inf
                yield from self._dismiss(trial.slot)
            else:
                yield self._stop(trial, do.Cause.TIMED_OUT)

    def _give_up_the_rest(self) -> Iterator[do.Decision]:
        cause, error = do.Cause.DEVICE_LOST, self._device_error
        if self.is_out_of_time:
            cause, error = do.Cause.OUT_OF_TIME, None
        for trial in [trial for trial in self._unfinished.values() if not trial.is_resident]:
            del self._unfinished[trial.id]
            yield do.Abandon(trial.slot, trial.id, cause, error)

    def _place(self) -> Iterator[do.Decision]:
        for step in self._packer.place():
            yield from self._open(step) if isinstance(step, Admit) else self._kill(step.slot)

    def _open(self, admit: Admit) -> Iterator[do.Decision]:
        trial = self._unfinished[admit.trial]
        trial.phase, trial.slot, trial.attempt = Phase.OPENING, admit.slot, trial.attempt + 1
        self._live_trials[admit.slot].append(trial)
        self._opened[admit.slot] += 1
        self._idle_slots.pop(admit.slot, None)
        self._start_clock(trial)
        yield do.Open(admit.slot, trial.id, trial.attempt)

    def _advance(self, slot: int) -> Iterator[do.Decision]:
        """Give an idle worker its next group to train. A worker does one thing at a time."""
        self._idle_slots.pop(slot, None)
        live_trials = [] if slot in self._dying else self._live_trials[slot]
        if not live_trials or any(
            t.phase is not Phase.PAUSED or t.stopped_for for t in live_trials
        ):
            return
        if not (due := [trial for trial in live_trials if trial.is_due]):
            self._idle_slots[slot] = None
            return
        lead = min(due, key=lambda trial: trial.epoch)
        group = [trial for trial in due if trial.is_in_step_with(lead)]
        for trial in group:
            trial.phase = Phase.ADVANCING
        yield do.Advance(slot, tuple(trial.id for trial in group), lead.goal)

    def _park_for_waiting(self, slot: int) -> Iterator[do.Decision]:
        """Close one of a slot's idle trials, which loses nothing by that, for one that is due."""
        yield self._park(self._live_trials[slot][-1])
        yield from self._place()

    def _park(self, trial: TrialStatus) -> do.Close:
        self._packer.release(trial.slot, trial.id)
        self._evict(trial)
        trial.phase = Phase.PARKED
        return do.Close(trial.slot, trial.id)

    def _postpone(
        self, trial: TrialStatus, cause: do.Cause, destination: int | None = None
    ) -> Iterator[do.Decision]:
        if trial.stopped_for or not self._packer.has_devices:
            yield self._abandon(trial, cause, self._device_error)
        elif trial.is_due:
            self._evict(trial)
            self._packer.put_back(trial.id, destination)
            trial.phase = Phase.WAITING
            yield do.Postpone(trial.slot, trial.id, cause)
        else:
            self._evict(trial)
            trial.phase = Phase.PARKED

    def _stop(self, trial: TrialStatus, cause: do.Cause) -> do.Stop:
        trial.deadline, trial.stopped_for = self._now + self._grace, cause
        self._timed[trial.id] = trial
        self._idle_slots.pop(trial.slot, None)
        return do.Stop(trial.slot, trial.id, cause)

    def _abandon(
        self, trial: TrialStatus, cause: do.Cause, error: BaseException | None
    ) -> do.Abandon:
        self._evict(trial)
        del self._unfinished[trial.id]
        if trial.stopped_for:
            return do.Abandon(trial.slot, trial.id, trial.stopped_for)
        return do.Abandon(trial.slot, trial.id, cause, error)

    def _evict(self, trial: TrialStatus) -> None:
        self._live_trials[trial.slot].remove(trial)
        self._stop_clock(trial)
        if not self._live_trials[trial.slot]:
            self._idle_slots.pop(trial.slot, None)

    def _start_clock(self, trial: TrialStatus) -> None:
        if trial.time_left < math.inf and trial.id not in self._timed:
            trial.deadline, self._timed[trial.id] = self._now + trial.time_left, trial

    def _stop_clock(self, trial: TrialStatus) -> None:
        if self._timed.pop(trial.id, None):
            trial.time_left = trial.deadline - self._now

    def _dismiss(self, slot: int) -> Iterator[do.Decision]:
        self._packer.on_leaving(slot)
        return self._kill(slot)

    def _kill(self, slot: int) -> Iterator[do.Decision]:
        self._idle_slots.pop(slot, None)
        if slot not in self._dying:
            self._dying.add(slot)
            yield do.Kill(slot)


def _at_work(live_trials: Sequence[TrialStatus]) -> list[TrialStatus]:
    """Return the trials that a worker was busy with when it died. It obeys commands in order."""
    advancing = [trial for trial in live_trials if trial.phase is Phase.ADVANCING]
    return advancing or [trial for trial in live_trials if trial.phase is not Phase.PAUSED][:1]


def _blame(suspects: Sequence[TrialStatus]) -> None:
    """Count a lost worker against a lone suspect. Several train apart, which shows the culprit."""
    for trial in suspects:
        trial.deaths += len(suspects) == 1
        trial.trains_alone = True
