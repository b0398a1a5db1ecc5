"""Holds a worker's resident trials, and obeys the coordinator."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import deque
from collections.abc import Iterator
from typing import Any

from manyfit.scheduler import decisions, events
from manyfit.serialization import Failure
from manyfit.serialization.inheritance import take_warnings
from manyfit.system.stopwatch import spending, take_seconds
from manyfit.training.batches import chunks
from manyfit.training.compat.keras_api import BACKEND
from manyfit.training.engines import Engine, advance
from manyfit.training.spec import messages
from manyfit.training.spec.errors import SetupError, SkipTrial
from manyfit.training.spec.trial import Serialized
from manyfit.training.trainer.checkpoints import Checkpoints
from manyfit.training.trainer.live_trial import LiveTrial
from manyfit.training.trainer.member_handlers import carry_out
from manyfit.training.trainer.meter import Meter
from manyfit.workers import output_marks
from manyfit.workers.context import current
from manyfit.workers.gpu_check import require_gpu


class Trainer:
    """With `raises`, a trial's error is not reported but leaves through `obey_next`."""

    def __init__(self, line: messages.Connection, *, raises: bool = False) -> None:
        self._line, self._raises = line, raises
        self._residents: dict[int, Engine] = {}
        #: What came while looking for a `Stop`.
        self._deferred: deque[Any] = deque()
        #: The epochs for which trials on the compiled engine await a verdict.
        self._at_rung: list[tuple[messages.EpochLogged, Checkpoints]] = []
        #: Of the resident trials, where this is a worker with GPUs.
        self._meters: dict[int, Meter] = {}
        self._has_gpus = not raises and current().devices != ("cpu",)
        self._has_garbage = False

    def serve(self) -> None:
        with contextlib.ExitStack() as stack:
            if BACKEND == "jax":
                from manyfit.training.engines.jax import threefry

                stack.enter_context(threefry.unrolled())
            gc.collect()
            gc.freeze()  # What is left will stay, and need not be scanned after every trial.
            stack.callback(gc.unfreeze)
            stack.callback(chunks.forget)
            self._line.send(messages.Ready())
            while self.obey_next():
                pass

    def obey_next(self) -> bool:
        """Wait for a command and carry it out. False when it is time to leave."""
        command = self._deferred.popleft() if self._deferred else self._line.receive()
        match command:
            case messages.Quit():
                return False
            case messages.Job():
                output_marks.address(command.logs)
                self._job, self._data = command, command.data.open()
            case messages.OpenTrial() if self._is_fit(command):
                self._open(command)
            case decisions.Advance(_, trials, to_epoch):
                group = [self._residents[trial] for trial in trials if trial in self._residents]
                self._advance(group, to_epoch)
            case _ if command.trial in self._residents:  # Else it ended while this was on its way.
                self._tend(self._residents[command.trial], command)
        if self._job.holds_trials or self._raises:  # The caller's code may run before the next.
            chunks.forget()
        return True

    def _is_fit(self, order: messages.OpenTrial) -> bool:
        """Not before there is a trial: asking takes memory of the GPU."""
        try:
            if self._has_gpus:
                require_gpu()
        except Exception as error:
            self._line.send(
                messages.GpuUnusable(order.trial, order.attempt, Failure.capture(error))
            )
            return False
        return True

    def _open(self, order: messages.OpenTrial) -> None:
        if self._has_garbage and not self._raises:
            gc.collect()  # The last model is full of cycles, and may hold much of a GPU.
            self._has_garbage = False
        with self._reporting_failure(order.trial, order.attempt):
            if self._has_gpus:
                self._meters[order.trial] = Meter(order.trial, order.attempt, self._line.send)
            on_epoch = functools.partial(self._on_epoch, Checkpoints(self._send_checkpoint))
            trial = LiveTrial(order, on_epoch, functools.partial(self._between_steps, order.trial))
            with trial.global_state.entered(), spending("building"):
                trial.build(self._job, self._data, is_inline=self._raises)
                with spending("compiling"):
                    engine = Engine(trial, self._job.engine)
            self._residents[trial.id] = engine
            self._pass_on_warnings()
            self._report_observations(trial)
            self._line.send(
                events.Opened(
                    trial.id, trial.attempt, trial.epoch, engine.program, engine.group_size
                )
            )

    def _advance(self, group: list[Engine], to_epoch: int | None) -> None:
        with spending("training"):
            advance(group, to_epoch, self._turn, self._judge, self._finish)
        for engine in group:
            trial = engine.trial
            if trial.id not in self._residents:
                continue
            if trial.is_over:
                self._finish(engine)
            else:
                self._pause(engine)

    def _pause(self, engine: Engine) -> None:
        trial = engine.trial
        with self._turn(engine):
            if self._job.holds_trials:
                with spending("saving"):
                    if snapshot := trial.snapshot():
                        self._send_checkpoint(
                            messages.Checkpoint(trial.id, trial.attempt, snapshot)
                        )
            self._line.send(messages.SecondsSpent(take_seconds()))
            self._line.send(events.Paused(trial.id, trial.attempt, trial.epoch))

    def _tend(self, engine: Engine, command: Any) -> None:
        trial = engine.trial
        match command:
            case decisions.Close():
                self._let_go(trial.id)
            case decisions.Stop():
                trial.stop()
                self._finish(engine)
            case messages.RunCommands(_, errands):
                with self._turn(engine):
                    trial.callbacks.on_train_begin()  # Which restores a snapshot.
                    outcomes = [_outcome_of(errand, engine) for errand in errands]
                    self._line.send(messages.CommandsDone(trial.id, trial.attempt, outcomes))

    def _finish(self, engine: Engine) -> None:
        trial = engine.trial
        if trial.distribution.only_helps:  # Of a model's hosts, the first scores and saves it.
            self._let_go(trial.id)
            return
        finished = None
        with self._turn(engine), spending("saving"):
            finished = trial.finish(engine.name, engine.reason, engine.evaluate)
            self._report_observations(trial)
        self._pass_on_warnings()
        if finished is not None:
            with self._reporting_failure(trial.id, trial.attempt):
                if trial.id in self._meters:
                    self._meters[trial.id].report()  # Validation may have raised its peak.
                self._line.send(messages.SecondsSpent(take_seconds()))
                self._line.send(finished)
                self._let_go(trial.id)

    def _let_go(self, trial: int) -> Engine | None:
        self._meters.pop(trial, None)
        self._has_garbage = True
        if engine := self._residents.pop(trial, None):
            engine.is_gone = True
            engine.trial.let_go_of_data()
        return engine

    def _on_epoch(self, checkpoints: Checkpoints, logged: messages.EpochLogged) -> None:
        engine = self._residents[logged.trial]
        while engine.trial.notices:
            self._line.send(messages.Warned(engine.trial.notices.pop()))
        self._line.send(logged)
        if logged.awaits_verdict and engine.compiled:
            self._at_rung.append((logged, checkpoints))
        else:
            self._close_epoch(engine.trial, logged, checkpoints)

    def _judge(self) -> None:
        """A whole group at once, so that its first trial is compared with its last."""
        at_rung, self._at_rung = self._at_rung, []
        for logged, checkpoints in at_rung:
            if engine := self._residents.get(logged.trial):
                with self._turn(engine):
                    self._close_epoch(engine.trial, logged, checkpoints)

    def _close_epoch(
        self, trial: LiveTrial, logged: messages.EpochLogged, checkpoints: Checkpoints
    ) -> None:
        """The verdict first: from a checkpoint before it, a retry would pass the rung unjudged."""
        if logged.awaits_verdict and not trial.is_over:
            self._line.send(messages.PruneRequest(logged.trial, logged.attempt, logged))
            if not self._verdict().goes_on:
                trial.stop()
        with spending("saving"):
            checkpoints.on_epoch_end(trial)

    def _verdict(self) -> messages.PruneReply:
        """A stock trial waits inside `Model.fit`, since leaving that would disturb its data."""
        while not isinstance(command := self._line.receive(), messages.PruneReply):
            self._defer(command)
        return command

    def _send_checkpoint(self, checkpoint: messages.Checkpoint) -> None:
        self._report_observations(self._residents[checkpoint.trial].trial)
        self._line.send(checkpoint)

    def _report_observations(self, trial: LiveTrial) -> None:
        if observed := trial.observed():
            self._line.send(observed)

    def _pass_on_warnings(self) -> None:
        """A pool would give them when the task ends, which for `fit` is too late."""
        for text in take_warnings():
            self._line.send(messages.Warned(text))

    def _between_steps(self, trial: int) -> None:
        """Look for a `Stop`. It stays in line, as its trial may not be the one that runs."""
        if trial in self._meters:
            self._meters[trial].tick()
        while self._line.poll():
            self._defer(self._line.receive())

    def _defer(self, command: Any) -> None:
        self._deferred.append(command)
        if isinstance(command, decisions.Stop) and command.trial in self._residents:
            self._residents[command.trial].trial.stop()

    @contextlib.contextmanager
    def _turn(self, engine: Engine) -> Iterator[None]:
        """Work on one trial, whose error ends that trial alone."""
        trial = engine.trial
        with self._reporting_failure(trial.id, trial.attempt), trial.global_state.entered():
            yield

    @contextlib.contextmanager
    def _reporting_failure(self, trial: int, attempt: int) -> Iterator[None]:
        try:
            with output_marks.turn_of(trial):
                yield
        except SkipTrial as skip:
            self._let_go(trial)
            self._line.send(messages.Skipped(trial, attempt, str(skip)))
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if self._raises:
                raise
            saved = None
            if engine := self._let_go(trial):
                saved = engine.trial.saved
                if snapshot := engine.trial.last_snapshot:
                    self._line.send(messages.Checkpoint(trial, attempt, snapshot))
            failure, is_setup = Failure.capture(error), isinstance(error, SetupError)
            self._line.send(messages.Failed(trial, attempt, failure, is_setup, saved))


def _outcome_of(errand: Serialized, engine: Engine) -> Any:
    """A mistake in an errand is its sender's, and does not end the trial."""
    try:
        return carry_out(errand.open(), engine)
    except Exception as error:
        return Failure.capture(error)
