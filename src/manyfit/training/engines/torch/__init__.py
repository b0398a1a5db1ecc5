"""Records steps on PyTorch.

recorder    takes a step with all that follows, unless an equal model has
recurrent   has it take PyTorch's own LSTM and GRU
tape        a step's operations as a `script`
purity      keeps out of it what Python does besides; `tensor_values` and `gradients` help it
reads       the Python values that a step has read, in the `places` that `reach` finds
users_code  tells the user's code from the libraries'
recording   that script as a function, which a `player` plays; `cuda` makes a graph of it
undoing     steps that leave no trace, and whether they agree
passes      what rewrites a script or a recording
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from manyfit.system.counts import counts
from manyfit.training.batches import gpu_feed
from manyfit.training.batches.chunks import Form
from manyfit.training.compat import keras_api, kernel_settings
from manyfit.training.compat.global_state import GlobalState
from manyfit.training.compat.keras_api import is_on_a_gpu, keras
from manyfit.training.compat.model_state import step_variables_of
from manyfit.training.engines.base import Logs
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.torch import cuda, player
from manyfit.training.engines.torch.passes import stacking
from manyfit.training.engines.torch.reads import Reads
from manyfit.training.engines.torch.recorder import recorded
from manyfit.training.engines.torch.recording import memory_layout
from manyfit.training.engines.torch.undoing import undone
from manyfit.training.engines.tracing import (
    HOLDS_TEXT,
    NotYet,
    Phase,
    StackShape,
    TraceRequest,
    Unsupported,
)
from manyfit.training.spec import nest

#: The most bytes of a step that is stacked on a CPU.
_MOST_BYTES_TO_STACK = 16 << 20


class TorchTrial(CompiledTrial):
    """Draws a random number wherever `Model.fit` would start a `DataLoader`.

    Each loader draws from PyTorch's global generator, and so moves the masks of dropout.
    """

    #: A recording takes as long as dozens of Keras's steps.
    forms_at_first_sight = 4
    has_loaders = True

    @property
    def keras_runs_python(self) -> bool:
        return True

    def trace(self, request: TraceRequest) -> TorchTrace:
        if request.form.has_text:
            raise Unsupported(HOLDS_TEXT)
        request = replace(request, batch=self._as_keras_gives(request.phase, request.batch))
        return TorchTrace(request, self.trial.global_state)

    def keras_step(self, phase: Phase, batch: Any) -> Any:
        return getattr(self.trial.model, f"{phase}_function")([self._as_keras_gives(phase, batch)])

    def upload(self, array: Any) -> Any:
        counts["uploads"] += isinstance(array, np.ndarray)
        return _as_tensor(array)

    def logs_without_steps(self, steps: Steps) -> Logs:
        return {}

    def build(self, batch: Any) -> None:
        if keras_api.unbuilt_parts(self.trial.model) - {"optimizer"}:
            self.start_a_loader()
        keras_api.build_like_fit(self.trial.model, batch)

    def set_mode(self, phase: Phase) -> None:
        self.trial.model.train(phase == "train")

    def start_a_loader(self) -> None:
        torch.empty((), dtype=torch.int64).random_()

    def _as_keras_gives(self, phase: Phase, batch: Any) -> Any:
        """Return tensors. Keras narrows the 64-bit types of arrays, but not those of a data set."""
        data = self.trial.train if phase == "train" else self.trial.validation
        convert = keras.ops.convert_to_tensor if data and data.is_stateless else _as_tensor
        with cuda.lock:
            return nest.map_leaves(convert, batch)


class TorchTrace:
    """A recorded step of one model. Models that are stacked need the same constants."""

    suits_a_loop = is_self_contained = True
    pads_widths = False

    def __init__(self, request: TraceRequest, global_state: GlobalState) -> None:
        model, batch = request.model, nest.map_leaves(_as_tensor, request.batch)
        if keras_api.unbuilt_parts(model):
            raise NotYet("a part of the model is not built")
        self._model, self._form, self._global_state = model, request.form, global_state
        self._mode, on_a_gpu = model.training, is_on_a_gpu()
        self._most_bytes = max(request.tuning.most_bytes_to_record, gpu_feed.room_for_steps())
        variables = step_variables_of(model)
        self._variables = list({id(variable): variable for variable in variables}.values())
        state, self._batch = self._values(), nest.leaves(batch)
        self._reads = Reads(model)
        self.log_values: Sequence[Any] = []
        step = recorded(replace(request, batch=batch), state, self._reads, self._most_bytes)
        self._recording, self._without_logs = step.recording, step.without_logs
        self.log_layout, self.step_bytes = step.log_layout, step.bytes
        self.retains = step.bytes * on_a_gpu
        is_small = on_a_gpu or step.bytes <= _MOST_BYTES_TO_STACK
        self.suits_stacking = (
            is_small and not step.seeds_a_generator and stacking.is_possible(step.recording)
        )
        # A CUDA graph is lent the storages of each model with this fingerprint.
        layout = memory_layout([*state, *self._recording.tensors]) if on_a_gpu else ()
        shapes = [(tensor.shape, tensor.dtype) for tensor in (*state, *self._batch)]
        self.constants = self._recording.constants()
        form = repr((shapes, layout, self._recording.digest))
        self.fingerprint = hashlib.sha256(form.encode() + self.constants).hexdigest()

    def accepts(self, form: Form) -> bool:
        return form == self._form

    def is_current(self) -> bool:
        # Keras traces nothing here, so whatever a callback changes counts from the next step on.
        modes = self._model.training, kernel_settings.read()
        return modes == (self._mode, self._recording.settings) and self._reads.are_unchanged()

    def compile(self, length: int) -> player.Player:
        return player.Player()

    def compile_stack(self, shape: StackShape) -> stacking.Program:
        with undone([]), kernel_settings.installed(self._recording.settings):
            state = [value.detach() for value in self._values()]
            return stacking.stack(self._without_logs, state, self._batch, shape, self._most_bytes)

    def run(self, program: player.Player, chunk: list[Any], count: int) -> int:
        values, layout = self._values(), self.log_layout

        def halts(results: list[Any]) -> bool:
            return layout.loss is not None and not math.isfinite(results[layout.loss - layout.size])

        state, batches = [v.detach() for v in values], player.batches_in(chunk, count, self._batch)
        taken, results = program.play(self._recording, state, batches, count, halts)
        first_log = len(results) - layout.size
        for value, gradient in zip(values, results[:first_log], strict=False):
            value.grad = gradient  # Where a callback may look for it.
        self.log_values = results[first_log:]
        self._reads.repeat_writes()
        return taken

    def wait(self) -> None:
        player.wait()

    def stack(self, traces: Sequence[Any], shape: StackShape) -> stacking.StackedState:
        if any(trace._recording.constants() != trace.constants for trace in traces):
            raise Unsupported("a callback has changed a tensor that the step reads")
        models = [(trace._values(), trace._global_state) for trace in traces]
        return stacking.StackedState(models, self._batch, shape.width)

    def _values(self) -> list[Any]:
        return [variable.value for variable in self._variables]


def _as_tensor(leaf: Any) -> Any:
    """Put an array on the device, with its own type. Leave what is no array of numbers."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "OSU":
        return leaf
    with cuda.lock:
        return keras.ops.convert_to_tensor(leaf, leaf.dtype.name)
