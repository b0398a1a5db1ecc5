"""Carries out the scheduler's decisions, and commits what the workers report."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

from manyfit.devices import Placement, failure_of
from manyfit.pool import HostLost, SessionEnded
from manyfit.runs import Trial, progress
from manyfit.scheduler import Scheduler, decisions, events
from manyfit.training.pruning.pruner import Pruner
from manyfit.training.run.command_queue import CommandQueue
from manyfit.training.run.executor_setup import devices_of
from manyfit.training.run.executors import Executor, SlotsAdded
from manyfit.training.run.trial_table import TrialTable
from manyfit.training.spec import hardware_errors, messages
from manyfit.training.spec.trial import TrialSpec

# A worker on a GPU that has failed may wait for it for ever, and so report nothing.
_SECONDS_BETWEEN_CHECKS = 10.0
# How often in a row a worker may fail to start, where others have.
_STARTS = 3
_WHY = {
    decisions.Cause.OUT_OF_MEMORY: "ran out of memory on {}, and will go on with more room",
    decisions.Cause.WORKER_LOST: "lost its worker on {}, and will go on in another",
    decisions.Cause.DEVICE_LOST: "will go on elsewhere, since {} has failed",
}
_STOP_REASONS = {decisions.Cause.TIMED_OUT: "timeout", decisions.Cause.OUT_OF_TIME: "time_budget"}


class Coordinator:
    """For a crew whose workers have been started. Every method runs on the caller's thread."""

    def __init__(
        self,
        job: messages.Job,
        scheduler: Scheduler,
        executor: Executor,
        trial_table: TrialTable,
        pruner: Pruner,
        watch: Callable[[progress.Progress], None],
    ) -> None:
        self._job, self._scheduler, self._crew = job, scheduler, executor
        self._trial_table, self._pruner, self._watch = trial_table, pruner, watch
        self.errands = CommandQueue()
        #: When each worker that is not ready yet was started.
        self._starting = dict.fromkeys(range(len(executor.placements)), executor.started_at)
        #: Where a trial has been built.
        self._proven: set[Placement] = set()
        self._failed_starts: Counter[int] = Counter()
        self._warned: set[str] = set()
        #: What went wrong last: the error of a trial that the scheduler gives up now.
        self._trouble: BaseException = RuntimeError("No device is left.")
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        for slot in self._starting:
            executor.send(slot, job)

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            wait = min(self._scheduler.next_deadline, self._next_check) - time.monotonic()
            if wait > 0:
                self._crew.receive(self._on_message, wait)
                continue
            self.tell(events.Tick())
            if time.monotonic() >= self._next_check:
                for slot in {where: n for n, where in enumerate(self._crew.placements)}.values():
                    self._has_gpu_failed(slot)
                self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def tell(self, event: events.Event) -> None:
        for decision in self._scheduler.handle(event, time.monotonic()):
            self._carry_out(decision)

    def _on_message(self, slot: int, message: object) -> None:
        match message:
            case SlotsAdded(slots):
                self._on_joined(slots)
            case _ if not self._scheduler.is_usable(slot):
                pass
            case messages.Ready():
                seconds = time.monotonic() - self._starting.pop(slot)
                del self._failed_starts[slot]
                self._watch(progress.WorkerStarted(slot, self._device(slot), seconds))
                self.tell(events.SlotReady(slot))
            case messages.Warned(text):
                self._warn(text)
            case messages.SecondsSpent(seconds):
                self._watch(progress.TimeSpent(slot, seconds))
            case SessionEnded(HostLost() as error):
                self._on_host_lost(slot, error)
            case SessionEnded(error):
                self._on_worker_lost(slot, error or RuntimeError("The worker left the run."))
            case events.Report() if not self._scheduler.is_stale(message):
                self._on_report(slot, message)
            case messages.PruneRequest():
                self._crew.send(slot, messages.PruneReply(message.trial, goes_on=False))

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
            case messages.EpochLogged():
                self._on_epoch(report)
            case messages.PruneRequest(trial, _, logged):
                goes_on = self._pruner.goes_on(self._trial_table.plan[trial], logged)
                self._crew.send(slot, messages.PruneReply(trial, goes_on))
                if not goes_on:
                    self._trial_table.note_stop(trial, "pruned")
            case messages.Checkpoint():
                self._trial_table.checkpoint(report.trial, report.snapshot)
                self.errands.on_checkpoint(report.trial)
                self.tell(report)
            case messages.Observed():
                self._trial_table.observe(report)
            case messages.CommandsDone():
                self.errands.on_done(report.trial, report.outcomes)
            case events.Paused() if self._job.holds_trials:
                self._watch(progress.TrialRested(self._spec(report.trial).name))
                self.tell(report)
            case messages.Skipped():
                self.tell(report)
                self._on_ended(report.trial, self._trial_table.skipped(report))
            case messages.Failed():
                self._on_failed(slot, report)
            case messages.GpuUnusable():
                self._on_unfit(slot, report)
            case events.Opened():
                self._proven.add(self._crew.placements[slot])
                self.tell(report)
            case messages.Finished():
                self.tell(report)  # First, so that the worker goes on while the files are written.
                self._on_ended(report.trial, self._trial_table.finished(report, self._device(slot)))
            case _:
                self.tell(report)

    def _on_epoch(self, logged: messages.EpochLogged) -> None:
        planned = self._trial_table.plan[logged.trial]
        self._pruner.see(planned, logged)
        self._trial_table.log_epoch(logged.trial, logged.logs)
        self._watch(progress.EpochEnded(planned.spec.name, logged.epoch, logged.logs))
        self.tell(events.Tick())

    def _on_ended(self, index: int, trial: Trial) -> None:
        self.errands.on_ended(index)
        self._watch(progress.TrialEnded(trial))

    def _on_failed(self, slot: int, report: messages.Failed) -> None:
        text = f"{report.failure.name}: {report.failure.message}"
        self._trial_table.keep_model(report.trial, report.model)
        if self._has_gpu_failed(slot, text):
            return
        if report.failure.is_sticky:
            self._trouble = report.failure.exception()
            self.tell(events.StickyError(report.trial, report.attempt))
            return
        if hardware_errors.may_be_out_of_memory(text):
            self._on_out_of_memory(report, report.failure.exception())
            return
        trial = self._trial_table.failed(report, self._device(slot))
        if self._dooms_the_rest(report):
            raise ValueError(report.failure.message)
        self.tell(report)
        self._on_ended(report.trial, trial)

    def _dooms_the_rest(self, report: messages.Failed) -> bool:
        """Only the first trial decides, so that the outcome does not depend on timing."""
        if not report.is_setup_error or report.trial != 0:
            return False
        return all(
            planned.model is self._trial_table.plan[0].model for planned in self._trial_table.plan
        )

    def _on_unfit(self, slot: int, report: messages.GpuUnusable) -> None:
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
        if held and hardware_errors.aborted_for_gpu_memory(str(error)):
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
        if text is None and (words := hardware_errors.gpu_failure_in(error)):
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
                self._crew.start(slot, room)
                self._crew.send(slot, self._job)
            case decisions.Open():
                self._open(decision)
            case decisions.Advance(_, trials, to_epoch) if self._job.holds_trials:
                for trial in trials:
                    self._announce(slot, trial, to_epoch or 0)
                    if errands := self.errands.take_unsent(trial):
                        self._crew.send(slot, messages.RunCommands(trial, errands))
                self._crew.send(slot, decision)
            case decisions.Stop(_, trial, cause):
                self._trial_table.note_stop(trial, _STOP_REASONS[cause])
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
        planned, (folder, snapshot) = self._trial_table.plan[trial], self._trial_table.open(trial)
        is_pruned = snapshot is not None and not self._pruner.takes_up(
            planned, self._trial_table.logs_of(trial), self._job.monitor, snapshot.mode
        )
        if is_pruned:
            self._trial_table.note_stop(trial, "pruned")
        rungs = self._pruner.rungs(planned)
        self.errands.on_open(trial)
        order = trial, decision.attempt, planned.spec, folder, snapshot, rungs, is_pruned
        self._crew.send(slot, messages.OpenTrial(*order, self._scheduler.waiting_like(trial)))
        if not self._job.holds_trials:
            self._announce(slot, trial, planned.spec.options["epochs"])

    def _announce(self, slot: int, trial: int, epochs: int) -> None:
        self._watch(progress.TrialStarted(self._spec(trial).name, self._device(slot), epochs, slot))

    def _abandon(self, decision: decisions.Abandon) -> Trial:
        slot, trial, error = decision.slot, decision.trial, self._trouble
        device = self._device(slot) if slot >= 0 else None
        if decision.cause in _STOP_REASONS:
            return self._trial_table.cut_off(trial, device, _STOP_REASONS[decision.cause])
        if decision.cause is decisions.Cause.OUT_OF_MEMORY:
            error = hardware_errors.too_large(self._spec(trial), self._crew.placements[slot], error)
        return self._trial_table.lost(trial, device, error)

    def _spec(self, trial: int) -> TrialSpec:
        return self._trial_table.plan[trial].spec

    def _device(self, slot: int) -> str:
        return self._crew.placements[slot].label
