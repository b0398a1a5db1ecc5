"""Traces steps on TensorFlow.

graph_trace     a step as TensorFlow's own graph; `graphs` tells when two are the same
formula_trace   a step that is rebuilt for XLA, without its sizes and constants
functions       what the programs of both are made of
passes          what rewrites a traced step
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import tensorflow as tf

from manyfit.training.compat.keras_api import (
    build_like_fit,
    can_build_early,
    is_on_a_gpu,
    left_xla_open,
)
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines.base import Circumstances, Logs, Trainable
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.recall import recall
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tensorflow.formula_trace import FormulaTrace, read
from manyfit.training.engines.tensorflow.graph_trace import GraphTrace, Tracing, signature_for
from manyfit.training.engines.tracing import Phase, TraceRequest
from manyfit.training.spec.tuning import Tuning

#: The arithmetic of a model with more bytes of variables dwarfs what XLA saves.
_MOST_BYTES_FOR_XLA = 16 << 20
#: No step gains enough from XLA to repay its compiling in a shorter epoch.
_LEAST_STEPS_FOR_XLA = 16


class TensorFlowTrial(CompiledTrial):
    def __init__(self, trial: Trainable, circumstances: Circumstances, tuning: Tuning) -> None:
        super().__init__(trial, circumstances, tuning)
        #: For each phase, whether the usual step's program can take a shorter batch.
        self._pads_rows: dict[Phase, bool] = {}

    def trace(self, request: TraceRequest) -> FormulaTrace | GraphTrace:
        has_xla, is_usual = bool(request.model.jit_compile), request.is_usual
        if is_usual:
            tries_a_formula = has_xla or _may_get_xla(request)
        else:
            tries_a_formula = request.is_last_batch and self._pads_rows.get(request.phase, False)
        sizes = replace(request, usual_form=request.form) if tries_a_formula else request
        tracing = Tracing(request, signature_for(sizes))
        reading = (
            recall(request, lambda _: read(request, tracing.step())) if tries_a_formula else None
        )
        if is_usual:
            self._pads_rows[request.phase] = reading is not None and reading.step.pads_rows
        as_graph = functools.partial(GraphTrace, tracing)
        return as_graph() if reading is None else FormulaTrace(request, reading, as_graph)

    def keras_step(self, phase: Phase, batch: Any) -> Any:
        return getattr(self.trial.model, f"{phase}_function")(iter([batch]))

    def upload(self, array: Any) -> Any:
        return tf.identity(array)

    def logs_without_steps(self, steps: Steps) -> Logs:
        return steps.epoch_logs()

    def build(self, batch: Any) -> None:
        if can_build_early(self.trial.model):  # Else the trace builds it, as that of `fit` would.
            build_like_fit(self.trial.model, batch)


def _may_get_xla(request: TraceRequest) -> bool:
    """Judge by one epoch and not by their number, so that a resumed trial rounds the same."""
    model, least = request.model, request.tuning.steps_to_replay_for_xla
    size = sum(v.value.shape.num_elements() * v.value.dtype.size for v in variables_of(model))
    is_long = request.epoch_length >= min(least, _LEAST_STEPS_FOR_XLA)
    return is_long and size <= _MOST_BYTES_FOR_XLA and left_xla_open(model) and not is_on_a_gpu()
