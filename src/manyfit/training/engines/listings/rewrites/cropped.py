"""Convolutions over small images between many channels, without their products with the padding.

On 4x4 positions, a third of what a window of 3x3 reads is padding, and on 2x2 more than half. Here
each tap takes a matrix product of its own, with only the positions at which it reads the source.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.rewrites.convolutions import as_matrix
from manyfit.training.engines.listings.rewrites.primitives import Rewritten
from manyfit.training.engines.listings.rewrites.window import Window, total

#: With fewer channels, moving a tap's operands takes as long as the products that are spared.
_LEAST_CHANNELS = 96
_LEAST_SHARE_OF_PADDING = 0.25


class _Cropped(Rewritten):
    #: With more, the copies for each tap cost about what the products save.
    most_taps = 9

    @classmethod
    def suits(cls, window: Window, channels: int, filters: int) -> bool:
        if min(channels, filters) < _LEAST_CHANNELS or {*window.strides} != {1}:
            return False
        read = sum(math.prod(map(len, tap.source)) for tap in _taps(window))
        padding = 1 - read / (window.taps * math.prod(window.result))
        return cls.takes(window) and _LEAST_SHARE_OF_PADDING <= padding < 1


class CroppedConvolution(_Cropped):
    def compute(self, source: Any, kernel: Any) -> Any:
        ops, (channels, filters) = keras.ops, kernel.shape[-2:]

        def product(source: Any, weights: Any, tap: _Tap) -> Any:
            part = ops.matmul(as_matrix(_part(source, tap.source)), weights[tap.number])
            axes = zip(tap.result, self.window.result, strict=True)
            edges = [(0, 0), *((each.start, size - each.stop) for each, size in axes), (0, 0)]
            return ops.pad(ops.reshape(part, (-1, *map(len, tap.result), filters)), edges)

        def convolve(source: Any, weights: Any) -> Any:
            return total(product(source, weights, tap) for tap in _taps(self.window))

        return self.xla.apart(convolve, source, ops.reshape(kernel, (-1, channels, filters)))


class CroppedKernelGradient(_Cropped):
    def compute(self, source: Any, gradient: Any) -> Any:
        ops, channels, filters = keras.ops, source.shape[-1], gradient.shape[-1]

        def products(turned: Any, gradient: Any) -> Any:
            parts = [ops.zeros((channels, filters), "float32")] * self.window.taps
            for tap in _taps(self.window):
                left = ops.reshape(_part(turned, tap.source), (channels, -1))
                right = ops.moveaxis(_part(gradient, tap.result), 0, -2)
                parts[tap.number] = ops.matmul(left, as_matrix(right))
            return ops.stack(parts)

        turned = self.xla.apart(lambda source: ops.swapaxes(source, 0, -1), source)
        return self.xla.apart(products, turned, gradient)


class _Tap(NamedTuple):
    number: int
    #: Along each axis, the positions that it reads and those of the results that it adds to.
    source: list[range]
    result: list[range]


def _taps(window: Window) -> Iterator[_Tap]:
    """Yield the taps that read any of the source."""
    for number, offsets in enumerate(window.offsets()):
        tap = _Tap(number, [], [])
        axes = zip(offsets, window.before, window.source, window.result, strict=True)
        for offset, before, size, results in axes:
            shift = offset - before
            start, stop = max(0, -shift), min(results, size - shift)
            tap.source.append(range(start + shift, stop + shift))
            tap.result.append(range(start, stop))
        if all(tap.result):
            yield tap


def _part(array: Any, positions: list[range]) -> Any:
    return array[(slice(None), *(slice(each.start, each.stop) for each in positions))]
