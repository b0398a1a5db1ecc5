"""A model's variables as the state that a program takes: true or padded, alone or stacked."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.jax.loops import call
from manyfit.training.engines.listings.formula import Step, resized
from manyfit.training.engines.tracing import Phase, padded_to


def variables_in_groups(model: Any, phase: Phase) -> tuple[list[Any], ...]:
    """Return the variables in the order of the state that a step takes."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    groups += [model.optimizer.variables] if phase == "train" else []
    return tuple(list(group) for group in (*groups, model.metrics_variables))


def assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable._direct_assign(value)  # The checks of `assign` take longer than a small step.


def padded(variables: Sequence[Any], step: Step) -> list[Any]:
    values = [variable._value for variable in variables]
    return (
        with_shapes(values, [shape for shape, _ in step.formula.state])
        if step.pads_widths
        else values
    )


def assign_padded(variables: list[Any], step: Step, state: list[Any]) -> None:
    """Assign what a program has returned, but for what it took padded only to read it."""
    if not step.pads_widths:
        return assign(variables, state)
    is_read_only = [result == n for n, result in enumerate(step.formula.results)]
    due = [n for n, v in enumerate(variables) if not is_read_only[n] or state[n].shape == v.shape]
    values = with_shapes([state[n] for n in due], [variables[n].shape for n in due])
    placed = iter(jax.device_put([value for value in values if isinstance(value, np.ndarray)]))
    values = [next(placed) if isinstance(value, np.ndarray) else value for value in values]
    return assign([variables[n] for n in due], values)


def with_shapes(values: list[Any], shapes: list[Any]) -> list[Any]:
    """Pad or cut arrays. A CPU would take longer to compile that than to do it a thousand times."""
    if is_on_a_gpu():
        return list(_resized_on_the_device(values, tuple(shapes)))
    pairs = zip(values, shapes, strict=True)
    return [v if v.shape == shape else resized(np.asarray(v), shape) for v, shape in pairs]


@functools.partial(jax.jit, static_argnums=1)
def _resized_on_the_device(values: list[Any], shapes: tuple[Any, ...]) -> list[Any]:
    return [
        jax.lax.pad(v, v.dtype.type(0), [(0, to - n, 0) for n, to in zip(v.shape, s, strict=True)])
        for v, s in zip(values, shapes, strict=True)
    ]


class StackedState:
    """The state of several models along a new first axis."""

    def __init__(self, members: list[tuple[list[Any], Step]], width: int) -> None:
        self._variables = [variables for variables, _ in members]
        # By way of the host, since JAX would compile a concatenation for every shape.
        columns = zip(*padded_to(self._variables, width), strict=True)
        self._state = jax.device_put(
            [
                np.stack([resized(np.asarray(variable.value), shape) for variable in column])
                for column, (shape, _) in zip(columns, members[0][1].formula.state, strict=True)
            ]
        )
        self._constants = np.stack(padded_to([step.constants for _, step in members], width))

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        _, self._state = call(program, self._state, self._constants, chunk, count)

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def sync(self) -> None:
        state = jax.device_get(self._state)
        for n, variables in enumerate(self._variables):
            pairs = zip(state, variables, strict=True)
            assign(
                variables, jax.device_put([resized(np.array(v[n]), to.shape) for v, to in pairs])
            )
