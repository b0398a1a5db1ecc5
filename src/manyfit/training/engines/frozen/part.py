"""Runs a model's frozen part, and tells when two of them compute the same."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from manyfit.system.stopwatch import spending
from manyfit.training.batches.chunks import Chunk, Form
from manyfit.training.compat.frozen_weights import FrozenWeights
from manyfit.training.compat.keras_api import BACKEND, keras, to_numpy
from manyfit.training.compat.model_state import assign, values_of
from manyfit.training.engines.agreement import changes_agree
from manyfit.training.engines.base import Trainable
from manyfit.training.engines.frozen.augmentation import strides_of
from manyfit.training.engines.frozen.division import Division
from manyfit.training.engines.frozen.graph import Graph
from manyfit.training.engines.frozen.halves import PartModel
from manyfit.training.engines.programs import programs
from manyfit.training.engines.tracing import Trace, Tracer, TraceRequest, Unsupported
from manyfit.training.engines.undoing import inside
from manyfit.training.spec import nest
from manyfit.training.spec.tuning import Tuning

#: Batches of further forms are computed without a program.
_MOST_FORMS = 32
#: PyTorch's recording keeps every tensor, and is needed only to tell parts apart.
_ROWS_TO_RECORD = 2
_MOST_BYTES_TO_RECORD = 4 << 30
_HOOKS = [
    f"on_{phase}batch_{edge}" for phase in ("", "train_", "test_") for edge in ("begin", "end")
]
#: For each fingerprint that has been checked, whether its program augments as Keras does eagerly.
_agrees: dict[object, bool] = {}


def is_exposed(trial: Trainable) -> bool:
    """Tell whether the user's code may change the trial's model or its data between epochs."""
    callbacks = trial.callbacks
    return callbacks.has_users_code or any(map(callbacks.runs_users_code, _HOOKS)) or trial.is_held


class FrozenPart:
    """One trial's frozen part.

    Args:
        sample: Inputs of the form that most calls of `compute` have.
    """

    def __init__(
        self, trial: Trainable, division: Division, tracer: Tracer, tuning: Tuning, sample: Any
    ) -> None:
        self._global_state, self._tracer = trial.global_state, tracer
        self._tuning = replace(tuning, most_bytes_to_record=_MOST_BYTES_TO_RECORD)
        self._model = PartModel(trial.model, division.part)
        self._draws, self._values = division.draws, division.part.outputs
        self.layer_count = len(division.part.layers)
        weights = set(map(id, self._model.weights))
        self._seeds = [v for v in self._model.variables if self._draws and id(v) not in weights]
        self.weights = FrozenWeights(self._model.weights)
        self._traces: dict[Form, Trace] = {}
        if BACKEND == "torch":
            sample = nest.map_leaves(lambda leaf: leaf[:_ROWS_TO_RECORD], sample)
        usual = self._trace(Chunk.of(sample))
        #: Equal only for parts that compute the same of equal variables and inputs.
        self.fingerprint = usual.fingerprint, usual.constants
        if BACKEND == "jax" and self._draws and not trial.model.jit_compile:
            self._check_augmentation(trial.model, division.part, sample)
        # A recording watches the address of each weight, so it is kept only where it has to be.
        self.is_watched = BACKEND != "torch" or is_exposed(trial)
        if not self.is_watched:
            self._traces.clear()
        #: Whether the weights take no memory of this trial's own.
        self.is_held_once = (
            not (BACKEND == "torch" and self.is_watched) and self.weights.hold_once()
        )

    @property
    def key(self) -> str:
        """A text that is equal only for parts that now make the same of inputs and seeds."""
        return hashlib.sha256(repr((self.fingerprint, self.weights.digest)).encode()).hexdigest()

    @property
    def seeds(self) -> list[Any]:
        """The states of the generators from which the part draws."""
        return values_of(self._seeds)

    @seeds.setter
    def seeds(self, values: Sequence[Any]) -> None:
        assign(self._seeds, values)

    @property
    def draws_regularly(self) -> bool:
        """True unless a layer has others inside, among which it might choose."""
        return not any(call.layer._layers for call in self._draws)

    def strides(self) -> list[Any]:
        return strides_of(self._draws, self._seeds)

    def is_current(self) -> bool:
        return all(trace.is_current() for trace in self._traces.values())

    def refresh(self) -> None:
        """Notice weights that a callback or the training has changed."""
        if not self.weights.are_unchanged():
            self.weights = FrozenWeights(self._model.weights)

    def prepare(self, x: Any) -> None:
        """Trace the part for such inputs now, as Keras would, before a callback can change it."""
        self._trace_for(Chunk.of(x))

    def compute(self, x: Any) -> list[Any]:
        """Return the features of a batch of inputs."""
        state, chunk = self._global_state, Chunk.of(x)
        with (
            inside(state),
            spending("training"),
        ):
            if (trace := self._trace_for(chunk)) is None:
                features = self._model(nest.map_leaves(keras.ops.convert_to_tensor, x))
            else:
                with spending("compiling"):
                    program = programs.get(trace, 1)
                trace.run(program, chunk.leaves, 1)
                features = trace.log_values
            return [to_numpy(feature) for feature in features]

    def blank_features(self, rows: int) -> tuple[Any, ...]:
        """Return zeros in the form of so many rows' features."""
        floatx = keras.backend.floatx()
        return tuple(
            np.zeros((rows, *value.shape[1:]), floatx if "float" in value.dtype else value.dtype)
            for value in self._values
        )

    def _check_augmentation(self, model: Any, part: Graph, x: Any) -> None:
        """Hold compiled layers such as `RandomRotation` to the eager ones that Keras would run."""
        if self.fingerprint not in _agrees:
            calls = part.calls[: part.calls.index(self._draws[-1]) + 1]
            outputs = [value for call in self._draws for value in call.outputs]
            front, chunk = PartModel(model, Graph(part.inputs, calls, outputs)), Chunk.of(x)
            trace, seeds = self._tracer.trace(self._request(front, chunk)), self.seeds
            try:
                eager = values_of(front(nest.map_leaves(keras.ops.convert_to_tensor, x)))
                self.seeds = seeds
                trace.run(trace.compile(1), chunk.leaves, 1)
            finally:
                self.seeds = seeds
            zeros = [*map(np.zeros_like, eager)]
            _agrees[self.fingerprint] = changes_agree(zeros, values_of(trace.log_values), eager)
        if not _agrees[self.fingerprint]:
            raise Unsupported("a compiled augmentation gave another result")

    def _request(self, model: Any, chunk: Chunk) -> TraceRequest:
        assert chunk.form is not None
        forms = chunk.form, next(iter(self._traces), chunk.form)
        options: dict[str, Any] = {"tuning": self._tuning, "keeps_logs": True, "may_pad": False}
        return TraceRequest(model, "test", chunk.batch(0), *forms, **options)

    def _trace_for(self, chunk: Chunk) -> Trace | None:
        if BACKEND == "torch" or chunk.form is None:
            return None
        if trace := next((t for t in self._traces.values() if t.accepts(chunk.form)), None):
            return trace
        if len(self._traces) < _MOST_FORMS:
            with contextlib.suppress(Exception):  # If the fault is the model's, it will recur.
                return self._trace(chunk)
        return None

    def _trace(self, chunk: Chunk) -> Trace:
        request = self._request(self._model, chunk)
        with spending("compiling"):
            trace = self._traces[request.form] = self._tracer.trace(request)
        if not trace.is_self_contained:
            raise Unsupported("the frozen part reads a variable that is not its own")
        return trace
