"""One trial on the compiled engine: its steps, and the parts of its epoch."""

from __future__ import annotations

import abc
import copy
import hashlib
from typing import Any, cast

from manyfit.training.batches.base import ChunkSource
from manyfit.training.compat import keras_api
from manyfit.training.compat.metrics import reset_metrics
from manyfit.training.engines import stock
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.frozen.cut import Cut, Cutter
from manyfit.training.engines.frozen.part import is_exposed
from manyfit.training.engines.runner import Runner
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import Phase, Trace, TraceRequest
from manyfit.training.spec.tuning import Tuning

#: Callbacks may outdate the cuts of a model so often. Then it trains whole.
_MOST_CUTS = 8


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
        self.stack_width: int | None = None
        #: Cuts the model, if the engine wants that, and the cut in force for each phase.
        self.cutter: Cutter | None = None
        self.cuts: dict[Phase, Cut] = {}
        self._cuts_left = dict[Phase, int](train=_MOST_CUTS, test=_MOST_CUTS)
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

    def prepare(self, steps: Steps) -> Steps:
        """Trace the steps, or return others that take their place from now on."""
        phase = steps.phase
        self.set_mode(phase)
        if (cut := self.cuts.get(phase)) and cut.is_current():
            # Steps of the whole model may write to weights that validation only reads.
            cut.refresh(reads_weights=is_exposed(self.trial) or "train" not in self.cuts)
            steps.prepare()
            if not steps.refusal:
                return steps
        if cut:
            del self.cuts[phase]
            steps = self._replace(
                steps, Steps(self.trial, phase, cut.source.source, self, self.tuning)
            )
        if self._cuts_left[phase] and (head := self._cut(steps)):
            self._cuts_left[phase] -= 1
            return self._replace(steps, head)
        self._cuts_left[phase] = 0
        steps.prepare()
        return steps

    def begin_epoch(self) -> Runner:
        self.stack_width = None
        reset_metrics(self.trial.model)
        self.trial.callbacks.on_epoch_begin(self.trial.epoch)
        return Runner(self, self.prepare(self.training), self.trial.epoch)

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
        self.cutter, self.cuts = None, {}
        del self.training, self.validation  # They refer to this, and would keep the data alive.

    def evaluate(self, steps: Steps) -> Logs:
        """Do what `Model.evaluate` does without callbacks, on steps that have no hooks."""
        self.trial.model.stop_evaluating = False
        if cut := self.cuts.get("test"):
            cut.doubt()
        runner = self._begin_evaluating(steps)
        runner.begin()
        for chunk in runner.chunks(runner.announce):
            runner.take(chunk, lambda trial: None)
        return keras_api.pythonified(runner.end())

    def computation(self) -> str | None:
        parts: list[Any] = [self.training.computation]
        if self.trial.validation is not None:
            parts.append(self.validation.computation if self.validation else None)
        frozen = [(phase, cut.source.part.fingerprint) for phase, cut in sorted(self.cuts.items())]
        return None if None in parts else hashlib.sha256(repr(parts + frozen).encode()).hexdigest()

    def describe(self) -> tuple[str, str]:
        """Return the name of the way in which the trial has trained, and the details."""
        name, how = self._way()
        frozen = [cut.describe()] if (cut := self.cuts.get("train")) else []
        return name, "; ".join([how, *frozen, *self.training.shared])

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

    def _cut(self, steps: Steps) -> Steps | None:
        """Return the traced steps of the model's head, if its frozen part can be kept apart."""
        if not (self.cutter and self.cutter.may_cut(steps)):
            return None
        if "layers" in keras_api.unbuilt_parts(self.trial.model):
            steps.prepare()  # TensorFlow builds them as it traces.
        if (cut := self.cutter.cut(steps, self)) is None:
            return None
        tracer = copy.copy(self)
        tracer.trial = cast(Trainable, _WithModel(self.trial, cut.head))
        head = Steps(self.trial, steps.phase, cut.source, tracer, self.tuning, cut.head)
        head.prepare()
        if head.refusal or head.computation is None:
            return None
        self.cuts[steps.phase] = cut
        return head

    def _replace(self, old: Steps, new: Steps) -> Steps:
        new.taken, new.last_epoch_logs = old.taken, old.last_epoch_logs
        if new.phase == "train":
            self.training = new
        else:
            self.validation = new
        return new

    def _open(self, source: ChunkSource) -> None:
        source.open(self.trial.model, self.trial)
        if keras_api.unbuilt_parts(self.trial.model) and (samples := source.samples()):
            self.build(samples[0])

    def _begin_evaluating(self, steps: Steps) -> Runner:
        reset_metrics(self.trial.model)
        runner = Runner(self, self.prepare(steps), self._validations)
        assert self.trial.validation is not None
        self._validations += not self.trial.validation.is_stateless
        return runner

    def _log_validation(self, logs: Logs) -> None:
        self._logs |= {f"val_{name}": value for name, value in logs.items()}


class _WithModel:
    """A trial as the tracer of its head sees it."""

    def __init__(self, trial: Trainable, model: Any) -> None:
        self._trial, self.model = trial, model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)
