"""Traces steps on TensorFlow.

graphs   tells when two graphs are the same
passes   what rewrites a traced step
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from manyfit.training.batches.chunks import Form
from manyfit.training.compat.keras_api import (
    build_like_fit,
    can_build_early,
    is_on_a_gpu,
    left_xla_open,
)
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines.base import Logs
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.steps import Steps
from manyfit.training.engines.tensorflow.graphs import canonical_form
from manyfit.training.engines.tensorflow.passes import replay, stacking
from manyfit.training.engines.tracing import LogLayout, Phase, TraceRequest, Unsupported
from manyfit.training.spec import nest

#: The arithmetic of a model with more bytes of variables dwarfs what XLA saves.
_MOST_BYTES_TO_REPLAY = 16 << 20
_XLA_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
)


@dataclass
class _Program:
    function: Any
    #: For each tensor that the function captured, its position among those of the step.
    positions: list[int]
    #: The function's own captures, where a position is -1.
    own: list[Any]
    replays: bool


class TensorFlowTrial(CompiledTrial):
    def trace(self, request: TraceRequest) -> TensorFlowTrace:
        return TensorFlowTrace(request)

    def keras_step(self, phase: Phase, batch: Any) -> Any:
        return getattr(self.trial.model, f"{phase}_function")(iter([batch]))

    def upload(self, array: Any) -> Any:
        return tf.identity(array)

    def logs_without_steps(self, steps: Steps) -> Logs:
        return steps.epoch_logs()

    def build(self, batch: Any) -> None:
        if can_build_early(self.trial.model):  # Else the trace builds it, as that of `fit` would.
            build_like_fit(self.trial.model, batch)


class TensorFlowTrace:
    """A step as a graph. Another model runs the graph by putting its own variables in."""

    constants = b""

    def __init__(self, request: TraceRequest) -> None:
        model, phase, batch = request.model, request.phase, request.batch

        def step(*leaves: Any) -> list[Any]:
            logs = getattr(model, f"{phase}_step")(nest.with_leaves(batch, leaves))
            self.log_layout = LogLayout(logs, request)
            return [*map(tf.convert_to_tensor, self.log_layout.values(logs))]

        self._form, self._signature = request.form, _signature_for(request)
        self._uses_xla = bool(model.jit_compile)
        self._step = _trace(step, self._signature, self._uses_xla)
        self._captures, self._logs = self._step.captured_inputs, self._step.structured_outputs
        self.log_values: Sequence[Any] = []

        variables = [*variables_of(model), *model.metrics_variables]
        handles = {id(v.value.handle): position for position, v in enumerate(variables)}
        others = {id(variable.handle): variable.shape for variable in self._step.variables}
        form, operations = canonical_form(self._step.graph.as_graph_def())
        settings = self._uses_xla, self._signature, self.log_layout.loss
        digest = hashlib.sha256(form + repr(settings).encode())
        #: The model's variables, in the order in which the step has captured them.
        self._variables: list[Any] = []
        self.is_self_contained = True
        for tensor in self._captures:
            if tensor.dtype != tf.resource:
                digest.update(tf.io.serialize_tensor(tensor).numpy())
            elif id(tensor) in handles:
                self._variables.append(variable := variables[handles[id(tensor)]])
                digest.update(repr((handles[id(tensor)], variable.shape, variable.dtype)).encode())
            else:  # A table, or a variable such as one that a callback anneals.
                self.is_self_contained = False
                digest.update(repr(others.get(id(tensor))).encode())
        self.retains = sum(v.value.shape.num_elements() * v.value.dtype.size for v in variables)
        convolves = any("Conv" in operation for operation in operations)
        is_on_cpu = not is_on_a_gpu()
        has_fixed_logs = all(log.shape.is_fully_defined() for log in self._logs)
        self.suits_a_loop = has_fixed_logs and not (convolves and self._uses_xla and is_on_cpu)
        # The rule ignores the number of epochs, so that a resumed trial rounds the same.
        self._is_replayed = (
            is_on_cpu
            and request.is_usual
            and request.epoch_length >= request.tuning.steps_to_replay_for_xla
            and self.retains <= _MOST_BYTES_TO_REPLAY
            and left_xla_open(model)
            and replay.suits(self._step)
        )
        self.fingerprint = digest.hexdigest() + "-replayed" * self._is_replayed

    @property
    def suits_stacking(self) -> bool:
        return stacking.obstacle(self._step) is None

    def accepts(self, form: Form) -> bool:
        if (form.layout, form.dtypes) != (self._form.layout, self._form.dtypes):
            return False
        pairs = zip(self._signature, form.shapes, strict=True)
        return all(spec.shape.is_compatible_with(shape) for spec, shape in pairs)

    def is_current(self) -> bool:
        return True  # Keras's graph does not follow what Python changes either.

    def compile(self, length: int, width: int = 1) -> Any:
        if width == 1:
            return self._loop(length, replays=self._is_replayed)
        if operation := stacking.obstacle(self._step):
            raise Unsupported(f"the operation {operation} has no batched form")
        state = [tf.TensorSpec((width, *v.shape), v.value.dtype) for v in self._variables]
        return _trace(
            stacking.loop(self._step, keeps_plain_masks=self._is_replayed),
            [tf.TensorSpec((), tf.int32), state, self._chunk_signature(length)],
            self._uses_xla or self._is_replayed,
        )

    def run(self, program: _Program, chunk: list[Any], count: int) -> int:
        results = None
        if program.replays:
            try:
                if not (results := self._call(program, chunk, count))[0]:
                    # A label was out of range, for which the plain graph raises Keras's own error.
                    program, results = self._loop(len(chunk[0]), replays=False), None
            except _XLA_REFUSALS:  # It has taken no step, and is not asked again.
                vars(program).update(vars(self._loop(len(chunk[0]), replays=False)))
        _, taken, *self.log_values = results or self._call(program, chunk, count)
        return count if self.log_layout.loss is None else int(taken)

    def wait(self) -> None:
        self._variables[-1].numpy()

    def stack(self, traces: Sequence[Any], width: int) -> stacking.StackedState:
        return stacking.StackedState([trace._variables for trace in traces], width)

    def _chunk_signature(self, length: int) -> list[Any]:
        return [tf.TensorSpec((length, *spec.shape), spec.dtype) for spec in self._signature]

    def _call(self, program: _Program, chunk: list[Any], count: int) -> Any:
        pairs = zip(program.positions, program.own, strict=True)
        captures = [own if position < 0 else self._captures[position] for position, own in pairs]
        return program.function._call_flat([_scalar(count), *map(tf.constant, chunk)], captures)

    def _loop(self, length: int, *, replays: bool) -> _Program:
        def steps(count: Any, *chunk: Any) -> Any:
            """Return whether the labels were in range, the steps taken, and the last one's logs."""

            def take_step(is_valid: Any, index: Any, *logs: Any) -> list[Any]:
                batch = [leaf[index] for leaf in chunk]
                if not replays:
                    return [is_valid, index + 1, *self._step(*batch)]
                has_valid_labels, values = replay.replay(self._step, batch)
                return [is_valid & has_valid_labels, index + 1, *values]

            def goes_on(is_valid: Any, index: Any, *logs: Any) -> Any:
                if (loss := self.log_layout.loss) is None:
                    return index < count
                return (index < count) & tf.reduce_all(tf.math.is_finite(logs[loss]))

            start = [tf.constant(True), tf.constant(0)]
            if length == 1:
                return take_step(*start)
            start += [tf.zeros(log.shape, log.dtype) for log in self._logs]
            return tf.while_loop(goes_on, take_step, start, parallel_iterations=1)

        signature = [tf.TensorSpec((), tf.int32), *self._chunk_signature(length)]
        function = _trace(steps, signature, self._uses_xla or replays)
        positions = {id(tensor): position for position, tensor in enumerate(self._captures)}
        own = function.captured_inputs
        if any(tensor.dtype == tf.resource and id(tensor) not in positions for tensor in own):
            raise Unsupported("the loop captured a variable that the step did not")
        return _Program(function, [positions.get(id(tensor), -1) for tensor in own], own, replays)


def _signature_for(request: TraceRequest) -> list[Any]:
    """Do as `Model.fit`: trace for the first shapes, and then with each size that varies open."""
    form, usual = request.form, request.usual_form
    shapes: Sequence[Sequence[int | None]] = form.shapes
    ranks = [[*map(len, each.shapes)] for each in (form, usual)]
    if ranks[0] == ranks[1]:
        shapes = [
            [size if size == first else None for size, first in zip(*pair, strict=True)]
            for pair in zip(form.shapes, usual.shapes, strict=True)
        ]
    return [tf.TensorSpec(*pair) for pair in zip(shapes, form.dtypes, strict=True)]


@functools.cache
def _scalar(count: int) -> Any:
    return tf.constant(count)


def _trace(function: Any, signature: list[Any], uses_xla: bool) -> Any:
    # Keras turns autograph off for its steps too.
    traced = tf.function(function, jit_compile=uses_xla, autograph=False)
    return traced.get_concrete_function(*signature)
