"""The compiled engine: the epochs of `Model.fit`, with no Python between the steps."""

from __future__ import annotations

from typing import Any

from manyfit.system.stopwatch import spending
from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.compat import keras_api
from manyfit.training.engines import stock
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tracing import Phase, Tracer, Unsupported
from manyfit.training.trainer.live_trial import LiveTrial


class Compiled:
    """One trial's epoch, in parts, so that a group can go through it together.

    Keras traces a step when it first takes it, and a callback may have changed the model by then.
    So the steps are traced here at the same moments, and again when Keras would trace anew.
    """

    #: Whether its steps draw from a global generator, which is the trial's own only in its turn.
    steps_need_a_turn = False

    def __init__(self, trial: LiveTrial, tracer: Tracer) -> None:
        self._trial, self._tracer = trial, tracer
        self._traced: dict[Phase, tuple[Any, Steps | None]] = {}
        #: Why the last step that could not be traced was refused.
        self.refusal = ""
        self._logs: dict[str, Any] = {}

    def steps(self, phase: Phase) -> Steps | None:
        """None where they cannot be proven the same as Keras's."""
        model = self._trial.model
        # `compile` and `make_train_function(force=True)` replace it; making it traces nothing.
        getattr(model, f"make_{phase}_function")()
        function = getattr(model, f"{phase}_function")
        # On JAX it takes the variables as arguments, so freezing a layer has it traced anew.
        key = function, keras_api.BACKEND == "jax" and list(map(id, model.trainable_variables))
        if phase not in self._traced or self._traced[phase][0] != key:
            self._traced[phase] = key, self._trace(phase)
            self._trial.check_monitor()
        return self._traced[phase][1]

    def begin_epoch(self) -> Steps | None:
        self._trial.model.reset_metrics()
        self._trial.callbacks.on_epoch_begin(self._trial.epoch)
        return self.steps("train")

    def end_training(self, steps: Steps) -> None:
        steps.sync()
        self._logs = dict(self._trial.model.get_metrics_result())

    def begin_validation(self) -> Steps | None:
        """The steps that are to be taken now, if any are. Else Keras takes them, at once."""
        trial = self._trial
        if not trial.validates_in(trial.epoch):
            return None
        # A hook may change the model before Keras traces it, as only `evaluate` allows for.
        steps = None if trial.callbacks.runs_users_code("on_test_begin") else self.steps("test")
        if steps is None:
            self._log_validation(stock.evaluate(trial, trial.validation, trial.callbacks))
        else:
            trial.callbacks.on_test_begin()
            self.begin_measuring()
        return steps

    def end_validation(self, steps: Steps) -> None:
        logs = self.end_measuring(steps)
        self._trial.callbacks.on_test_end(logs)
        self._log_validation(logs)

    def end_epoch(self) -> None:
        self._trial.callbacks.on_epoch_end(self._trial.epoch, self._logs)

    def measure(self, steps: Steps) -> dict[str, Any]:
        """As `Model.evaluate` does, without callbacks."""
        self.begin_measuring()
        for stack in steps.stacks(0):
            steps.run(stack)
        return self.end_measuring(steps)

    def begin_measuring(self) -> None:
        self._trial.model.reset_metrics()

    def end_measuring(self, steps: Steps) -> dict[str, Any]:
        steps.sync()
        return dict(keras_api.plain(self._trial.model.get_metrics_result()))

    def _log_validation(self, logs: dict[str, Any]) -> None:
        self._logs |= {f"val_{name}": value for name, value in logs.items()}

    def _trace(self, phase: Phase) -> Steps | None:
        feed = self._trial.train if phase == "train" else self._trial.validation
        try:
            if not isinstance(feed, ArrayBatches):
                raise Unsupported("the data is not arrays")
            with spending("compiling"):
                return Steps(self._tracer, self._trial, phase, feed)
        except Unsupported as refusal:
            self.refusal = str(refusal)
        except Exception as error:
            # If the fault is the model's, Keras is about to raise it in its own words.
            self.refusal = f"tracing raised {type(error).__name__}"
        return None
