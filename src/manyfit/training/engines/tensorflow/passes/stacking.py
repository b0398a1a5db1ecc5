"""The steps of several models on TensorFlow as one graph, with batched matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.formula import Fixed, Formula, Line, Step
from manyfit.training.engines.tensorflow.functions import concrete, cut, loop, padded, scalar, specs
from manyfit.training.engines.tensorflow.passes import philox
from manyfit.training.engines.tensorflow.passes.actions import Op, kind_of
from manyfit.training.engines.tensorflow.passes.reading import DRAWING, IO, SEEDING
from manyfit.training.engines.tensorflow.patches import BATCHING_RULES
from manyfit.training.engines.tracing import StackShape, Unsupported, padded_to


def obstacle(step: Any) -> str | None:
    """Return an operation that keeps a concrete function from being stacked."""
    for operation in step.graph.get_operations():
        has_body = any(value.HasField("func") for value in operation.node_def.attr.values())
        has_state = operation.op_def.is_stateful or any(
            tensor.dtype == tf.resource for tensor in operation.inputs
        )
        # `vectorized_map` would loop over convolutions whose kernels differ.
        is_unknown = any(tensor.shape.rank is None for tensor in operation.outputs)
        if (
            has_body
            or is_unknown
            or "Conv" in operation.type
            or (has_state and operation.type not in IO)
        ):
            return str(operation.type)
    return None


def program(step: Step, shape: StackShape, *, uses_xla: bool) -> Any:
    """Return a function of a count, and the stack's constants, state and chunk of batches.

    The function returns whether the labels were in range, and the state after so many steps.
    """
    (length, width, has_own_batches), formula = shape, step.formula
    formula = _with_batched_draws(formula) if uses_xla else formula
    kinds = (kind_of(line.action) for line in formula.lines)
    draws = [k for k in kinds if k.startswith("Stateless") and k != SEEDING]
    if draws and is_on_a_gpu():  # A loop over the models would wait for the GPU in each round.
        raise Unsupported(f"the operation {draws[0]} has no batched form")

    def steps(count: Any, constants: Any, state: list[Any], chunk: list[Any]) -> Any:
        def take_step(index: Any, is_valid: Any, *state: Any) -> list[Any]:
            batch = [leaf[index] for leaf in chunk]

            def of_one(own: Any) -> Any:
                results = formula(own[0], own[1], own[2] or batch)
                return results[-1], results[: len(state)]

            own = constants, state, batch * has_own_batches
            valid, after = tf.vectorized_map(of_one, own, warn=False)
            after = [tf.ensure_shape(new, old.shape) for new, old in zip(after, state, strict=True)]
            return [index + 1, is_valid & tf.reduce_all(valid), *after]

        return loop(take_step, [tf.constant(True), *state], count, length, uses_xla=uses_xla)[1:]

    chunk = specs(formula.batch, length, *[width] * has_own_batches)
    constants = tf.TensorSpec((width, len(step.constants)))
    signature = [tf.TensorSpec((), tf.int32), constants, specs(formula.state, width), chunk]
    with BATCHING_RULES.applied(lambda rules: {"Bitcast": _batched_bitcast, **rules}):
        return concrete(steps, signature, uses_xla)


def _batched_bitcast(given: Any) -> Any:
    return pfor.wrap(tf.bitcast(given.stacked_input(0), given.get_attr("type")), True)


def _with_batched_draws(formula: Formula) -> Formula:
    """Put arithmetic in the place of XLA's uniform draws, where that gives the same numbers."""
    makers: list[Line | None] = [None] * (len(formula.state) + len(formula.batch))
    makers += [line for line in formula.lines for _ in line.shapes]

    def batched(line: Line) -> Line:
        action, operands, shapes = line
        if not (isinstance(action, Op) and action.type == DRAWING):
            return line
        _, key, counter, algorithm = operands
        seeding = makers[key] if isinstance(key, int) and counter == key + 1 else None
        if (
            seeding
            and kind_of(seeding.action) == SEEDING
            and action.attributes["dtype"].type == tf.float32.as_datatype_enum
            and isinstance(algorithm, Fixed)
            and all(shapes[0])
            and philox.is_faithful_to_xla(shapes[0], int(algorithm.array))
        ):
            return Line(_uniform, seeding.operands, shapes)
        return line

    return formula._replace(lines=tuple(map(batched, formula.lines)))


def _uniform(operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
    return [philox.uniform_of_xla(operands[0], shapes[0])]


class StackedState:
    """The state of several models along a new first axis."""

    def __init__(self, members: Sequence[tuple[list[Any], Step]], width: int) -> None:
        self._variables = [variables for variables, _ in members]
        columns = zip(*padded_to(self._variables, width), strict=True)
        self._state = [
            tf.stack([padded(variable.value, shape) for variable in column])
            for column, (shape, _) in zip(columns, members[0][1].formula.state, strict=True)
        ]
        self._constants = tf.stack(padded_to([step.constants for _, step in members], width))

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        chunk = [*map(tf.constant, chunk)]
        is_valid, *self._state = program(scalar(count), self._constants, self._state, chunk)
        if not is_valid:
            raise ValueError("A label or a token is out of range.")

    def wait(self) -> None:
        pass  # `run` has read a result.

    def sync(self) -> None:
        for column, values in zip(zip(*self._variables, strict=True), self._state, strict=True):
            for variable, value in zip(column, tf.unstack(values), strict=False):
                variable.assign(cut(value, variable.shape))
