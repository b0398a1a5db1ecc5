"""A worker's loop, which obeys the coordinator's commands."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from manyfit.scheduler import decisions, events
from manyfit.serialization import Failure
from manyfit.system.stopwatch import spending
from manyfit.training.batches import gpu_feed
from manyfit.training.compat.keras_api import BACKEND
from manyfit.training.engines import recall
from manyfit.training.engines.selection import Engines
from manyfit.training.spec import messages
from manyfit.training.spec.trial import Serialized
from manyfit.training.trainer.control import TrialControl
from manyfit.training.trainer.identity import identity_of, take_over
from manyfit.training.trainer.live_trial import LiveTrial
from manyfit.training.trainer.member_handlers import carry_out
from manyfit.training.trainer.meter import Meter
from manyfit.training.trainer.trial_setup import TrialSetup, circumstances_of
from manyfit.workers import output_marks
from manyfit.workers.context import current
from manyfit.workers.gpu_check import require_gpu

#: The share of a CPU worker's time that collecting the garbage between trials may take.
_SHARE_FOR_COLLECTING = 0.02


def run_job(connection: messages.Connection) -> None:
    """Work for one run, from its `Job` to its `Quit`."""
    with contextlib.ExitStack() as stack:
        if BACKEND == "jax":
            from manyfit.training.engines.jax import compiling, threefry

            stack.enter_context(threefry.unrolled())
            if current().devices != ("cpu",):
                stack.enter_context(compiling.with_a_cache())
        gc.collect()
        gc.freeze()  # What is left will stay, and need not be scanned after every trial.
        stack.callback(gc.unfreeze)
        stack.callback(gpu_feed.forget)
        connection.send(messages.Ready())
        if isinstance(job := connection.receive(), messages.Job):
            trainer = Trainer(connection, job)
            while trainer.obey_next():
                pass


class Trainer:
    """Opens, advances and closes the trials of one job.

    Args:
        is_inline: Whether this runs in the caller, where a trial's error leaves `obey_next`.
    """

    def __init__(
        self, connection: messages.Connection, job: messages.Job, *, is_inline: bool = False
    ) -> None:
        output_marks.address(job.logs)
        self._connection, self._job, self._is_inline = connection, job, is_inline
        self._data = job.data.open()
        self._engines = Engines(job.engine, job.tuning)
        self._control = TrialControl(connection, self._engines, raises=is_inline)
        self._has_gpus = not is_inline and current().devices != ("cpu",)
        #: The trials that have been opened since the last collection of garbage, or were live then.
        self._uncollected = 0
        self._next_collection = 0.0

    def obey_next(self) -> bool:
        """Wait for a command and carry it out. Return False when it is time to leave."""
        control, trials = self._control, self._control.trials
        match control.deferred.popleft() if control.deferred else self._connection.receive():
            case messages.Quit():
                return False
            case messages.OpenTrial() as order if self._can_use_its_gpus(order):
                self._open(order)
            # A trial that is not here has ended while the command was on its way.
            case decisions.Advance(_, numbers, to_epoch):
                self._advance([trials[n] for n in numbers if n in trials], to_epoch)
            case messages.RunCommands(number, commands) if number in trials:
                self._run_commands(trials[number], commands)
            case messages.TakeOver(number) as handed if number in trials:
                with control.scope(trials[number]), spending("building"):
                    take_over(trials[number], handed)
            case decisions.Stop(trial=number) if number in trials:
                trials[number].stop()
                control.finish(trials[number])
            case decisions.Close(trial=number):
                control.release(number)
        if self._job.holds_trials or self._is_inline:  # The caller may write to its arrays now.
            gpu_feed.forget()
        return True

    def _can_use_its_gpus(self, order: messages.OpenTrial) -> bool:
        """Check the GPUs only when there is a trial, since asking takes some of their memory."""
        try:
            if self._has_gpus:
                require_gpu()
        except Exception as error:
            failure = Failure.capture(error)
            self._connection.send(messages.GpuUnusable(order.trial, order.attempt, failure))
            return False
        return True

    def _open(self, order: messages.OpenTrial) -> None:
        control, send = self._control, self._connection.send
        self._collect_garbage()
        with control.reporting_failure(order.trial, order.attempt):
            meter = Meter(order.trial, order.attempt, send) if self._has_gpus else None
            with spending("building"):
                setup = TrialSetup(order, self._job, is_inline=self._is_inline)
                trial = setup.build(self._data, meter, send)
            if isinstance(trial, messages.Finished):
                control.send_warnings()
                send(trial)
                return
            control.trials[order.trial] = trial
            with trial.global_state.entered(), spending("compiling"):
                circumstances = circumstances_of(trial, is_inline=self._is_inline)
                # Callbacks begin before the first trace, but a data set's code runs in between.
                with recall.looking_once() if trial.has_arrays else contextlib.nullcontext():
                    group = self._engines.admit(trial, circumstances)
                identity = self._identify(trial)
            control.send_warnings()
            control.send_observations(trial)
            opened = trial.id, trial.attempt, trial.epoch, group.key, group.size
            if identity is None:
                trial.order = replace(trial.order, milestones=())
                send(events.Opened(*opened))
            else:
                send(messages.Identified(*opened, identity=identity))

    def _collect_garbage(self) -> None:
        """An ended trial's model is full of cycles, and may hold much of a GPU."""
        live, began = len(self._control.trials), time.monotonic()
        is_due = self._has_gpus or began >= self._next_collection
        if self._uncollected > live and is_due and not self._is_inline:
            gc.collect()
            self._uncollected = live
            self._next_collection = began + (time.monotonic() - began) / _SHARE_FOR_COLLECTING
        self._uncollected += 1

    def _identify(self, trial: LiveTrial) -> str | None:
        """Return the identity of a trial that may share its epochs with others."""
        is_apart = trial.is_held or trial.is_resumed or trial.spec.is_scripted
        if is_apart or not self._job.has_many_trials:
            return None
        computation = self._engines.computation(trial)
        return computation and identity_of(trial, computation, self._data)

    def _advance(self, trials: list[LiveTrial], to_epoch: int | None) -> None:
        control = self._control
        with spending("training"):
            self._engines.train(trials, sys.maxsize if to_epoch is None else to_epoch, control)
        for trial in filter(control.is_live, trials):
            if trial.is_over:
                control.finish(trial)
            else:
                control.pause(trial)

    def _run_commands(self, trial: LiveTrial, commands: Sequence[Serialized]) -> None:
        with self._control.scope(trial):
            trial.callbacks.on_train_begin()  # This restores a snapshot, if there is one.
            answers = [self._answer(trial, command) for command in commands]
            self._connection.send(messages.CommandsDone(trial.id, trial.attempt, answers))

    def _answer(self, trial: LiveTrial, command: Serialized) -> Any:
        """Return a command's answer or its failure, which is the sender's and ends no trial."""
        try:
            return carry_out(command.open(), trial, self._engines)
        except Exception as error:
            return Failure.capture(error)
