"""Carries out the scheduler's decisions, and commits what the workers report."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

from manyfit.devices import Placement, failure_of
from manyfit.pool import Ended, HostLost
from manyfit.runs import Trial, progress
from manyfit.scheduler import Scheduler, decisions, events
from manyfit.training import faults, protocol
from manyfit.training.cores import Cores
from manyfit.training.crews import Crew, Joined
from manyfit.training.errands import ErrandBook
from manyfit.training.hiring import devices_of
from manyfit.training.ledger import Ledger
from manyfit.training.pruning import Referee

# A worker on a GPU that has failed may wait for it for ever, and so report nothing.
_SECONDS_BETWEEN_CHECKS = 10.0
# How often in a row a worker may fail to start, where others have.
_STARTS = 3
_WHY = {
    decisions.Cause.OUT_OF_MEMORY: "ran out of memory on {}, and will go on with more room",
    decisions.Cause.WORKER_LOST: "lost its worker on {}, and will go on in another",
    decisions.Cause.OUTGROWN: "will go on with another number of threads on {}",
    decisions.Cause.DEVICE_LOST: "will go on elsewhere, since {} has failed",
}
_STOP_REASONS = {decisions.Cause.TIMED_OUT: "timeout", decisions.Cause.OUT_OF_TIME: "time_budget"}


class Coordinator:
    """For a crew whose workers have been started. Every method runs on the caller's thread."""

    def __init__(
        self,
        job: protocol.Job,
        scheduler: Scheduler,
        crew: Crew,
        ledger: Ledger,
        referee: Referee,
        watch: Callable[[progress.Progress], None],
        *,
        cores: Cores,
    ) -> None:
        self._job, self._scheduler, self._crew = job, scheduler, crew
        self._ledger, self._referee, self._watch = ledger, referee, watch
        self._cores = cores
        self.errands = ErrandBook()
        #: When each worker that is not ready yet was started.
        self._starting = dict.fromkeys(range(len(crew.placements)), crew.hired_at)
        #: Where a trial has been built.
        self._proven: set[Placement] = set()
        self._failed_starts: Counter[int] = Counter()
        self._warned: set[str] = set()
        #: What went wrong last: the error of a trial that the scheduler gives up now.
        self._trouble: BaseException = RuntimeError("No device is left.")
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        for slot in self._starting:
            crew.send(slot, job)

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            wait = min(self._scheduler.next_deadline, self._next_check) - time.monotonic()
            if wait > 0:
                self._crew.pump(self._on_message, wait)
                continue
            self.tell(events.Tick())
            if time.monotonic() >= self._next_check:
                for slot in {where: n for n, where in enumerate(self._crew.placements)}.values():
                    self._has_gpu_failed(slot)
                self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def tell(self, event: events.Event) -> None:
        for decision in self._scheduler.handle(event, time.monotonic()):
            self._carry_out(decision)
        if self._cores.are_lent and isinstance(event, events.Opened | events.Ended):
            for slot, offer in self._cores.offers(self._scheduler.last_slots):
                self._crew.send(slot, offer)

    def _on_message(self, slot: int, message: object) -> None:
        match message:
            case Joined(slots):
                self._on_joined(slots)
            case _ if not self._scheduler.is_usable(slot):
                pass
            case protocol.Ready():
                seconds = time.monotonic() - self._starting.pop(slot)
                del self._failed_starts[slot]
                self._watch(progress.WorkerStarted(slot, self._device(slot), seconds))
                self.tell(events.SlotReady(slot))
            case protocol.Lacking(text):
                self._warn(text)
            case protocol.Spent(seconds):
                self._watch(progress.TimeSpent(slot, seconds))
            case Ended(HostLost() as error):
                self._on_host_lost(slot, error)
            case Ended(error):
                self._on_worker_lost(slot, error or RuntimeError("The worker left the run."))
            case events.Report() if not self._scheduler.is_stale(message):
                self._on_report(slot, message)
            case protocol.Plea():
                self._crew.send(slot, protocol.Verdict(message.trial, goes_on=False))

    def _on_joined(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._starting[slot] = time.monotonic()
            self._crew.send(slot, self._job)
        for device in devices_of(self._crew, slots):
            self.tell(events.DeviceAdded(device))

    def _on_host_lost(self, slot: int, error: HostLost) -> None:
        self._trouble = error
        self._warn(f"{error} The run goes on without it.")
        self.tell(events.DeviceLost(slot))

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _on_report(self, slot: int, report: events.Report) -> None:
        match report:
            case protocol.EpochLogged():
                self._on_epoch(report)
            case protocol.Plea(trial, _, logged):
                goes_on = self._referee.goes_on(self._ledger.plan[trial], logged)
                self._crew.send(slot, protocol.Verdict(trial, goes_on))
                if not goes_on:
                    self._ledger.note_stop(trial, "pruned")
            case protocol.Checkpoint():
                self._ledger.checkpoint(report.trial, report.snapshot)
                self.errands.on_checkpoint(report.trial)
                self.tell(report)
            case protocol.Observed():
                self._ledger.observe(report)
            case protocol.ErrandsDone():
                self.errands.on_done(report.trial, report.outcomes)
            case events.Paused() if self._job.holds_trials:
                self._watch(progress.TrialRested(self._spec(report.trial).name))
                self.tell(report)
            case protocol.Skipped():
                self.tell(report)
                self._on_ended(report.trial, self._ledger.skipped(report))
            case protocol.Failed():
                self._on_failed(slot, report)
            case protocol.Unfit():
                self._on_unfit(slot, report)
            case events.Outgrown():
                self._cores.grant(slot, report.threads)
                self.tell(report)
            case events.Opened():
                self._proven.add(self._crew.placements[slot])
                self.tell(report)
            case protocol.Finished():
                self.tell(report)  # First, so that the worker goes on while the files are written.
                self._on_ended(report.trial, self._ledger.finished(report, self._device(slot)))
            case _:
                self.tell(report)

    def _on_epoch(self, logged: protocol.EpochLogged) -> None:
        planned = self._ledger.plan[logged.trial]
        self._referee.see(planned, logged)
        self._ledger.log_epoch(logged.trial, logged.logs)
        self._watch(progress.EpochEnded(planned.spec.name, logged.epoch, logged.logs))
        self.tell(events.Tick())

    def _on_ended(self, index: int, trial: Trial) -> None:
        self.errands.on_ended(index)
        self._watch(progress.TrialEnded(trial))

    def _on_failed(self, slot: int, report: protocol.Failed) -> None:
        text = f"{report.failure.name}: {report.failure.message}"
        self._ledger.keep_model(report.trial, report.model)
        if self._has_gpu_failed(slot, text):
            return
        if report.failure.is_sticky:
            self._trouble = report.failure.exception()
            self.tell(events.StickyError(report.trial, report.attempt))
            return
        if faults.may_be_out_of_memory(text):
            self._on_out_of_memory(report, report.failure.exception())
            return
        trial = self._ledger.failed(report, self._device(slot))
        if self._dooms_the_rest(report):
            raise ValueError(report.failure.message)
        self.tell(report)
        self._on_ended(report.trial, trial)

    def _dooms_the_rest(self, report: protocol.Failed) -> bool:
        """Only the first trial decides, so that the outcome does not depend on timing."""
        if not report.is_setup_error or report.trial != 0:
            return False
        return all(planned.model is self._ledger.plan[0].model for planned in self._ledger.plan)

    def _on_unfit(self, slot: int, report: protocol.Unfit) -> None:
        error = report.failure.exception()
        if self._has_gpu_failed(slot, str(error)):
            return
        if self._crew.placements[slot] not in self._proven:
            raise error  # The next worker would fare no better.
        self._on_out_of_memory(report, error)  # There was no room left for CUDA to start.

    def _on_worker_lost(self, slot: int, error: BaseException) -> None:
        held, was_ready = self._scheduler.attempts_in(slot), slot not in self._starting
        if (held or not was_ready) and self._has_gpu_failed(slot, str(error)):
            return
        if not was_ready:  # It could not even import Keras.
            self._failed_starts[slot] += 1
            if not self._proven or self._failed_starts[slot] == _STARTS:
                raise error
        if held and faults.aborted_for_gpu_memory(str(error)):
            self._on_out_of_memory(held[0], error)
        self._trouble = error
        self.tell(events.SlotLost(slot))

    def _on_out_of_memory(self, report: events.Report, error: BaseException) -> None:
        self._trouble = error
        self.tell(events.OutOfMemory(report.trial, report.attempt))

    def _has_gpu_failed(self, slot: int, error: str = "") -> bool:
        """If so, it is taken out."""
        placement = self._crew.placements[slot]
        if not (placement.uuids and self._scheduler.is_usable(slot)):
            return False
        text = failure_of(placement, waits=bool(error))
        if text is None and (words := faults.gpu_failure_in(error)):
            text = f"{self._device(slot)} has failed: {words}."
        if text is None:
            return False
        self._trouble = RuntimeError(f"No GPU is left for this trial. {text} See `nvidia-smi`.")
        self._warn(f"{text} The run goes on without it.")
        self.tell(events.DeviceLost(slot))
        return True

    def _carry_out(self, decision: decisions.Decision) -> None:
        slot = decision.slot
        match decision:
            case decisions.Start(_, room):
                self._starting[slot] = time.monotonic()
                self._crew.start(slot, room, self._cores.for_a_new_worker(slot))
                self._crew.send(slot, self._job)
            case decisions.Open():
                self._open(decision)
            case decisions.Advance(_, trials, to_epoch) if self._job.holds_trials:
                for trial in trials:
                    self._announce(slot, trial, to_epoch or 0)
                    if errands := self.errands.take_unsent(trial):
                        self._crew.send(slot, protocol.Errands(trial, errands))
                self._crew.send(slot, decision)
            case decisions.Stop(_, trial, cause):
                self._ledger.note_stop(trial, _STOP_REASONS[cause])
                self._crew.send(slot, decision)
            case decisions.Kill():
                self._crew.kill(slot)
            case decisions.Postpone(_, trial, cause):
                reason = _WHY[cause].format(self._device(slot))
                self._watch(progress.TrialPostponed(self._spec(trial).name, reason))
            case decisions.Abandon():
                self._on_ended(decision.trial, self._abandon(decision))
            case _:
                self._crew.send(slot, decision)

    def _open(self, decision: decisions.Open) -> None:
        slot, trial = decision.slot, decision.trial
        planned, (folder, snapshot) = self._ledger.plan[trial], self._ledger.open(trial)
        is_pruned = snapshot is not None and not self._referee.takes_up(
            planned, self._ledger.logs_of(trial), self._job.monitor, snapshot.mode
        )
        if is_pruned:
            self._ledger.note_stop(trial, "pruned")
        rungs = self._referee.rungs(planned)
        self.errands.on_open(trial)
        order = trial, decision.attempt, planned.spec, folder, snapshot, rungs, is_pruned
        self._crew.send(slot, protocol.OpenTrial(*order, self._scheduler.waiting_like(trial)))
        if not self._job.holds_trials:
            self._announce(slot, trial, planned.spec.options["epochs"])

    def _announce(self, slot: int, trial: int, epochs: int) -> None:
        self._watch(progress.TrialStarted(self._spec(trial).name, self._device(slot), epochs, slot))

    def _abandon(self, decision: decisions.Abandon) -> Trial:
        slot, trial, error = decision.slot, decision.trial, self._trouble
        device = self._device(slot) if slot >= 0 else None
        if decision.cause in _STOP_REASONS:
            return self._ledger.cut_off(trial, device, _STOP_REASONS[decision.cause])
        if decision.cause is decisions.Cause.OUT_OF_MEMORY:
            error = faults.too_large(self._spec(trial), self._crew.placements[slot], error)
        return self._ledger.lost(trial, device, error)

    def _spec(self, trial: int) -> protocol.Spec:
        return self._ledger.plan[trial].spec

    def _device(self, slot: int) -> str:
        return self._crew.placements[slot].label
