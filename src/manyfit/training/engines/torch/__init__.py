"""Records steps on PyTorch.

tape        a step's operations as a function; `purity` keeps unknown Python out of it
recording   that function, and its playing; `cuda` makes a graph of it
undoing     steps that leave no trace
passes      what rewrites a recording
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from manyfit.training.compat import keras_api
from manyfit.training.compat.global_state import GlobalState
from manyfit.training.compat.keras_api import keras
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.compiled_trial import Check, CompiledTrial
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.torch import cuda
from manyfit.training.engines.torch.passes import stacking
from manyfit.training.engines.torch.purity import only_repeatable_code
from manyfit.training.engines.torch.reads import Reads
from manyfit.training.engines.torch.recording import Player, Recording
from manyfit.training.engines.torch.tape import Tape
from manyfit.training.engines.torch.undoing import outcome, undone
from manyfit.training.engines.tracing import Phase, TraceRequest, Unsupported
from manyfit.training.spec import nest
from manyfit.training.spec.tuning import Tuning

#: The most bytes of a step that is stacked. On a GPU, each model keeps as much for its CUDA graph.
_MOST_BYTES_TO_STACK = 16 << 20
_UNBUILT = "a part of the model is not built before its first step"


class TorchTrial(CompiledTrial):
    """Draws a random number wherever `Model.fit` would start a `DataLoader`.

    Each loader draws from PyTorch's global generator, and so moves the masks of dropout.
    """

    steps_need_scope = True

    def __init__(
        self, trial: Trainable, circumstances: Circumstances, tuning: Tuning, check: Check | None
    ) -> None:
        super().__init__(trial, circumstances, tuning, check)
        before = torch.get_rng_state()
        if keras_api.unbuilt_parts(trial.model) - {"optimizer"}:
            _start_a_loader()
        keras_api.build_like_fit(trial.model, trial.train.sample())
        if keras_api.unbuilt_parts(trial.model):  # `Model.fit` takes over, and tries again.
            torch.set_rng_state(before)

    def trace(self, request: TraceRequest) -> TorchTrace:
        return TorchTrace(request, self.trial.global_state)

    def steps(self, phase: Phase) -> Steps | None:
        # Keras traces nothing here, so whatever a callback changes counts from the next step on.
        if self.trial.callbacks.has_own_hooks:
            self._traced.pop(phase, None)
        return super().steps(phase)

    def begin_epoch(self) -> Steps | None:
        steps, options = super().begin_epoch(), self.trial.options
        keeps_its_loader = (
            options["steps_per_epoch"] and self.trial.epoch != options["initial_epoch"]
        )
        if steps and not keeps_its_loader:
            _start_a_loader()
        return steps

    def end_training(self, steps: Steps, group_size: int) -> None:
        if steps.source.ends_a_pass(self.trial.epoch) and not self.trial.model.stop_training:
            _start_a_loader()
        super().end_training(steps, group_size)

    def begin_evaluating(self) -> None:
        _start_a_loader()
        super().begin_evaluating()

    def end_evaluating(self, steps: Steps) -> Logs:
        if steps.source.ends_a_pass(0):
            _start_a_loader()
        return super().end_evaluating(steps)


class TorchTrace:
    """One real step, recorded and undone. Models that are stacked need the same constants."""

    suits_a_loop = True
    retains = 0

    def __init__(self, request: TraceRequest, global_state: GlobalState) -> None:
        model, phase, batch = request.model, request.phase, request.batch
        if keras_api.unbuilt_parts(model):
            raise Unsupported(_UNBUILT)
        self._global_state, self._trains, self._player = global_state, phase == "train", Player()
        self._most_bytes = request.tuning.most_bytes_to_record
        variables = [*variables_of(model), *model.metrics_variables]
        self._variables = list({id(variable): variable for variable in variables}.values())
        state, self._batch = self._values(), [*map(self.upload, nest.leaves(batch))]
        self._reads = Reads(model)
        tape = Tape(state, self._batch, self._most_bytes)
        with undone(state):
            self._record(model, phase, nest.with_leaves(batch, self._batch), tape)
            gradients = [value.grad for value in state] * self._trains
            self._recording = Recording(*tape.function(gradients), self._trains)
            recorded = outcome(state)
        self.suits_stacking = tape.bytes <= _MOST_BYTES_TO_STACK and not tape.seeds_a_generator
        shapes = [(tensor.shape, tensor.dtype) for tensor in (*state, *self._batch)]
        form = repr((shapes, self._recording.digest()))
        self.fingerprint = hashlib.sha256(form.encode()).hexdigest()
        with undone(state):
            with self._recording.below_autograd():
                self._recording.bound()([value.detach() for value in state], self._batch)
            if outcome(state) != recorded:
                raise Unsupported("a replay of the step gave another result than the step")

    def is_current(self) -> bool:
        return self._reads.are_unchanged()

    def compile(self, length: int, width: int = 1) -> stacking.Program | None:
        """Return None for one model, which plays its own recording."""
        if width == 1:
            return None
        with undone([]):
            state = [value.detach() for value in self._values()]
            return stacking.stack(self._recording, state, self._batch, width, self._most_bytes)

    def run(self, program: None, chunk: list[Any], count: int) -> None:
        values, batches = self._values(), self._player.batches(chunk, count)
        gradients = self._player.play(self._recording, [v.detach() for v in values], batches)
        for value, gradient in zip(values, gradients, strict=False):
            value.grad = gradient  # Where a callback may look for it.

    def wait(self) -> None:
        self._player.wait()

    def sync(self) -> None:
        pass  # The recording writes to the variables themselves.

    def stack(self, traces: Sequence[Any], width: int) -> stacking.StackedState:
        return stacking.StackedState(
            [(trace._values(), trace._global_state) for trace in traces], width
        )

    def upload(self, array: Any) -> Any:
        with cuda.lock:
            return keras.ops.convert_to_tensor(array)

    def _values(self) -> list[Any]:
        return [variable.value for variable in self._variables]

    def _record(self, model: Any, phase: Phase, data: Any, tape: Tape) -> None:
        step, mode = getattr(model, f"{phase}_step"), torch.is_grad_enabled() and self._trains
        model.train(self._trains)
        try:
            with torch.set_grad_enabled(mode), tape, only_repeatable_code(tape, self._reads):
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
