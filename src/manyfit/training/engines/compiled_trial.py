"""One trial on the compiled engine: its traced steps, and the parts of its epoch."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from manyfit.system.stopwatch import spending
from manyfit.training.compat import keras_api
from manyfit.training.engines import stock, support
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import Phase, Trace, TraceRequest, Unsupported
from manyfit.training.spec.tuning import Tuning

#: Raises `Unsupported` if a trial must not take the training steps that have just been traced.
Check = Callable[[Trainable, Steps], None]


class CompiledTrial(abc.ABC):
    """Divides an epoch into parts, so that a group can go through it together.

    Keras traces a step when it first takes it, and a callback may have changed the model by then.
    So the steps are traced here at the same moments, and again when Keras would trace anew.
    """

    #: Whether steps draw from a global generator, which is the trial's own only in its scope.
    steps_need_scope = False

    def __init__(
        self, trial: Trainable, circumstances: Circumstances, tuning: Tuning, check: Check | None
    ) -> None:
        self.trial, self.circumstances, self.tuning, self._check = (
            trial,
            circumstances,
            tuning,
            check,
        )
        #: Why the steps of a phase could not be traced.
        self.refusals: dict[Phase, str] = {}
        #: False for a trial that is in a group only because a population advances in step.
        self.wants_a_group = False
        #: The most trials with which this one has been stacked, and has read its batches.
        self.largest_stack = self._largest_group = 1
        self._traced: dict[Phase, tuple[Any, Steps | None]] = {}
        self._last_trained: Steps | None = None
        self._logs: Logs = {}

    @abc.abstractmethod
    def trace(self, request: TraceRequest) -> Trace:
        """Trace one step on this backend. Raise `Unsupported`, or the model's own error."""

    def steps(self, phase: Phase) -> Steps | None:
        """Return the steps of a phase, or None where they cannot be proven the same as Keras's."""
        model = self.trial.model
        # `compile` and `make_train_function(force=True)` replace it; making it traces nothing.
        getattr(model, f"make_{phase}_function")()
        function = getattr(model, f"{phase}_function")
        # On JAX it takes the variables as arguments, so freezing a layer has it traced anew.
        key = function, keras_api.BACKEND == "jax" and list(map(id, model.trainable_variables))
        if phase not in self._traced or self._traced[phase][0] != key:
            self._traced[phase] = key, self._trace_steps(phase)
            self.trial.on_traced()
        return self._traced[phase][1]

    def begin_epoch(self) -> Steps | None:
        self.trial.model.reset_metrics()
        self.trial.callbacks.on_epoch_begin(self.trial.epoch)
        return self.steps("train")

    def end_training(self, steps: Steps, group_size: int) -> None:
        steps.sync()
        self._logs, self._last_trained = dict(self.trial.model.get_metrics_result()), steps
        if self.wants_a_group or self.largest_stack > 1:
            self._largest_group = max(self._largest_group, group_size)

    def begin_validation(self) -> Steps | None:
        """Return the steps that are to be taken now. Without them, Keras validates at once."""
        trial = self.trial
        if trial.validation is None or not trial.validates_in(trial.epoch):
            return None
        # A hook may change the model before Keras traces it, as only `evaluate` allows for.
        steps = None if trial.callbacks.runs_users_code("on_test_begin") else self.steps("test")
        if steps is None:
            self._log_validation(stock.evaluate(trial.model, trial.validation, trial.callbacks))
        else:
            trial.callbacks.on_test_begin()
            self.begin_evaluating()
        return steps

    def end_validation(self, steps: Steps) -> None:
        logs = self.end_evaluating(steps)
        self.trial.callbacks.on_test_end(logs)
        self._log_validation(logs)

    def end_epoch(self) -> None:
        self.trial.callbacks.on_epoch_end(self.trial.epoch, self._logs)

    def evaluate(self, steps: Steps) -> Logs:
        """Do what `Model.evaluate` does without callbacks."""
        self.begin_evaluating()
        for chunk in steps.chunks(0):
            steps.run(chunk)
        return self.end_evaluating(steps)

    def begin_evaluating(self) -> None:
        self.trial.model.reset_metrics()

    def end_evaluating(self, steps: Steps) -> Logs:
        steps.sync()
        return dict(keras_api.plain(self.trial.model.get_metrics_result()))

    def describe(self) -> tuple[str, str]:
        """Return the name of the way in which the trial has trained, and the details."""
        if self.largest_stack > 1:
            return "fused", f"stacked into one program, in a group of {self.largest_stack}"
        steps = self._last_trained or self._traced.get("train", (None, None))[1]
        how = "many steps to a call"
        if steps is not None and steps.length == 1:
            how = "one step to a call, since a loop would be no faster here"
        if refusal := self.refusals.get("test"):
            how += f"; Keras validates, since {refusal}"
        if self._largest_group == 1:
            return "compiled", how
        if steps is not None and steps.why_not_stacked:
            how += f"; no stacking: {steps.why_not_stacked}"
        return "fused", f"each batch read once for a group of {self._largest_group}; {how}"

    def _log_validation(self, logs: Logs) -> None:
        self._logs |= {f"val_{name}": value for name, value in logs.items()}

    def _trace_steps(self, phase: Phase) -> Steps | None:
        trial = self.trial
        data = trial.train if phase == "train" else trial.validation
        self.refusals.pop(phase, None)
        try:
            if data is None or data.chunk_source is None:
                raise Unsupported(support.NO_CHUNKS)
            with spending("compiling"):
                steps = Steps(
                    self.trace,
                    trial.model,
                    phase,
                    data.chunk_source,
                    self.tuning,
                    may_keep_data=not self.circumstances.is_retry,
                )
                if self._check and phase == "train":
                    self._check(trial, steps)
                return steps
        except Unsupported as refusal:
            self.refusals[phase] = str(refusal)
        except Exception as error:
            # If the fault is the model's, Keras is about to raise it in its own words.
            self.refusals[phase] = f"tracing raised {type(error).__name__}"
        return None
