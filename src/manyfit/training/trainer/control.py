"""Stops, prunes, checkpoints and ends a worker's trials, and tells the coordinator of them."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from manyfit.scheduler import decisions, events
from manyfit.serialization import Failure
from manyfit.serialization.inheritance import take_warnings
from manyfit.system.stopwatch import spending, take_seconds
from manyfit.training.engines.base import Control
from manyfit.training.engines.selection import Engines
from manyfit.training.spec import messages
from manyfit.training.spec.errors import SetupError, SkipTrial
from manyfit.training.trainer import finishing
from manyfit.training.trainer.identity import metric_values
from manyfit.training.trainer.live_trial import LiveTrial
from manyfit.workers import output_marks


class TrialControl(Control[LiveTrial]):
    """The `Control` of a worker, which holds its live trials.

    With `raises`, a trial's error is not reported but raised.
    """

    def __init__(self, connection: messages.Connection, engines: Engines, *, raises: bool) -> None:
        self._connection, self._engines, self._raises = connection, engines, raises
        self.trials: dict[int, LiveTrial] = {}
        #: The commands that came during a training, and have yet to be obeyed.
        self.deferred: deque[Any] = deque()
        #: The trial in whose scope this thread is.
        self._inside: LiveTrial | None = None

    @contextlib.contextmanager
    def scope(self, trial: LiveTrial) -> Iterator[None]:
        if self._inside is trial:  # The stock engine calls back from inside `Model.fit`.
            yield
            return
        self._inside = trial
        try:
            with self.reporting_failure(trial.id, trial.attempt), trial.global_state.entered():
                yield
        finally:
            self._inside = None

    def is_live(self, trial: LiveTrial) -> bool:
        return self.trials.get(trial.id) is trial

    def between_steps(self, trial: LiveTrial) -> None:
        if trial.meter:
            trial.meter.tick()
        while self._connection.poll():
            self._defer(self._connection.receive())

    def after_epoch(self, trials: Sequence[LiveTrial]) -> None:
        """Report all before any is judged, so that a group's first is compared with its last."""
        reports = [(trial, _report_of_the_epoch(trial)) for trial in trials]
        for trial, logged in reports:
            with self._guard(trial):
                while trial.warnings:
                    self._connection.send(messages.Warned(trial.warnings.pop()))
                self._connection.send(logged)
        for trial, logged in reports:
            # Pruning comes first: from an earlier checkpoint, a retry would pass the rung unjudged.
            if self.is_live(trial) and logged.awaits_verdict and not trial.is_over:
                self._ask_the_pruner(trial, logged)
            is_due = trial.checkpoints.is_due or trial.epoch in trial.order.milestones
            if self.is_live(trial) and not trial.is_over and is_due:
                with self.scope(trial), trial.checkpoints.taking(len(trials)):
                    self._send_checkpoint(trial)
            if self.is_live(trial) and trial.epoch < trial.options["epochs"]:
                self.between_steps(trial)

    def finish(self, trial: LiveTrial) -> None:
        if trial.distribution.is_later_member:  # The first of a model's hosts scores and saves it.
            self.release(trial.id)
            return
        with self.scope(trial), spending("saving"):
            finished = finishing.finish(trial, self._engines)
            self.send_observations(trial)
        self.send_warnings()
        if self.is_live(trial):
            with self._guard(trial):
                if trial.meter:
                    trial.meter.report()  # Validation may have raised the peak.
                self._connection.send(messages.SecondsSpent(take_seconds(), trial.id))
                self._connection.send(finished)
                self.release(trial.id)

    def pause(self, trial: LiveTrial) -> None:
        with self.scope(trial):
            if trial.is_held:
                self._send_checkpoint(trial)
            self._connection.send(messages.SecondsSpent(take_seconds(), trial.id))
            self._connection.send(events.Paused(trial.id, trial.attempt, trial.epoch))

    def release(self, number: int) -> None:
        if trial := self.trials.pop(number, None):
            self._engines.release(trial)
            trial.release_data()

    def send_observations(self, trial: LiveTrial) -> None:
        if observed := trial.observed():
            self._connection.send(observed)

    def send_warnings(self) -> None:
        """Send the warnings that a pool gives when its task ends, which for `fit` is too late."""
        for text in take_warnings():
            self._connection.send(messages.Warned(text))

    @contextlib.contextmanager
    def reporting_failure(self, number: int, attempt: int) -> Iterator[None]:
        """End one trial, and no other, if the block raises."""
        try:
            with output_marks.attributed_to(number):
                yield
        except SkipTrial as skip:
            self.release(number)
            self._connection.send(messages.Skipped(number, attempt, str(skip)))
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if self._raises:
                raise
            trial = self.trials.get(number)
            snapshot, saved = (trial.last_snapshot, trial.saved) if trial else (None, None)
            self.release(number)
            if snapshot:
                self._connection.send(messages.Checkpoint(number, attempt, snapshot))
            failure = Failure.capture(error)
            is_setup_error = isinstance(error, SetupError)
            self._connection.send(messages.Failed(number, attempt, failure, is_setup_error, saved))

    def _guard(self, trial: LiveTrial) -> contextlib.AbstractContextManager[None]:
        """Return a scope for work that needs none of the trial's global state."""
        if self._inside is trial:
            return contextlib.nullcontext()
        return self.reporting_failure(trial.id, trial.attempt)

    def _ask_the_pruner(self, trial: LiveTrial, logged: messages.EpochLogged) -> None:
        self._connection.send(messages.PruneRequest(trial.id, trial.attempt, logged))
        while not isinstance(reply := self._connection.receive(), messages.PruneReply):
            self._defer(reply)
        if not reply.goes_on:
            trial.stop()

    def _send_checkpoint(self, trial: LiveTrial) -> None:
        with spending("saving"):
            if snapshot := trial.snapshot():
                self.send_observations(trial)
                values = metric_values(trial) if trial.epoch in trial.order.milestones else None
                self._connection.send(
                    messages.Checkpoint(trial.id, trial.attempt, snapshot, values)
                )

    def _defer(self, command: Any) -> None:
        """Act on a `Stop` at once, but keep it too: its trial may not be the one that runs."""
        self.deferred.append(command)
        if isinstance(command, decisions.Stop) and command.trial in self.trials:
            self.trials[command.trial].stop()


def _report_of_the_epoch(trial: LiveTrial) -> messages.EpochLogged:
    scorer, is_at_rung = trial.scorer, trial.epoch in trial.order.rungs and not trial.is_over
    standing = scorer.logs[-1], scorer.score(scorer.logs[-1]), scorer.mode
    return messages.EpochLogged(trial.id, trial.attempt, trial.epoch, *standing, is_at_rung)
