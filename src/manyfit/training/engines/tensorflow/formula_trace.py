"""A step on TensorFlow as a formula, which XLA compiles once for many trials."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from manyfit.training.batches.chunks import Form
from manyfit.training.compat.model_state import step_variables_of
from manyfit.training.engines.listings.draws import DrawsAhead
from manyfit.training.engines.listings.formula import Formula, Step
from manyfit.training.engines.listings.rewrites.primitives import Rewritten
from manyfit.training.engines.programs import programs
from manyfit.training.engines.tensorflow.functions import (
    borrowed,
    concrete,
    cut,
    loop,
    padded,
    scalar,
    specs,
)
from manyfit.training.engines.tensorflow.graph_trace import GraphTrace, TracedStep
from manyfit.training.engines.tensorflow.passes import rewriting, stacking, xla
from manyfit.training.engines.tensorflow.passes.reading import listing_of
from manyfit.training.engines.tensorflow.passes.scan import Scan
from manyfit.training.engines.tracing import LogLayout, StackShape, TraceRequest, Unsupported

_XLA_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
)


class Reading(NamedTuple):
    """All that tracing finds. It holds no model."""

    step: Step
    #: Where the formula's state is among the model's variables.
    positions: list[int]
    log_layout: LogLayout
    logs: list[tuple[Any, Any]]
    digest: str


def read(request: TraceRequest, traced: TracedStep) -> Reading | None:
    """Return None where the graph itself has to run, or would be no slower."""
    function, has_xla = traced.function, bool(request.model.jit_compile)
    rewrites = rewriting.are_available()
    known = {id(v.value.handle): n for n, v in enumerate(step_variables_of(request.model))}
    handles = [id(tensor) for tensor in function.captured_inputs if tensor.dtype == tf.resource]
    logs = [
        (tuple(log.shape), log.dtype)
        for log in function.structured_outputs
        if log.shape.is_fully_defined()
    ]
    if len(logs) < traced.log_layout.size or not (
        known.keys() >= {*handles} and xla.suits(function, rewrites=rewrites)
    ):
        return None
    least, gain = request.tuning.steps_to_replay_for_xla, _gain_in_an_epoch(function, request)
    if not (has_xla or gain is None or gain >= least):
        return None
    try:
        listing = listing_of(function, as_without_xla=not has_xla, rewrites=rewrites)
    except Unsupported:
        return None
    step = Step.of(listing, request)
    is_long = gain is not None or xla.worth_of(step.formula) * request.epoch_length >= least
    if not (has_xla or is_long):
        return None
    positions = [known[handle] for handle in handles]
    settings = has_xla, step.pads_widths, traced.log_layout.loss
    digest = hashlib.sha256(repr((step.formula, positions, settings)).encode()).hexdigest()
    return Reading(step, positions, traced.log_layout, logs, digest)


def _gain_in_an_epoch(function: Any, request: TraceRequest) -> float | None:
    """Return what XLA saves, in the smallest steps. None where only the formula can tell."""
    if xla.suits(function, rewrites=False):
        return xla.WORTH_OF_A_DENSE_STEP * request.epoch_length
    worth = rewriting.worth_of_a_step(function)
    return None if worth is None else worth * request.steps_per_epoch


@dataclass
class _Program:
    function: Any
    draws: DrawsAhead
    is_refused: bool = False


class FormulaTrace:
    """A step that any model takes by giving a program its variables and its constants.

    Args:
        as_graph: Returns the plain graph, for an error in Keras's own words or if XLA refuses.
    """

    retains = 0
    suits_a_loop = is_self_contained = True

    def __init__(
        self, request: TraceRequest, reading: Reading, as_graph: Callable[[], GraphTrace]
    ) -> None:
        self._step, positions, self.log_layout, self._logs, self.fingerprint = reading
        self.constants, self.pads_widths = self._step.constants.tobytes(), self._step.pads_widths
        self.log_values: Sequence[Any] = []
        self._form, self._as_graph = request.form, functools.cache(as_graph)
        self._has_xla, variables = bool(request.model.jit_compile), step_variables_of(request.model)
        self._variables = [variables[position] for position in positions]
        handles = (variable.value.handle for variable in self._variables)
        self._arguments = [tf.constant(self._step.constants), *handles]

    @property
    def step_bytes(self) -> int:
        return self._step.formula.bytes

    @property
    def suits_stacking(self) -> bool:
        lines = self._step.formula.lines
        return not any(isinstance(line.action, Rewritten | Scan) for line in lines)

    def accepts(self, form: Form) -> bool:
        return form == self._form

    def is_current(self) -> bool:
        return True  # Keras's graph does not follow what Python changes either.

    def compile(self, length: int) -> _Program:
        formula, size = self._step.formula, len(self._variables)
        written = [n for n in range(size) if formula.results[n] != n]
        draws, leaves = DrawsAhead(formula, length, _in_bulk), len(formula.batch)

        @tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
        def steps(count: Any, chunk: list[Any], constants: Any, state: list[Any]) -> list[Any]:
            def take_step(index: Any, *carried: Any) -> list[Any]:
                batch = [leaf[index] for leaf in chunk]
                drawn = draws.by_line(batch[leaves:])
                *after, is_valid = formula(constants, carried[:size], batch[:leaves], drawn)
                return [index + 1, *after, is_valid & carried[-1]]

            start = [*state, *(tf.zeros(*log) for log in self._logs), tf.constant(True)]
            loss = None if self.log_layout.loss is None else size + self.log_layout.loss
            return loop(take_step, start, count, length, loss, uses_xla=True)

        def on_variables(count: Any, chunk: list[Any], constants: Any, *handles: Any) -> Any:
            """Return the steps taken, the last one's logs, and whether the labels were in range."""
            inputs = list(zip(handles, formula.state, strict=True))
            values = [
                tf.raw_ops.ReadVariableOp(resource=h, dtype=dtype) for h, (_, dtype) in inputs
            ]
            fit = padded if self.pads_widths else tf.ensure_shape
            state = [
                fit(value, shape) for value, (_, (shape, _)) in zip(values, inputs, strict=True)
            ]
            taken, *results = steps(count, chunk, constants, state)
            for n in written:
                value = cut(results[n], tf.shape(values[n])) if self.pads_widths else results[n]
                tf.raw_ops.AssignVariableOp(resource=handles[n], value=value)
            return [taken, *results[size:]]

        signature = [tf.TensorSpec((), tf.int32), specs([*formula.batch, *draws.inputs], length)]
        signature += [
            tf.TensorSpec(self._step.constants.shape),
            *[tf.TensorSpec((), tf.resource)] * size,
        ]
        # XLA would compile the padding anew for each width.
        return _Program(concrete(on_variables, signature, not self.pads_widths), draws)

    def compile_stack(self, shape: StackShape) -> Any:
        if not self.suits_stacking:
            raise Unsupported("a convolution, a pooling or a loop has no batched form")
        return stacking.program(self._step, shape, uses_xla=True)

    def run(self, program: _Program, chunk: list[Any], count: int) -> int:
        if not program.is_refused:
            function, fitted = program.function, self._step.formula.fitted(chunk, count)
            fitted += program.draws.for_steps(lambda n: self._variables[n].value.numpy(), count)
            arguments = [scalar(count), *map(borrowed, fitted), *self._arguments]
            try:
                taken, *self.log_values, is_valid = function._call_flat(
                    arguments, function.captured_inputs
                )
            except _XLA_REFUSALS:  # It has taken no step.
                program.is_refused = True
            else:
                if self._has_xla or is_valid:  # Else the graph raises for an index.
                    return count if self.log_layout.loss is None else int(taken)
        graph = self._as_graph()
        taken = graph.run(programs.get(graph, len(chunk[0])), chunk, count)
        self.log_values = graph.log_values
        return int(taken)

    def wait(self) -> None:
        self._variables[-1].numpy()

    def stack(self, traces: Sequence[Any], shape: StackShape) -> stacking.StackedState:
        return stacking.StackedState([(t._variables, t._step) for t in traces], shape.width)


@functools.lru_cache(maxsize=32)
def _in_bulk(formula: Formula, length: int) -> Callable[[list[Any], int], Any]:
    def draws(seeds: list[Any], count: Any) -> Any:
        def draw(index: Any, drawn: Any, *seeds: Any) -> list[Any]:
            *after, numbers = formula(None, seeds, ())
            return [index + 1, drawn.write(index, numbers), *after]

        start = [tf.TensorArray(tf.float32, count), *seeds]
        return loop(draw, start, count, length, uses_xla=False)[1].stack()

    function = concrete(draws, [specs(formula.state), tf.TensorSpec((), tf.int32)], False)
    return lambda seeds, count: function([*map(tf.constant, seeds)], scalar(count))
