"""Recorded steps on PyTorch.

tape        a step's operations as a function; `purity` keeps unknown Python out of it
recording   that function, and its playing; `cuda` makes a graph of it
stacking    the recordings of several models as one
undoing     steps that leave no trace
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from manyfit.training.batches.arrays import ArrayBatches
from manyfit.training.compat import keras_api
from manyfit.training.compat.global_state import GlobalState
from manyfit.training.compat.keras_api import keras
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines.compiled import Compiled
from manyfit.training.engines.group_size import has_own_hooks
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.torch import cuda, stacking
from manyfit.training.engines.torch.purity import only_known_code
from manyfit.training.engines.torch.recording import Player, Recording
from manyfit.training.engines.torch.tape import Tape
from manyfit.training.engines.torch.undoing import outcome, undone
from manyfit.training.engines.tracing import Phase, Unsupported
from manyfit.training.spec import nest
from manyfit.training.trainer.live_trial import LiveTrial

# Of one step. On a GPU, each member of a group keeps as much for its CUDA graph.
_MOST_BYTES_TO_STACK = 16 << 20
_UNBUILT = "a part of the model is not built before its first step"


def obstacle(model: Any) -> str | None:
    if (device := keras.ops.zeros(()).device.type) not in ("cpu", "cuda"):
        return f"on PyTorch there is no compiled loop for {device}"
    if [int(part) for part in keras.__version__.split(".")[:2]] < [3, 14]:
        return "before version 3.14, Keras waits for each step's logs on PyTorch"
    if model.jit_compile:
        return "the model uses `torch.compile`"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "the model is distributed"
    if torch.is_anomaly_enabled() or torch.is_autocast_enabled(device):
        return "PyTorch's anomaly detection or autocast is on"
    return None


class TorchEpochs(Compiled):
    """Dropout draws from PyTorch's global generator, and so does each `DataLoader` of `Model.fit`.

    For the same masks, this draws a number wherever Keras would start a loader.
    """

    steps_need_a_turn = True

    def __init__(self, trial: LiveTrial) -> None:
        super().__init__(trial, functools.partial(TorchTrace, trial.global_state))
        assert isinstance(trial.train, ArrayBatches)
        self._feed = trial.train
        before = torch.get_rng_state()
        if keras_api.unbuilt_parts(trial.model) - {"optimizer"}:
            _start_a_loader()
        keras_api.build_like_fit(trial.model, self._feed.sample())
        if keras_api.unbuilt_parts(trial.model):  # `Model.fit` takes over, and tries again.
            torch.set_rng_state(before)

    def steps(self, phase: Phase) -> Steps | None:
        # Keras traces nothing here, so whatever a callback changes counts from the next step on.
        if has_own_hooks(self._trial):
            self._traced.pop(phase, None)
        return super().steps(phase)

    def begin_epoch(self) -> Steps | None:
        steps, feed = super().begin_epoch(), self._feed
        goes_on = self._trial.options["steps_per_epoch"] and self._trial.epoch != feed.first_epoch
        if steps and not goes_on:
            _start_a_loader()
        return steps

    def end_training(self, steps: Steps) -> None:
        trial = self._trial
        if self._feed.place_of(trial.epoch + 1)[1] == 0 and not trial.model.stop_training:
            _start_a_loader()
        super().end_training(steps)

    def begin_measuring(self) -> None:
        _start_a_loader()
        super().begin_measuring()

    def end_measuring(self, steps: Steps) -> dict[str, Any]:
        if steps.feed.steps is None or steps.feed.steps >= steps.feed.batches_in_a_lap:
            _start_a_loader()
        return super().end_measuring(steps)


class TorchTrace:
    """One real step is recorded and undone. A stack of them needs the same constants in each."""

    suits_a_loop = True
    retains = 0

    def __init__(
        self,
        global_state: GlobalState,
        model: Any,
        phase: Phase,
        batch: Any,
        *,
        is_first_shape: bool,
        epoch_steps: int,
    ) -> None:
        if keras_api.unbuilt_parts(model):
            raise Unsupported(_UNBUILT)
        self._ambient, self._trains, self._player = global_state, phase == "train", Player()
        variables = [*variables_of(model), *model.metrics_variables]
        self._variables = list({id(variable): variable for variable in variables}.values())
        state, self._batch = self._values(), [*map(self.upload, nest.leaves(batch))]
        tape = Tape(state, self._batch)
        with undone(state):
            self._record(model, phase, nest.with_leaves(batch, self._batch), tape)
            gradients = [value.grad for value in state] * self._trains
            self._recording = Recording(*tape.function(gradients), self._trains)
            recorded = outcome(state)
        self.suits_a_stack = tape.bytes <= _MOST_BYTES_TO_STACK and not tape.seeds_a_generator
        shapes = [(tensor.shape, tensor.dtype) for tensor in (*state, *self._batch)]
        form = repr((shapes, self._recording.digest()))
        self.fingerprint = hashlib.sha256(form.encode()).hexdigest()
        with undone(state):
            with self._recording.below_autograd():
                self._recording.bound()([value.detach() for value in state], self._batch)
            if outcome(state) != recorded:
                raise Unsupported("a replay of the step gave another result than the step")

    def compile(self, length: int, width: int = 1) -> stacking.Program | None:
        """Alone, it plays its own recording."""
        if width == 1:
            return None
        with undone([]):
            state = [value.detach() for value in self._values()]
            return stacking.stack(self._recording, state, self._batch, width)

    def run(self, program: None, stack: list[Any], count: int) -> None:
        values, batches = self._values(), self._player.batches(stack, count)
        gradients = self._player.play(self._recording, [v.detach() for v in values], batches)
        for value, gradient in zip(values, gradients, strict=False):
            value.grad = gradient  # Where a callback may look for it.

    def wait(self) -> None:
        self._player.wait()

    def sync(self) -> None:
        pass  # The recording writes to the variables themselves.

    def side_by_side(self, traces: Sequence[Any], width: int) -> stacking.SideBySide:
        return stacking.SideBySide([(trace._values(), trace._ambient) for trace in traces], width)

    def upload(self, array: Any) -> Any:
        with cuda.lock:
            return keras.ops.convert_to_tensor(array)

    def _values(self) -> list[Any]:
        return [variable.value for variable in self._variables]

    def _record(self, model: Any, phase: Phase, data: Any, tape: Tape) -> None:
        step, mode = getattr(model, f"{phase}_step"), torch.is_grad_enabled() and self._trains
        model.train(self._trains)
        try:
            with torch.set_grad_enabled(mode), tape, only_known_code(tape):
                self.log_names = set(step(data))
        except Exception:
            if tape.refusal is None:
                raise
        finally:
            model.eval()
        if tape.refusal:
            raise Unsupported(tape.refusal)


def _start_a_loader() -> None:
    torch.empty((), dtype=torch.int64).random_()
