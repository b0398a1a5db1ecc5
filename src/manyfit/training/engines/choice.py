"""Which engine trains a trial, and why."""

from __future__ import annotations

import hashlib
import sys
from typing import Any

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.compat import keras_api
from manyfit.training.compat.keras_api import BACKEND, keras
from manyfit.training.engines import stock
from manyfit.training.engines.compiled import Compiled
from manyfit.training.engines.group_size import company_for, has_own_hooks
from manyfit.training.engines.steps import Steps
from manyfit.training.trainer.live_trial import LiveTrial


class Engine:
    """A trial and the way that it trains. Stock Keras can take over at the start of any epoch."""

    def __init__(self, trial: LiveTrial, wanted: str) -> None:
        self.trial = trial
        #: Whether its worker has let go of it: at its end, or after an error.
        self.is_gone = False
        self.compiled: Compiled | None = None
        #: The same for trials that may advance as a group.
        self.program: str | None = None
        #: The size of the group that it would like to train in.
        self.group_size = 1
        self.is_fusion_asked_for = wanted == "fused"
        #: The seconds of a step in its last epoch, if that was not stacked.
        self.pace: float | None = None
        self._why_in_turn: str | None = None
        #: The most trials with which it has read its batches, and with which it has been stacked.
        self._largest_group = self._largest_stack = 1
        self._reason = trial.distribution.reason or (
            'engine="keras" was asked for' if wanted == "keras" else _obstacle(trial) or ""
        )
        if self._reason:
            return
        assert isinstance(trial.train, ArrayBatches)
        self.compiled = _compiled(trial)
        trial.callbacks.on_train_begin()
        may_trace_now = not trial.callbacks.runs_users_code("on_epoch_begin")
        if may_trace_now and (steps := self.adopt(self.compiled.steps("train"))):
            identity = repr((steps.fingerprint, trial.train.identity))
            self.program = hashlib.sha256(identity.encode()).hexdigest()
            self.group_size = company_for(trial, steps, is_asked_for=self.is_fusion_asked_for)
            # With `processes=0`, the next builder may change the globals that a trace reads.
            if trial.validation is not None and not has_own_hooks(trial):
                is_traced = self.compiled.steps("test") is not None
                self.group_size = self.group_size if is_traced or self.is_fusion_asked_for else 1

    @property
    def name(self) -> str:
        if self.compiled is None:
            return "keras"
        return "fused" if self._largest_group > 1 else "compiled"

    @property
    def has_been_stacked(self) -> bool:
        return self._largest_stack > 1

    @property
    def reason(self) -> str:
        if self.name != "fused":
            return self._reason
        if self.has_been_stacked:
            return f"stacked into one program, in a group of {self._largest_stack}"
        reason = f"each batch read once for a group of {self._largest_group}; {self._reason}"
        return f"{reason}; no stacking: {self._why_in_turn}" if self._why_in_turn else reason

    def note_epoch(self, steps: Steps, group_size: int, pace: float | None) -> None:
        """Held trials go through an epoch in a group, whether that pays or not."""
        self.pace, self._why_in_turn = pace, steps.refusal
        if self.group_size > 1 or self.is_fusion_asked_for or self.has_been_stacked:
            self._largest_group = max(self._largest_group, group_size)

    def note_stacking(self, size: int) -> None:
        self._largest_stack = max(self._largest_stack, size)

    def hand_over(self, reason: str) -> None:
        """Stock Keras goes on from here."""
        self._reason, self.compiled = reason, None

    def evaluate(self, validation: bool) -> dict[str, Any]:
        """Measure weights that no epoch has, on the validation data or else the training data."""
        trial, compiled = self.trial, self.compiled
        # A hook of the first validation may change the model, so Keras must not have traced it.
        may_trace = validation and not trial.callbacks.runs_users_code("on_test_begin")
        if compiled and may_trace and (steps := compiled.steps("test")):
            return {f"val_{name}": value for name, value in compiled.measure(steps).items()}
        return stock.evaluate_afresh(trial, validation)

    def adopt(self, steps: Steps | None) -> Steps | None:
        """Go on with these training steps or, with None, with stock Keras."""
        assert self.compiled is not None
        if steps is None:
            self.hand_over(self.compiled.refusal)
        elif steps.length > 1:
            self._reason = "many steps to a call"
        else:
            self._reason = "one step to a call, since a loop would be no faster here"
        return steps


def _obstacle(trial: LiveTrial) -> str | None:
    """What rules out the compiled engine, as far as that shows without tracing."""
    model = trial.model
    if keras_api.IS_KERAS_2 or BACKEND not in ("jax", "tensorflow", "torch"):
        return f"there is no compiled loop for {'Keras 2' if keras_api.IS_KERAS_2 else BACKEND}"
    if not isinstance(trial.train, ArrayBatches):
        return "the data is not arrays"
    if callback := trial.callbacks.per_batch_callback:
        return f"the callback {callback} runs between batches"
    if model.run_eagerly or (BACKEND == "jax" and not model.jit_compile) or _runs_eagerly():
        return "the model runs eagerly"
    if keras_api.has_own_loop(model):
        return "the model has a training loop of its own"
    counts_steps = trial.options["steps_per_epoch"] or trial.options["validation_steps"]
    if counts_steps and model.steps_per_execution > 1:
        return "`steps_per_execution` changes the length of an epoch"
    if keras.distribution.distribution() or getattr(model, "_distribute_strategy", None):
        return "the model is distributed"
    config = keras.config
    if config.max_epochs() or config.max_steps_per_epoch() or config.is_nnx_enabled():
        return "Keras's configuration changes its loop"
    if BACKEND == "jax" and getattr(config, "x64_mode", lambda: "off")() != "off":
        return "Keras's `x64_mode` is on"
    if BACKEND == "torch":
        from manyfit.training.engines.torch import obstacle

        return obstacle(model)
    return None


def _runs_eagerly() -> bool:
    """Whether the framework has been told to compile nothing, for debugging."""
    if BACKEND == "jax":
        return bool(sys.modules["jax"].config.jax_disable_jit)
    return BACKEND == "tensorflow" and sys.modules["tensorflow"].config.functions_run_eagerly()


def _compiled(trial: LiveTrial) -> Compiled:
    if BACKEND == "jax":
        from manyfit.training.engines.jax import JaxTrace

        return Compiled(trial, JaxTrace)
    if BACKEND == "torch":
        from manyfit.training.engines.torch import TorchEpochs

        return TorchEpochs(trial)
    from manyfit.training.engines.tensorflow import TensorFlowTrace

    return Compiled(trial, TensorFlowTrace)
