"""Traces steps on TensorFlow.

graphs   tells when two graphs are the same
passes   what rewrites a traced step
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from manyfit.training.compat.keras_api import is_on_a_gpu, left_xla_open
from manyfit.training.compat.model_state import variables_of
from manyfit.training.engines.compiled_trial import CompiledTrial
from manyfit.training.engines.tensorflow.graphs import canonical_form
from manyfit.training.engines.tensorflow.passes import replay, stacking
from manyfit.training.engines.tracing import TraceRequest, Unsupported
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


class TensorFlowTrace:
    """A step as a graph. Another model runs the graph by putting its own variables in."""

    def __init__(self, request: TraceRequest) -> None:
        model, phase, batch = request.model, request.phase, request.batch
        is_first_shape = request.is_first_shape

        def step(*leaves: Any) -> None:
            logs = getattr(model, f"{phase}_step")(nest.with_leaves(batch, leaves))
            self.log_names = set(logs)

        # As `Model.fit` does: it traces for the first batch size, and then once more for any.
        self._signature = [
            tf.TensorSpec((len(leaf) if is_first_shape else None, *leaf.shape[1:]), leaf.dtype)
            for leaf in nest.leaves(batch)
        ]
        self._uses_xla = bool(model.jit_compile)
        self._step = _trace(step, self._signature, self._uses_xla)
        self._captures = self._step.captured_inputs

        variables = [*variables_of(model), *model.metrics_variables]
        handles = {id(v.value.handle): position for position, v in enumerate(variables)}
        form, operations = canonical_form(self._step.graph.as_graph_def())
        digest = hashlib.sha256(form + repr((self._uses_xla, self._signature)).encode())
        #: The variables, in the order in which the step has captured them.
        self._variables: list[Any] = []
        for tensor in self._captures:
            if tensor.dtype != tf.resource:
                digest.update(tf.io.serialize_tensor(tensor).numpy())
            elif id(tensor) in handles:
                self._variables.append(variable := variables[handles[id(tensor)]])
                digest.update(repr((handles[id(tensor)], variable.shape, variable.dtype)).encode())
            else:
                raise Unsupported("the step uses a variable or a table that is not the model's own")
        self.retains = sum(v.value.shape.num_elements() * v.value.dtype.size for v in variables)
        convolves = any("Conv" in operation for operation in operations)
        is_on_cpu = not is_on_a_gpu()
        self.suits_a_loop = not (convolves and self._uses_xla and is_on_cpu)
        # The rule ignores the number of epochs, so that a resumed trial rounds the same.
        self._is_replayed = (
            is_on_cpu
            and is_first_shape
            and request.epoch_length >= request.tuning.steps_to_replay_for_xla
            and self.retains <= _MOST_BYTES_TO_REPLAY
            and left_xla_open(model)
            and replay.suits(self._step)
        )
        self.fingerprint = digest.hexdigest() + "-replayed" * self._is_replayed

    @property
    def suits_stacking(self) -> bool:
        return stacking.obstacle(self._step) is None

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

    def run(self, program: _Program, chunk: list[Any], count: int) -> None:
        if program.replays:
            try:
                if self._call(program, chunk, count):
                    return
                # A label was out of range, for which the plain graph raises Keras's own error.
                program = self._loop(len(chunk[0]), replays=False)
            except _XLA_REFUSALS:  # It has taken no step, and is not asked again.
                vars(program).update(vars(self._loop(len(chunk[0]), replays=False)))
        self._call(program, chunk, count)

    def wait(self) -> None:
        self._variables[-1].numpy()

    def sync(self) -> None:
        pass  # The program writes to the variables themselves.

    def stack(self, traces: Sequence[Any], width: int) -> stacking.StackedState:
        return stacking.StackedState([trace._variables for trace in traces], width)

    def upload(self, array: Any) -> Any:
        return tf.identity(array)

    def _chunk_signature(self, length: int) -> list[Any]:
        return [tf.TensorSpec((length, *spec.shape), spec.dtype) for spec in self._signature]

    def _call(self, program: _Program, chunk: list[Any], count: int) -> Any:
        pairs = zip(program.positions, program.own, strict=True)
        captures = [own if position < 0 else self._captures[position] for position, own in pairs]
        return program.function._call_flat([*map(tf.constant, (count, *chunk))], captures)

    def _loop(self, length: int, *, replays: bool) -> _Program:
        def steps(count: Any, *chunk: Any) -> Any:
            def take_step(index: Any, is_valid: Any) -> list[Any]:
                batch = [leaf[index] for leaf in chunk]
                if replays:
                    return [index + 1, is_valid & replay.replay(self._step, batch)]
                self._step(*batch)
                return [index + 1, is_valid]

            start = [0, tf.constant(True)]
            if length == 1:
                return take_step(*start)[1]
            return tf.while_loop(lambda i, _: i < count, take_step, start, parallel_iterations=1)[1]

        signature = [tf.TensorSpec((), tf.int32), *self._chunk_signature(length)]
        function = _trace(steps, signature, self._uses_xla or replays)
        positions = {id(tensor): position for position, tensor in enumerate(self._captures)}
        own = function.captured_inputs
        if any(tensor.dtype == tf.resource and id(tensor) not in positions for tensor in own):
            raise Unsupported("the loop captured a variable that the step did not")
        return _Program(function, [positions.get(id(tensor), -1) for tensor in own], own, replays)


def _trace(function: Any, signature: list[Any], uses_xla: bool) -> Any:
    # Keras turns autograph off for its steps too.
    traced = tf.function(function, jit_compile=uses_xla, autograph=False)
    return traced.get_concrete_function(*signature)
