"""TensorFlow's forms of what the rewritten operations need. They run only under XLA."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.rewrites.window import Window
from manyfit.training.engines.tensorflow.functions import concrete


@dataclass(frozen=True)
class Xla:
    def apart(self, function: Callable[..., Any], *arrays: Any) -> Any:
        arrays, results = tuple(map(tf.convert_to_tensor, arrays)), []
        first = tf.bitcast(arrays[0][(0,) * arrays[0].shape.rank], tf.int32)

        def call() -> Any:
            results.append(function(*arrays))
            return results[0]

        def never() -> Any:
            """Traced second. XLA would inline both branches if they had only cheap operations."""
            (opaque,) = xla.optimization_barrier(first)
            return tf.fill(results[0].shape, tf.cast(opaque, results[0].dtype))

        return tf.cond(tf.not_equal(first | 1, 0), call, never)

    def bitcast(self, array: Any, dtype: str) -> Any:
        return tf.bitcast(array, dtype)

    def convolve(self, source: Any, kernel: Any, window: Window) -> Any:
        strides, dilations = list(window.strides), list(window.dilations)
        return tf.nn.conv2d(window.padded(source), kernel, strides, "VALID", dilations=dilations)

    def sums_by_channel(self, arrays: Sequence[Any]) -> Sequence[Any]:
        count, axes = len(arrays), list(range(arrays[0].shape.rank - 1))

        def add(*both: Any) -> list[Any]:
            return [*map(operator.add, both[:count], both[count:])]

        adding = concrete(add, [tf.TensorSpec(())] * 2 * count, False)
        sums: Sequence[Any] = xla.variadic_reduce(arrays, [0.0] * count, axes, adding)
        return sums

    def map(self, function: Callable[[Any], Any], array: Any) -> Any:
        return tf.map_fn(function, array)

    def sum(self, function: Callable[..., Any], arrays: Sequence[Any], shape: Shape) -> Any:
        def add(index: Any, total: Any) -> list[Any]:
            return [index + 1, total + function(*(array[index] for array in arrays))]

        count = arrays[0].shape[0]
        return tf.while_loop(lambda index, _: index < count, add, [0, tf.zeros(shape)])[1]
