"""A step as the graph that TensorFlow has traced."""

from __future__ import annotations

import functools
import hashlib
import math
import weakref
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
from manyfit.training.engines.recall import recall
from manyfit.training.engines.tensorflow.functions import concrete, loop, scalar
from manyfit.training.engines.tensorflow.graphs import canonical_form
from manyfit.training.engines.tensorflow.passes import stacking
from manyfit.training.engines.tensorflow.passes.reading import listing_of
from manyfit.training.engines.tracing import LogLayout, StackShape, TraceRequest, Unsupported
from manyfit.training.spec import nest

#: A trial that runs on another's graph keeps that one's variables alive.
_MOST_BYTES_TO_SHARE = 32 << 20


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


class _Graph:
    """What a traced step is for any equal model."""

    def __init__(self, model: Any, traced: TracedStep) -> None:
        self.step = step = traced.function
        #: The function cannot be called without them, and does not keep them alive.
        self._variables = step.variables
        variables = step_variables_of(model)
        handles = {id(v.value.handle): position for position, v in enumerate(variables)}
        others = {id(variable.handle): variable.shape for variable in step.variables}
        form, operations = canonical_form(step.graph.as_graph_def())
        settings = bool(model.jit_compile), traced.signature, traced.log_layout.loss
        digest = hashlib.sha256(form + repr(settings).encode())
        #: For each tensor that the step has captured, its position among the model's variables.
        self.positions = [handles.get(id(tensor)) for tensor in step.captured_inputs]
        self.is_self_contained = True
        for tensor, n in zip(step.captured_inputs, self.positions, strict=True):
            if n is not None:
                digest.update(repr((n, variables[n].shape, variables[n].dtype)).encode())
            elif tensor.dtype != tf.resource:
                digest.update(tf.io.serialize_tensor(tensor).numpy())
            else:  # A table, or a variable such as one that a callback anneals.
                self.is_self_contained = False
                digest.update(repr(others.get(id(tensor))).encode())
        self.retains = sum(v.value.shape.num_elements() * v.value.dtype.size for v in variables)
        self.convolves = any("Conv" in operation for operation in operations)
        self.fingerprint = digest.hexdigest()


#: By fingerprint, the graphs that a trial or a program keeps. Each holds its model's variables.
_in_use = weakref.WeakValueDictionary[str, _Graph]()


class Tracing:
    """Traces a request's step for a signature, at most once and only if it has to."""

    def __init__(self, request: TraceRequest, signature: list[Any]) -> None:
        self.request, self.signature = request, signature
        self._step: TracedStep | None = None

    def step(self) -> TracedStep:
        self._step = self._step or TracedStep.of(self.request, self.signature)
        return self._step

    def graph(self) -> tuple[_Graph, LogLayout]:
        own = functools.cache(lambda: _Graph(self.request.model, self.step()))

        def read(request: TraceRequest) -> tuple[str, LogLayout]:
            return own().fingerprint, self.step().log_layout

        if self._step:  # `recall` has to see the trace, to know whether that has had effects.
            fingerprint, log_layout = read(self.request)
        else:
            fingerprint, log_layout = recall(self.request, read, setting=self.signature)
        graph = _in_use.get(fingerprint) or own()
        if graph.is_self_contained and graph.retains <= _MOST_BYTES_TO_SHARE:
            _in_use.setdefault(graph.fingerprint, graph)
        return graph, log_layout


@dataclass
class _Program:
    function: Any
    #: For each tensor that the function captured, its position among those of the step.
    positions: list[int]
    #: The function's own captures, where a position is -1.
    own: list[Any]
    #: Stays in use for as long as the program does.
    graph: _Graph


class GraphTrace:
    """A step as a graph. Another model runs the graph by putting its own variables in."""

    constants, pads_widths = b"", False

    def __init__(self, tracing: Tracing) -> None:
        model, self._form = tracing.request.model, tracing.request.form
        graph, self.log_layout = tracing.graph()
        self._graph, self._step, self._signature = graph, graph.step, tracing.signature
        self.fingerprint, self.is_self_contained = graph.fingerprint, graph.is_self_contained
        self._uses_xla, self._logs = bool(model.jit_compile), self._step.structured_outputs
        self.log_values: Sequence[Any] = []

        variables = step_variables_of(model)
        #: The model's variables, in the order in which the step has captured them.
        self._variables = [variables[n] for n in graph.positions if n is not None]
        pairs = zip(self._step.captured_inputs, graph.positions, strict=True)
        self._captures = [tensor if n is None else variables[n].value.handle for tensor, n in pairs]
        self.retains = graph.retains
        is_slow_in_a_loop = graph.convolves and self._uses_xla and not is_on_a_gpu()
        has_fixed_logs = all(log.shape.is_fully_defined() for log in self._logs)
        self.suits_a_loop = has_fixed_logs and not is_slow_in_a_loop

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
        positions = {id(tensor): n for n, tensor in enumerate(self._step.captured_inputs)}
        own = function.captured_inputs
        if any(tensor.dtype == tf.resource and id(tensor) not in positions for tensor in own):
            raise Unsupported("the loop captured a variable that the step did not")
        among = [positions.get(id(tensor), -1) for tensor in own]
        return _Program(function, among, own, self._graph)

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
