"""Dense convolutions and their gradients, mostly as matrix products.

A kernel's axes are the taps', the source's channels and the result's channels.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.rewrites.primitives import Primitives, Rewritten
from manyfit.training.engines.listings.rewrites.window import Window, total

#: So few channels fill no vector register, which XLA's convolutions rely on.
_FEW_CHANNELS = 4
_MOST_TO_UNROLL = 32
#: From here on, each tap is worth a matrix product of its own.
MANY_CHANNELS = 32
#: The rows of a batch are taken in pieces, whose copies for all taps stay in the cache.
_ELEMENTS_OF_A_PIECE = 1 << 18
#: But a matrix product needs so many positions to repay packing its operands.
_LEAST_POSITIONS = 512


class Convolution(Rewritten):
    most_taps = sys.maxsize

    def compute(self, source: Any, kernel: Any) -> Any:
        window, (channels, filters) = self.window, kernel.shape[-2:]
        if is_unrolled(window, channels):
            return self.xla.apart(self._unrolled, source, as_matrix(kernel))
        if window.taps == 1:
            return keras.ops.matmul(as_matrix(window.read(source)[0]), as_matrix(kernel))
        if filters <= channels and self._suits_spreading(filters):
            return _spread_products(window.mirrored(), self.xla, source, reversed_kernel(kernel))
        return self.xla.apart(functools.partial(self.xla.convolve, window=window), source, kernel)

    def _suits_spreading(self, filters: int) -> bool:
        """For many filters XLA's own convolution is as fast, once a row outgrows the cache."""
        window = self.window
        fits = math.prod(window.source) * window.taps * filters <= 4 * _ELEMENTS_OF_A_PIECE
        is_plain = {*window.strides} == {1} and window.taps <= _MOST_TO_UNROLL
        return is_plain and (fits or filters < MANY_CHANNELS)

    def _unrolled(self, source: Any, weights: Any) -> Any:
        taps, channels = self.window.read(source), range(source.shape[-1])
        columns = (tap[..., n : n + 1] for tap in taps for n in channels)
        return total(column * weights[n] for n, column in enumerate(columns))


class SourceGradient(Rewritten):
    """This is a transposed convolution too."""

    def compute(self, gradient: Any, kernel: Any) -> Any:
        if {*self.window.strides} != {1}:
            return _spread_products(self.window, self.xla, gradient, kernel)
        forward = Convolution(self.window.mirrored(), self.xla)
        return forward.compute(gradient, reversed_kernel(kernel))


class KernelGradient(Rewritten):
    """XLA's fast matrix product takes no transposed left operand, so one of the two is turned."""

    def compute(self, source: Any, gradient: Any) -> Any:
        depth, filters = self.window.taps * source.shape[-1], gradient.shape[-1]
        if source.shape[-1] <= _FEW_CHANNELS:
            return self._summed(self._with_source_turned, source, gradient, (depth, filters))
        turned = self._summed(self._with_gradient_turned, source, gradient, (filters, depth))
        return keras.ops.transpose(turned)

    def _summed(self, product: Callable[..., Any], source: Any, gradient: Any, shape: Shape) -> Any:
        count = pieces(self.window, source.shape[0], source.shape[-1])
        return summed(self.xla, product, (source, gradient), count, shape)

    def _with_source_turned(self, source: Any, gradient: Any) -> Any:
        ops, channels = keras.ops, source.shape[-1]
        taps = ops.concatenate(self.window.read(as_planes(source)))
        return ops.matmul(ops.reshape(taps, (self.window.taps * channels, -1)), as_matrix(gradient))

    def _with_gradient_turned(self, source: Any, gradient: Any) -> Any:
        ops, taps = keras.ops, self.window.read(source)
        if source.shape[-1] < MANY_CHANNELS:
            taps = [ops.concatenate(taps, -1)]
        turned = self.xla.apart(ops.transpose, as_matrix(gradient))
        return ops.concatenate([ops.matmul(turned, as_matrix(tap)) for tap in taps], -1)


def is_unrolled(window: Window, channels: int) -> bool:
    """Tell whether a convolution is best taken as a sum of shifted products."""
    return channels <= _FEW_CHANNELS and window.taps * channels <= _MOST_TO_UNROLL


def reversed_kernel(kernel: Any) -> Any:
    """Return the kernel of the mirrored window."""
    for axis in range(len(kernel.shape) - 2):
        kernel = keras.ops.flip(kernel, axis)
    return keras.ops.swapaxes(kernel, -1, -2)


def _spread_products(window: Window, xla: Primitives, result: Any, kernel: Any) -> Any:
    """Multiply by all the taps' weights at once, and add each part where its tap reads."""
    ops, channels = keras.ops, kernel.shape[-2]
    weights = ops.transpose(as_matrix(kernel))

    def spread(piece: Any) -> Any:
        parts = ops.reshape(ops.matmul(as_matrix(piece), weights), (*piece.shape[:-1], -1))
        starts = range(0, parts.shape[-1], channels)
        return window.spread([parts[..., start : start + channels] for start in starts])

    return mapped(xla, spread, result, pieces(window, result.shape[0], channels))


def pieces(window: Window, rows: int, channels: int) -> int:
    """Return the number of equal pieces in which to take a batch."""
    positions = max(_ELEMENTS_OF_A_PIECE // (window.taps * channels), _LEAST_POSITIONS)
    wanted = rows * math.prod(window.result) / positions
    divisors = (n for n in range(1, rows + 1) if rows % n == 0)
    return min(divisors, key=lambda n: max(n / wanted, wanted / n))


def mapped(xla: Primitives, function: Callable[[Any], Any], batch: Any, count: int) -> Any:
    """Return a function's results for so many pieces of a batch."""
    return xla.apart(function, batch) if count == 1 else xla.map(function, _split(batch, count))


def summed(
    xla: Primitives, function: Callable[..., Any], batches: Sequence[Any], count: int, shape: Shape
) -> Any:
    """Return the sum of a function's results for so many pieces of some batches."""
    if count == 1:
        return xla.apart(function, *batches)
    return xla.sum(function, [_split(batch, count) for batch in batches], shape)


def _split(array: Any, count: int) -> Any:
    return keras.ops.reshape(array, (count, -1, *array.shape[1:]))


def as_matrix(array: Any) -> Any:
    return keras.ops.reshape(array, (-1, array.shape[-1]))


def as_planes(array: Any) -> Any:
    """Make each channel of each row a row of its own, with the channels outermost."""
    return keras.ops.reshape(keras.ops.moveaxis(array, -1, 0), (-1, *array.shape[1:-1], 1))
