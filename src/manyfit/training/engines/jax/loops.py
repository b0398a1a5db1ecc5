"""Compiles and calls the loops that take many steps to a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.jax.compiling import compiled
from manyfit.training.engines.jax.gpu_loop import GpuLoop
from manyfit.training.engines.listings.formula import Formula, Step
from manyfit.training.engines.tracing import TraceRequest

# XLA's older code generator for CPUs gives the same numbers, in half the time to compile and up to
# twice the time to run. That suits the last partial batch, which comes once in an epoch.
_QUICK_ON_CPU: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
#: It also suits a small network whose epoch has no more steps than this.
_STEPS_TO_COMPILE_QUICKLY = 64
# Unoptimized, it compiles six times as fast again, and runs several times as long. It also rounds
# differently, so the rule goes by the data alone.
_UNOPTIMIZED_ON_CPU = _QUICK_ON_CPU | {"xla_backend_optimization_level": 0}
# XLA would compile and time dozens of Triton's kernels for each product, where cuBLAS has one.
_QUICK_ON_GPU: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}


def options_for(request: TraceRequest, step: Step) -> dict[str, Any]:
    if is_on_a_gpu():
        return _QUICK_ON_GPU
    if step.pads_rows or not request.is_last_batch:
        is_small = step.pads_widths and request.epoch_length <= _STEPS_TO_COMPILE_QUICKLY
        return _QUICK_ON_CPU if is_small else {}
    return _UNOPTIMIZED_ON_CPU if request.hides_a_slow_last_batch else _QUICK_ON_CPU


def compile_steps(
    step: Any,
    inputs: Sequence[Any],
    options: dict[str, Any],
    logs: Sequence[Any] = (),
    loss: int | None = None,
) -> Any:
    """Return a program for these `inputs`: the state, the constants and a chunk.

    It takes those and a count, and returns the steps that it took, and the state with the last
    step's logs.
    """
    if is_on_a_gpu():
        return GpuLoop(step, inputs, options, logs, loss)

    def steps(state: list[Any], constants: Any, chunk: list[Any], count: Any) -> Any:
        def take_step(carried: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            index, results = carried
            after = step(constants, results[: len(state)], [leaf[index] for leaf in chunk])
            return index + 1, after[: len(results)]

        def goes_on(carried: tuple[Any, list[Any]]) -> Any:
            index, results = carried
            is_finite = loss is None or jnp.isfinite(results[len(state) + loss]).all()
            return (index < count) & is_finite

        start = 0, [*state, *(jnp.zeros(log.shape, log.dtype) for log in logs)]
        is_single = len(chunk[0]) == 1
        return take_step(start) if is_single else jax.lax.while_loop(goes_on, take_step, start)

    program = compiled(jax.jit(steps, donate_argnums=0).lower(*inputs, np.int32(0)), options)

    def call(state: list[Any], constants: Any, chunk: list[Any], count: int) -> Any:
        # Calls return at once, so without this the whole epoch's batches could pile up.
        jax.block_until_ready(state[-1])
        return program(state, constants, chunk, np.int32(count))

    return call


@functools.lru_cache(maxsize=32)
def in_bulk(formula: Formula, length: int) -> Callable[[list[Any], int], Any]:
    def draws(seeds: list[Any], count: Any) -> Any:
        def draw(index: Any, carried: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            *after, numbers = formula(None, carried[0], ())
            return after, carried[1].at[index].set(numbers)

        empty = jnp.zeros((length, *formula.lines[-1].shapes[0]), "uint32")
        return jax.lax.fori_loop(0, count, draw, (seeds, empty))[1]

    function: Callable[[list[Any], int], Any] = jax.jit(draws)
    return function


def specs(inputs: Sequence[tuple[Any, Any]], *leading: int) -> list[Any]:
    return [jax.ShapeDtypeStruct((*leading, *shape), dtype) for shape, dtype in inputs]
