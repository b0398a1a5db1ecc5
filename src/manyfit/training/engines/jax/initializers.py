"""A model's first weights on JAX, without compiling a program for each of their shapes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.jax import patches

#: Numbers are drawn in powers of two from the first. Past the second, compiling is the lesser cost.
_LEAST_DRAWN, _MOST_DRAWN = 1 << 17, 1 << 23


@contextlib.contextmanager
def without_compiling() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch, value in ((patches.ZEROS, 0), (patches.ONES, 1)):
            stack.enter_context(patch.applied(functools.partial(_filling_on_the_host, value)))
        for patch in patches.DRAWS:
            stack.enter_context(patch.applied(_drawing_in_blocks))
        yield


def _filling_on_the_host(value: int, stock: Callable[..., Any]) -> Callable[..., Any]:
    def fill(initializer: Any, shape: Any, dtype: Any = None) -> Any:
        if np.prod(shape) > _MOST_DRAWN:
            return stock(initializer, shape, dtype)
        return jax.device_put(np.full(shape, value, keras.backend.standardize_dtype(dtype)))

    return fill


def _drawing_in_blocks(stock: Callable[..., Any]) -> Callable[..., Any]:
    """An element's number follows from its position, so a longer draw begins with the same ones."""

    def draw(shape: Any, *given: Any, seed: Any = None, **named: Any) -> Any:
        size = (
            math.prod(shape) if type(shape) is tuple and all(type(n) is int for n in shape) else 0
        )
        are_scalars = not (given or any(map(np.ndim, named.values())))
        is_by_position = (
            jax.config.jax_threefry_partitionable
            and jax.config.jax_default_prng_impl == "threefry2x32"
        )
        if not (0 < size <= _MOST_DRAWN and are_scalars and is_by_position and type(seed) is int):
            return stock(shape, *given, seed=seed, **named)
        block = stock((max(_LEAST_DRAWN, 1 << (size - 1).bit_length()),), seed=seed, **named)
        if isinstance(block, jax.core.Tracer):
            return stock(shape, seed=seed, **named)
        return jax.device_put(np.asarray(block)[:size].reshape(shape).copy())

    return draw
