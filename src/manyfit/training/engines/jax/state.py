"""A model's variables as the state that a program takes: true or padded, alone or stacked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from manyfit.training.engines.jax import compiling
from manyfit.training.engines.jax.loops import specs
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
    """Pad or cut arrays on the host. Compiling that takes as long as doing it 1,000 times."""
    pairs = zip(values, shapes, strict=True)
    return [v if v.shape == shape else resized(np.asarray(v), shape) for v, shape in pairs]


class StackedState:
    """The state of several models along a new first axis."""

    def __init__(self, members: list[tuple[list[Any], Step]], width: int) -> None:
        self._members, self._moves = members, moves_for(members[0][1].formula.state, width)
        first, *others = (padded(*member) for member in members)
        self._state = self._moves.repeat(first)
        for n, values in enumerate(others, 1):
            self._state = self._moves.put(self._state, self._moves.places[n], values)
        self._constants = np.stack(padded_to([step.constants for _, step in members], width))

    def run(self, program: Any, chunk: list[Any], count: int) -> None:
        _, self._state = program(self._state, self._constants, chunk, count)

    def wait(self) -> None:
        compiling.wait()
        jax.block_until_ready(self._state)

    def sync(self) -> None:
        for (variables, step), place in zip(self._members, self._moves.places, strict=False):
            assign_padded(variables, step, self._moves.take(self._state, place))


class Moves(NamedTuple):
    """The programs that move one model's state into a stack, and out of it."""

    repeat: Callable[..., list[Any]]
    put: Callable[..., list[Any]]
    take: Callable[..., list[Any]]
    #: The positions in the stack, on the device.
    places: list[Any]


@functools.lru_cache(maxsize=16)
def moves_for(state: tuple[tuple[Any, Any], ...], width: int) -> Moves:
    def repeat(values: list[Any]) -> list[Any]:
        return [jax.lax.broadcast(value, [width]) for value in values]

    def put(stack: list[Any], place: Any, values: list[Any]) -> list[Any]:
        update = jax.lax.dynamic_update_index_in_dim
        return [update(all_, own, place, 0) for all_, own in zip(stack, values, strict=True)]

    def take(stack: list[Any], place: Any) -> list[Any]:
        return [jax.lax.dynamic_index_in_dim(all_, place, keepdims=False) for all_ in stack]

    one, stack, places = specs(state), specs(state, width), np.arange(width, dtype="uint32")
    lowered = (
        jax.jit(repeat).lower(one),
        jax.jit(put, donate_argnums=0).lower(stack, places[0], one),
        jax.jit(take).lower(stack, places[0]),
    )
    repeats, puts, takes = (compiling.compiled(each, {}) for each in lowered)
    return Moves(repeats, puts, takes, jax.device_put(list(places)))
