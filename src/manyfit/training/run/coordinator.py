"""Carries out the scheduler's decisions, and commits what the workers report."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from manyfit.devices import Placement, failure_of
from manyfit.pool import HostLost, SessionEnded
from manyfit.runs import Trial, progress
from manyfit.scheduler import Scheduler, decisions, events
from manyfit.training.pruning.pruner import Pruner
from manyfit.training.run.epoch_sharing import EpochSharing
from manyfit.training.run.executor_setup import devices_of
from manyfit.training.run.executors import Executor, SlotsAdded
from manyfit.training.run.trial_table import TrialTable
from manyfit.training.spec import hardware_errors, messages
from manyfit.training.spec.trial import TrialSpec
from manyfit.training.trainer.file_sync import TrialFiles

# A worker on a GPU that has failed may wait for it for ever, and so report nothing.
_SECONDS_BETWEEN_CHECKS = 10.0
# How often in a row a worker may fail to start, where others have.
_MOST_FAILED_STARTS = 3
_POSTPONEMENTS = {
    decisions.Cause.OUT_OF_MEMORY: "ran out of memory on {}, and will go on with more room",
    decisions.Cause.WORKER_LOST: "lost its worker on {}, and will go on in another",
    decisions.Cause.DEVICE_LOST: "will go on elsewhere, since {} has failed",
}
_STOP_REASONS = {decisions.Cause.TIMED_OUT: "timeout", decisions.Cause.OUT_OF_TIME: "time_budget"}


class Coordinator:
    """Connects a scheduler with an executor whose workers have been started.

    Every method runs on the caller's thread.
    """

    #: Whether trials wait until they are `Wanted`. Here they train to their ends.
    holds_trials = False

    def __init__(
        self,
        job: messages.Job,
        scheduler: Scheduler,
        executor: Executor,
        table: TrialTable,
        pruner: Pruner,
        watch: Callable[[progress.Progress], None],
    ) -> None:
        self._job, self._scheduler, self._executor = job, scheduler, executor
        self._table, self._pruner, self._watch = table, pruner, watch
        #: When each worker that is not ready yet was started.
        self._starting = dict.fromkeys(range(len(executor.placements)), executor.started_at)
        #: The placements where a trial has been built, and so workers can run.
        self._proven: set[Placement] = set()
        self._failed_starts: Counter[int] = Counter()
        self._warned: set[str] = set()
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._sharing = EpochSharing(table, scheduler, pruner, send=executor.send, watch=watch)
        for slot in self._starting:
            executor.send(slot, job)

    def add(self, kinds: Mapping[int, Hashable]) -> None:
        """Schedule these trials of the table, in this order."""
        self._sharing.on_added(kinds)
        self.tell(events.Added(kinds, are_held=self.holds_trials))

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            deadlines = self._scheduler.next_deadline, self._sharing.next_deadline, self._next_check
            if (wait := min(deadlines) - time.monotonic()) > 0:
                self._executor.receive(self._on_message, wait)
            else:
                self._on_deadline()
            self._settle()

    def tell(self, event: events.Event) -> None:
        for decision in self._scheduler.handle(event, time.monotonic()):
            self._carry_out(decision)

    def _settle(self) -> None:
        for event in self._sharing.settle():
            self.tell(event)

    def _on_deadline(self) -> None:
        self.tell(events.Tick())
        if time.monotonic() >= self._next_check:
            for slot in {where: n for n, where in enumerate(self._executor.placements)}.values():
                self._remove_if_failed(slot)
            self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def _on_message(self, slot: int, message: object) -> None:
        match message:
            case SlotsAdded(slots):
                self._on_slots_added(slots)
            case _ if not self._scheduler.is_usable(slot):
                pass
            case messages.Ready():
                seconds = time.monotonic() - self._starting.pop(slot)
                del self._failed_starts[slot]
                self._watch(progress.WorkerStarted(slot, self._device(slot), seconds))
                self.tell(events.SlotReady(slot))
            case messages.Warned(text):
                self._warn(text)
            case messages.SecondsSpent(seconds, last):
                self._watch(progress.TimeSpent(slot, seconds, self._spec(last).name))
            case SessionEnded(HostLost() as error):
                self._warn(f"{error} The run goes on without it.")
                self.tell(events.DeviceLost(slot, error))
            case SessionEnded(error):
                self._on_worker_lost(slot, error or RuntimeError("The worker left the run."))
            case events.Report() if not self._scheduler.is_stale(message):
                self._on_report(slot, message)
            case messages.PruneRequest():
                self._executor.send(slot, messages.PruneReply(message.trial, goes_on=False))

    def _on_slots_added(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._starting[slot] = time.monotonic()
            self._executor.send(slot, self._job)
        for device in devices_of(self._executor, slots):
            self.tell(events.DeviceAdded(device))

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _on_report(self, slot: int, report: events.Report) -> None:
        record = self._table[report.trial]
        match report:
            case messages.EpochLogged():
                self._on_epoch(report)
            case messages.PruneRequest(trial, _, logged):
                goes_on = self._pruner.goes_on(record.planned, logged)
                self._executor.send(slot, messages.PruneReply(trial, goes_on))
                if not goes_on:
                    record.note_stop("pruned")
            case messages.Checkpoint():
                self._table.checkpoint(report.trial, report.snapshot)
                self._sharing.on_checkpoint(report)
                self.tell(report)
            case messages.Observed():
                self._table.observe(report)
            case messages.Declared():
                record.on_declared(report)
            case TrialFiles():
                report.apply()
            case messages.Skipped():
                self.tell(report)
                self._on_ended(report.trial, self._table.skipped(report))
            case messages.Failed():
                self._on_failed(slot, report)
            case messages.GpuUnusable():
                self._on_gpu_unusable(slot, report)
            case messages.Identified():
                self._proven.add(self._executor.placements[slot])
                self._sharing.on_identified(report)
            case events.Opened():
                self._proven.add(self._executor.placements[slot])
                record.on_opened(report.epoch)
                self.tell(report)
            case messages.Finished():
                report = self._sharing.on_finished(report)
                self._settle()  # A trial that has waited for this one may have its worker.
                self.tell(report)  # First, so that the worker goes on while the files are written.
                self._on_ended(report.trial, self._table.finished(report, self._device(slot)))
            case _:
                self.tell(report)

    def _on_epoch(self, logged: messages.EpochLogged) -> None:
        record = self._table[logged.trial]
        self._pruner.on_epoch(record.planned, logged)
        self._sharing.on_epoch(logged)
        record.logs.append(logged.logs)
        self._watch(progress.EpochEnded(record.planned.spec.name, logged.epoch, logged.logs))
        self.tell(events.Tick())

    def _on_ended(self, index: int, trial: Trial) -> None:
        self._sharing.on_gone(index)
        self._watch(progress.TrialEnded(trial))

    def _on_failed(self, slot: int, report: messages.Failed) -> None:
        text = f"{report.failure.name}: {report.failure.message}"
        if report.model is not None:
            self._table[report.trial].unscored_model = report.model
        if self._remove_if_failed(slot, text):
            return
        if report.failure.is_sticky:
            self.tell(events.StickyError(report.trial, report.attempt, report.failure.exception()))
            return
        if hardware_errors.may_be_out_of_memory(text):
            self.tell(events.OutOfMemory(report.trial, report.attempt, report.failure.exception()))
            return
        trial = self._table.failed(report, self._device(slot))
        if self._dooms_the_rest(report):
            raise ValueError(report.failure.message)
        self.tell(report)
        self._on_ended(report.trial, trial)

    def _dooms_the_rest(self, report: messages.Failed) -> bool:
        """Return whether all trials would fail alike.

        Only the first trial decides, so that the outcome does not depend on timing.
        """
        if not report.is_setup_error or report.trial != 0:
            return False
        return all(record.planned.model is self._table[0].planned.model for record in self._table)

    def _on_gpu_unusable(self, slot: int, report: messages.GpuUnusable) -> None:
        error = report.failure.exception()
        if self._remove_if_failed(slot, str(error)):
            return
        if self._executor.placements[slot] not in self._proven:
            raise error  # The next worker would fare no better.
        # There was no room left for CUDA to start.
        self.tell(events.OutOfMemory(report.trial, report.attempt, error))

    def _on_worker_lost(self, slot: int, error: BaseException) -> None:
        attempts, was_ready = self._scheduler.attempts_in(slot), slot not in self._starting
        if (attempts or not was_ready) and self._remove_if_failed(slot, str(error)):
            return
        if not was_ready:  # The worker could not even import Keras.
            self._failed_starts[slot] += 1
            if not self._proven or self._failed_starts[slot] == _MOST_FAILED_STARTS:
                raise error
        if attempts and hardware_errors.aborted_for_gpu_memory(str(error)):
            self.tell(events.OutOfMemory(attempts[0].trial, attempts[0].attempt, error))
        self.tell(events.SlotLost(slot, error))

    def _remove_if_failed(self, slot: int, error: str = "") -> bool:
        """Take the slot's GPU out of the run if it has failed, and return whether it has."""
        placement = self._executor.placements[slot]
        if not (placement.uuids and self._scheduler.is_usable(slot)):
            return False
        text = failure_of(placement, waits=bool(error))
        if text is None and (words := hardware_errors.gpu_failure_in(error)):
            text = f"{self._device(slot)} has failed: {words}."
        if text is None:
            return False
        self._warn(f"{text} The run goes on without it.")
        cause = RuntimeError(f"No GPU is left for this trial. {text} See `nvidia-smi`.")
        self.tell(events.DeviceLost(slot, cause))
        return True

    def _carry_out(self, decision: decisions.Decision) -> None:
        slot = decision.slot
        match decision:
            case decisions.Start(_, room):
                self._starting[slot] = time.monotonic()
                self._executor.start(slot, room)
                self._executor.send(slot, self._job)
            case decisions.Open(_, trial):
                self._open(decision)
                self._announce(slot, trial, self._spec(trial).options["epochs"])
            case decisions.Stop(_, trial, cause):
                self._table[trial].note_stop(_STOP_REASONS[cause])
                self._executor.send(slot, decision)
            case decisions.Kill():
                self._executor.kill(slot)
            case decisions.Close(_, trial) if not self.holds_trials:
                self._executor.send(slot, decision)
                self._watch(progress.TrialRested(self._spec(trial).name))
            case decisions.Postpone(_, trial, cause):
                self._sharing.on_gone(trial)
                reason = _POSTPONEMENTS[cause].format(self._device(slot))
                self._watch(progress.TrialPostponed(self._spec(trial).name, reason))
            case decisions.Abandon():
                self._on_ended(decision.trial, self._abandon(decision))
            case _:
                self._executor.send(slot, decision)

    def _open(self, decision: decisions.Open) -> None:
        record = self._table[decision.trial]
        folder, snapshot = self._table.open(decision.trial)
        is_pruned = snapshot is not None and not self._pruner.resumes(
            record.planned, record.logs, self._job.monitor, snapshot.mode
        )
        if is_pruned:
            record.note_stop("pruned")
        command = messages.OpenTrial(
            decision.trial,
            decision.attempt,
            record.planned.spec,
            folder,
            snapshot,
            rungs=self._pruner.rungs(record.planned),
            is_pruned=is_pruned,
            similar_waiting=self._scheduler.similar_waiting(decision.trial),
        )
        self._executor.send(decision.slot, self._sharing.prepare(decision.slot, command))

    def _announce(self, slot: int, trial: int, epochs: int) -> None:
        self._watch(progress.TrialStarted(self._spec(trial).name, self._device(slot), epochs, slot))

    def _abandon(self, decision: decisions.Abandon) -> Trial:
        slot, trial, error = decision.slot, decision.trial, decision.error
        device = self._device(slot) if slot >= 0 else None
        if decision.cause in _STOP_REASONS:
            return self._table.cut_off(trial, device, _STOP_REASONS[decision.cause])
        assert error is not None
        if decision.cause is decisions.Cause.OUT_OF_MEMORY:
            error = hardware_errors.too_large(
                self._spec(trial), self._executor.placements[slot], error
            )
        return self._table.lost(trial, device, error)

    def _spec(self, trial: int) -> TrialSpec:
        return self._table[trial].planned.spec

    def _device(self, slot: int) -> str:
        return self._executor.placements[slot].label
