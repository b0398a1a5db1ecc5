"""One trial on the compiled engine: its steps, and the parts of its epoch."""

from __future__ import annotations

import abc
import hashlib
from typing import Any

from manyfit.training.batches.base import ChunkSource
from manyfit.training.compat import keras_api
from manyfit.training.engines import stock
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.runner import Runner
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import Phase, Trace, TraceRequest
from manyfit.training.spec.tuning import Tuning


class CompiledTrial(abc.ABC):
    """Divides an epoch into parts, so that a group can go through it together.

    Each backend's subclass makes this a `Tracer`.
    """

    forms_at_first_sight = 32
    has_loaders = False

    def __init__(self, trial: Trainable, circumstances: Circumstances, tuning: Tuning) -> None:
        self.trial, self.circumstances, self.tuning = trial, circumstances, tuning
        assert trial.train.chunk_source is not None
        self.training = Steps(trial, "train", trial.train.chunk_source, self, tuning)
        source = trial.validation.chunk_source if trial.validation else None
        #: None if there is no validation data, or only Keras can read it.
        self.validation = Steps(trial, "test", source, self, tuning) if source else None
        #: False for a trial that is in a group only because a population advances in step.
        self.wants_a_group = False
        #: The most trials with which this one has been stacked, and has read its batches.
        self.largest_stack = self._largest_group = 1
        self._validations = 0
        self._logs: Logs = {}

    # What differs between the backends:

    @property
    def keras_runs_python(self) -> bool:
        return False

    @abc.abstractmethod
    def trace(self, request: TraceRequest) -> Trace: ...

    @abc.abstractmethod
    def keras_step(self, phase: Phase, batch: Any) -> Any: ...

    @abc.abstractmethod
    def upload(self, array: Any) -> Any: ...

    @abc.abstractmethod
    def build(self, batch: Any) -> None:
        """Make the variables that `fit` and `evaluate` make before their first callback."""

    @abc.abstractmethod
    def logs_without_steps(self, steps: Steps) -> Logs:
        """Return what Keras logs for an epoch before which the data has run out."""

    def set_mode(self, phase: Phase) -> None:
        """Tell the model which steps come next."""
        return

    def start_a_loader(self) -> None:
        return

    # The parts of a training, in their order:

    def begin_training(self) -> None:
        self._open(self.training.source)
        self.trial.callbacks.on_train_begin()

    def prepare(self, steps: Steps) -> None:
        self.set_mode(steps.phase)
        steps.prepare()

    def begin_epoch(self) -> Runner:
        self.trial.model.reset_metrics()
        self.trial.callbacks.on_epoch_begin(self.trial.epoch)
        self.prepare(self.training)
        return Runner(self, self.training, self.trial.epoch)

    def end_steps(self, runner: Runner, group_size: int) -> None:
        self._logs = runner.end()
        self.set_mode("test")
        if self.wants_a_group or self.largest_stack > 1:
            self._largest_group = max(self._largest_group, group_size)

    def begin_validation(self) -> Runner | None:
        """Return the runner that is to validate now. Without one, Keras validates at once."""
        trial = self.trial
        if trial.validation is None or not trial.validates_in(trial.epoch):
            return None
        if self.validation is None:
            self._log_validation(stock.evaluate(trial.model, trial.validation, trial.callbacks))
            return None
        self._open(self.validation.source)
        trial.model.stop_evaluating = False
        trial.callbacks.on_test_begin()
        return self._begin_evaluating(self.validation)

    def end_validation(self, runner: Runner) -> None:
        logs = keras_api.pythonified(runner.end())
        self.trial.callbacks.on_test_end(logs)
        self._log_validation(logs)

    def end_epoch(self) -> None:
        self.trial.callbacks.on_epoch_end(self.trial.epoch, self._logs)

    def pause(self) -> None:
        for steps in filter(None, (self.training, self.validation)):
            steps.source.pause()

    def close(self) -> None:
        for steps in filter(None, (self.training, self.validation)):
            steps.source.close()
        del self.training, self.validation  # They refer to this, and would keep the data alive.

    def evaluate(self, steps: Steps) -> Logs:
        """Do what `Model.evaluate` does without callbacks, on steps that have no hooks."""
        self.trial.model.stop_evaluating = False
        runner = self._begin_evaluating(steps)
        runner.begin()
        for chunk in runner.chunks(runner.announce):
            runner.take(chunk, lambda trial: None)
        return keras_api.pythonified(runner.end())

    def computation(self) -> str | None:
        parts = [self.training.computation]
        if self.trial.validation is not None:
            parts.append(self.validation.computation if self.validation else None)
        return None if None in parts else hashlib.sha256(repr(parts).encode()).hexdigest()

    def describe(self) -> tuple[str, str]:
        """Return the name of the way in which the trial has trained, and the details."""
        name, how = self._way()
        return name, "; ".join([how, *self.training.shared])

    def _way(self) -> tuple[str, str]:
        if self.largest_stack > 1:
            return "fused", f"stacked into one program, in a group of {self.largest_stack}"
        steps = self.training
        if reason := steps.why_keras_steps:
            return "keras", reason
        how = "many steps to a call"
        if steps.hooks.are_loud:
            how = "one step to a call, since a callback runs between the batches"
        elif steps.usual and steps.usual.length == 1:
            how = "one step to a call, since a loop would be no faster here"
        if self.validation and (reason := self.validation.why_keras_steps):
            how += f"; Keras validates, since {reason}"
        if self._largest_group == 1:
            return "compiled", how
        if steps.why_not_stacked:
            how += f"; no stacking: {steps.why_not_stacked}"
        return "fused", f"{steps.together} a group of {self._largest_group}; {how}"

    def _open(self, source: ChunkSource) -> None:
        source.open(self.trial.model, self.trial)
        if keras_api.unbuilt_parts(self.trial.model) and (samples := source.samples()):
            self.build(samples[0])

    def _begin_evaluating(self, steps: Steps) -> Runner:
        self.trial.model.reset_metrics()
        self.prepare(steps)
        runner = Runner(self, steps, self._validations)
        assert self.trial.validation is not None
        self._validations += not self.trial.validation.is_stateless
        return runner

    def _log_validation(self, logs: Logs) -> None:
        self._logs |= {f"val_{name}": value for name, value in logs.items()}
