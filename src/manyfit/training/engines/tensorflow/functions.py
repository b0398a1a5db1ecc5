"""The parts of which programs are made on TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor

from manyfit.training.compat.keras_api import is_on_a_gpu


def concrete(function: Any, signature: list[Any], uses_xla: bool) -> Any:
    # Keras turns autograph off for its steps too.
    traced = tf.function(function, jit_compile=uses_xla, autograph=False)
    return traced.get_concrete_function(*signature)


def loop(
    take_step: Callable[..., list[Any]],
    start: list[Any],
    count: Any,
    length: int,
    loss: int | None = None,
    *,
    uses_xla: bool,
) -> list[Any]:
    """Carry an index and some values through `count` steps, or until the `loss` is not finite."""

    def up_to(end: Any) -> list[Any]:
        def goes_on(index: Any, *carried: Any) -> Any:
            if loss is None:
                return index < end
            return (index < end) & tf.reduce_all(tf.math.is_finite(carried[loss]))

        first = [tf.constant(0), *start]
        return list(tf.while_loop(goes_on, take_step, first, parallel_iterations=1))

    if length == 1:
        return take_step(tf.constant(0), *start)
    if uses_xla and loss is None and is_on_a_gpu():
        # XLA waits for a GPU after each round of a loop, unless it knows their number. A plain
        # graph counts on the host.
        return list(tf.cond(tf.equal(count, length), lambda: up_to(length), lambda: up_to(count)))
    return up_to(count)


def borrowed(array: Any) -> Any:
    """Return a tensor that reads an array in place, for a call that keeps none of its memory.

    `tf.constant` copies, which takes a fifth of a small model's step.
    """
    if isinstance(array, np.ndarray) and not is_on_a_gpu():
        return EagerTensor(array, context.context().device_name)
    return tf.constant(array)


def specs(inputs: Sequence[tuple[Any, Any]], *leading: int) -> list[Any]:
    return [tf.TensorSpec((*leading, *shape), dtype) for shape, dtype in inputs]


def padded(tensor: Any, shape: Sequence[int]) -> Any:
    """Fill a tensor up with zeros. Its own shape need not be known yet."""
    if shape and tensor.shape != shape:
        tensor = tf.pad(tensor, tf.stack([[0] * len(shape), shape - tf.shape(tensor)], axis=1))
    return tf.ensure_shape(tensor, shape)


def cut(tensor: Any, shape: Any) -> Any:
    return tf.slice(tensor, [0] * tensor.shape.rank, shape) if tensor.shape.rank else tensor


@functools.cache
def scalar(count: int) -> Any:
    return tf.constant(count)
