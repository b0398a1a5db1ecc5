"""Takes steps on a GPU without waiting for it.

A loop whose end the GPU decides would send its condition to the host after every step. So the
steps are launched one by one, ahead of the GPU, or else by a loop of fixed length.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from manyfit.training.engines.jax.compiling import compiled

#: A loop saves tens of microseconds a step, and takes a second or two to compile.
_STEPS_TO_LOOP = 30_000
#: The chunks that may be on their way, whose batches take memory.
_MOST_AHEAD = 2


class GpuLoop:
    """A program as `loops.compile_steps` returns it, and with the same arguments."""

    def __init__(
        self,
        step: Any,
        inputs: Sequence[Any],
        options: dict[str, Any],
        logs: Sequence[Any],
        loss: int | None,
    ) -> None:
        def advance(carried: Any, constants: Any, chunk: list[Any]) -> Any:
            state, (index, last_logs) = carried
            after = step(constants, state, [leaf[index] for leaf in chunk])
            moved = after[: len(state)], (index + 1, after[len(state) :][: len(logs)])
            if loss is None:
                return moved
            goes_on = jnp.isfinite(last_logs[loss]).all()
            return jax.tree.map(functools.partial(jnp.where, goes_on), moved, carried)

        self._advance, self._inputs, self._options = advance, inputs, options
        self._length = inputs[2][0].shape[0]
        self._start = jax.device_put((np.int32(0), [np.zeros(x.shape, x.dtype) for x in logs]))
        self._one_step = compiled(self.lowered(1), options)
        self._loop: Callable[..., Any] | None = None
        self._steps_in_whole_chunks = 0
        self._ahead = collections.deque[Any]()

    def __call__(self, state: list[Any], constants: Any, chunk: list[Any], count: int) -> Any:
        if len(self._ahead) == _MOST_AHEAD:
            self._ahead.popleft().block_until_ready()
        if count > 1:  # Else each step would upload them.
            constants, chunk = jax.device_put((constants, chunk))
        progress = self._start
        for program in self._calls(count):
            state, progress = program(state, progress, constants, chunk)
        taken, logs = progress
        self._ahead.append(taken)
        return taken, [*state, *logs]

    def lowered(self, steps: int) -> Any:
        def take(state: list[Any], progress: Any, *given: Any) -> Any:
            if steps == 1:
                return self._advance((state, progress), *given)
            return jax.lax.fori_loop(
                0, steps, lambda _, carried: self._advance(carried, *given), (state, progress)
            )

        state, *given = self._inputs
        return jax.jit(take, donate_argnums=0).lower(state, self._start, *given)

    def _calls(self, count: int) -> list[Callable[..., Any]]:
        if count == self._length > 1:
            self._steps_in_whole_chunks += count
            if self._steps_in_whole_chunks >= _STEPS_TO_LOOP:
                self._loop = self._loop or compiled(self.lowered(count), self._options)
                return [self._loop]
        return [self._one_step] * count
