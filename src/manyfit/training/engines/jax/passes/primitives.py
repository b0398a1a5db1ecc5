"""JAX's forms of what the rewritten operations need."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.rewrites.window import Window


@dataclass(frozen=True)
class Lax:
    def apart(self, function: Callable[..., Any], *arrays: Any) -> Any:
        always = self.bitcast(arrays[0][(0,) * arrays[0].ndim], "int32") | 1 != 0
        traced = jax.jit(lambda *given: function(*given))
        result = traced.eval_shape(*arrays)
        return lax.cond(always, traced, lambda *_: lax.full(result.shape, 0, result.dtype), *arrays)

    def bitcast(self, array: Any, dtype: str) -> Any:
        return lax.bitcast_convert_type(array, np.dtype(dtype))

    def convolve(self, source: Any, kernel: Any, window: Window) -> Any:
        rank = len(window.sizes)
        data = (0, rank + 1, *range(1, rank + 1))
        layout = lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data)
        return lax.conv_general_dilated(
            source, kernel, window.strides, window.padding, None, window.dilations, layout
        )

    def sums_by_channel(self, arrays: Sequence[Any]) -> Sequence[Any]:
        def add(left: Any, right: Any) -> list[Any]:
            return [*map(operator.add, left, right)]

        zeros, axes = [np.float32(0)] * len(arrays), range(arrays[0].ndim - 1)
        sums: Sequence[Any] = lax.reduce(list(arrays), zeros, add, tuple(axes))
        return sums

    def map(self, function: Callable[[Any], Any], array: Any) -> Any:
        return lax.map(function, array)

    def sum(self, function: Callable[..., Any], arrays: Sequence[Any], shape: Shape) -> Any:
        zeros = lax.full(shape, 0, "float32")
        return lax.scan(lambda total, each: (total + function(*each), None), zeros, arrays)[0]
