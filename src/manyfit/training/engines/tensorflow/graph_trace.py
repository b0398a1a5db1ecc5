"""A step as the graph that TensorFlow has traced."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from manyfit.training.batches.chunks import Form
from manyfit.training.compat.keras_api import (
    is_on_a_gpu,
)
from manyfit.training.compat.model_state import step_variables_of
from manyfit.training.engines.listings.formula import Step
from manyfit.training.engines.tensorflow.functions import concrete, loop, scalar
from manyfit.training.engines.tensorflow.graphs import canonical_form
from manyfit.training.engines.tensorflow.passes import stacking
from manyfit.training.engines.tensorflow.passes.reading import listing_of
from manyfit.training.engines.tracing import LogLayout, StackShape, TraceRequest, Unsupported
from manyfit.training.spec import nest


class TracedStep(NamedTuple):
    function: Any
    signature: list[Any]
    log_layout: LogLayout

    @classmethod
    def of(cls, request: TraceRequest, signature: list[Any]) -> TracedStep:
        model, layouts = request.model, []

        def step(*leaves: Any) -> list[Any]:
            logs = getattr(model, f"{request.phase}_step")(nest.with_leaves(request.batch, leaves))
            layouts.append(LogLayout(logs, request))
            return [*map(tf.convert_to_tensor, layouts[-1].values(logs))]

        return cls(concrete(step, signature, bool(model.jit_compile)), signature, layouts[-1])


@dataclass
class _Program:
    function: Any
    #: For each tensor that the function captured, its position among those of the step.
    positions: list[int]
    #: The function's own captures, where a position is -1.
    own: list[Any]


class GraphTrace:
    """A step as a graph. Another model runs the graph by putting its own variables in."""

    constants, pads_widths = b"", False

    def __init__(self, request: TraceRequest, traced: TracedStep) -> None:
        model, self._form = request.model, request.form
        self._step, self._signature, self.log_layout = traced
        self._uses_xla = bool(model.jit_compile)
        self._captures, self._logs = self._step.captured_inputs, self._step.structured_outputs
        self.log_values: Sequence[Any] = []

        variables = step_variables_of(model)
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
        self.fingerprint = digest.hexdigest()

    @property
    def suits_stacking(self) -> bool:
        return stacking.obstacle(self._step) is None

    @property
    def step_bytes(self) -> int:
        results = (result for line in self._step.graph.get_operations() for result in line.outputs)
        shapes = (result.shape for result in results if result.shape.rank is not None)
        sizes = ([self._form.rows if size is None else size for size in shape] for shape in shapes)
        return 4 * sum(map(math.prod, sizes))

    def accepts(self, form: Form) -> bool:
        if (form.layout, form.dtypes) != (self._form.layout, self._form.dtypes):
            return False
        pairs = zip(self._signature, form.shapes, strict=True)
        return all(spec.shape.is_compatible_with(shape) for spec, shape in pairs)

    def is_current(self) -> bool:
        return True  # Keras's graph does not follow what Python changes either.

    def compile(self, length: int) -> _Program:
        def steps(count: Any, *chunk: Any) -> Any:
            def take_step(index: Any, *logs: Any) -> list[Any]:
                return [index + 1, *self._step(*[leaf[index] for leaf in chunk])]

            logs = [tf.zeros(log.shape, log.dtype) for log in self._logs if length > 1]
            return loop(
                take_step, logs, count, length, self.log_layout.loss, uses_xla=self._uses_xla
            )

        chunk = [tf.TensorSpec((length, *spec.shape), spec.dtype) for spec in self._signature]
        function = concrete(steps, [tf.TensorSpec((), tf.int32), *chunk], self._uses_xla)
        positions = {id(tensor): position for position, tensor in enumerate(self._captures)}
        own = function.captured_inputs
        if any(tensor.dtype == tf.resource and id(tensor) not in positions for tensor in own):
            raise Unsupported("the loop captured a variable that the step did not")
        return _Program(function, [positions.get(id(tensor), -1) for tensor in own], own)

    def compile_stack(self, shape: StackShape) -> Any:
        return stacking.program(self._as_formula, shape, uses_xla=self._uses_xla)

    def run(self, program: _Program, chunk: list[Any], count: int) -> int:
        pairs = zip(program.positions, program.own, strict=True)
        captures = [own if position < 0 else self._captures[position] for position, own in pairs]
        arguments = [scalar(count), *map(tf.constant, chunk)]
        taken, *self.log_values = program.function._call_flat(arguments, captures)
        return count if self.log_layout.loss is None else int(taken)

    def wait(self) -> None:
        self._variables[-1].numpy()

    def stack(self, traces: Sequence[Any], shape: StackShape) -> stacking.StackedState:
        members = [(trace._variables, self._as_formula) for trace in traces]
        return stacking.StackedState(members, shape.width)

    @functools.cached_property
    def _as_formula(self) -> Step:
        if operation := stacking.obstacle(self._step):
            raise Unsupported(f"the operation {operation} has no batched form")
        return Step.of(listing_of(self._step, as_without_xla=False), None)


def signature_for(request: TraceRequest) -> list[Any]:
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
