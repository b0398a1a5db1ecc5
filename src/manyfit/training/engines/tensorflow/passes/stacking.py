"""The steps of several models on TensorFlow as one graph, with batched matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from manyfit.training.engines.tensorflow.passes import replay
from manyfit.training.engines.tracing import padded_to


def obstacle(step: Any) -> str | None:
    """Return an operation that keeps a concrete function from being stacked."""
    for operation in step.graph.get_operations():
        has_body = any(value.HasField("func") for value in operation.node_def.attr.values())
        has_state = operation.op_def.is_stateful or any(
            tensor.dtype == tf.resource for tensor in operation.inputs
        )
        # `vectorized_map` would loop over convolutions whose kernels differ.
        if has_body or "Conv" in operation.type or (has_state and operation.type not in replay.IO):
            return str(operation.type)
    return None


def loop(step: Any, *, keeps_plain_masks: bool) -> Any:
    """Return a function of a count, stacked variables and a chunk of batches, to be traced.

    The function returns whether the labels were in range, and the variables after so many steps.
    """

    def steps(count: Any, state: list[Any], chunk: list[Any]) -> Any:
        def take_step(index: Any, is_valid: Any, state: list[Any]) -> Any:
            batch = [leaf[index] for leaf in chunk]

            def of_one(values: list[Any]) -> Any:
                values = list(values)
                return replay.replay(step, batch, values, keeps_plain_masks)[0], values

            valid, after = tf.vectorized_map(of_one, state, warn=False)
            after = [tf.ensure_shape(new, old.shape) for new, old in zip(after, state, strict=True)]
            return index + 1, is_valid & tf.reduce_all(valid), after

        start = 0, tf.constant(True), state
        return tf.while_loop(lambda i, *_: i < count, take_step, start, parallel_iterations=1)[1:]

    return steps


class StackedState:
    """The state of several models along a new first axis."""

    def __init__(self, variables: Sequence[list[Any]], width: int) -> None:
        self._variables = variables
        columns = zip(*padded_to(variables, width), strict=True)
        self._state = [tf.stack([variable.value for variable in column]) for column in columns]

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        is_valid, self._state = program(tf.constant(count), self._state, [*map(tf.constant, chunk)])
        if not is_valid:
            raise ValueError("A label is out of range.")

    def wait(self) -> None:
        pass  # `run` has read a result.

    def sync(self) -> None:
        for column, values in zip(zip(*self._variables, strict=True), self._state, strict=True):
            for variable, value in zip(column, tf.unstack(values), strict=False):
                variable.assign(value)
