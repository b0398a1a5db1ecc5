"""Convolutions between few channels, and their kernels' gradients, as one matrix product each.

The window is taken as two: one across the image, and one down its first axis. The source is copied
for each tap across, and the result for each tap down. So a kernel of 11x11 takes 22 copies rather
than 121, and both sides of the product are wide enough to fill vector registers.
"""

from __future__ import annotations

import sys
from typing import Any

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.rewrites.convolutions import (
    MANY_CHANNELS,
    as_matrix,
    as_planes,
    is_unrolled,
    mapped,
    pieces,
    summed,
)
from manyfit.training.engines.listings.rewrites.primitives import Rewritten
from manyfit.training.engines.listings.rewrites.window import Window

#: A text's kernel is as wide as its embeddings. So many copies would take minutes to compile.
_MOST_COPIES = 16


class _Narrow(Rewritten):
    most_taps = sys.maxsize

    @classmethod
    def suits(cls, window: Window, channels: int, filters: int) -> bool:
        if max(channels, filters) >= MANY_CHANNELS or is_unrolled(window, channels):
            return False
        halves = window.sizes[0], window.taps // window.sizes[0]
        return window.strides[0] == 1 and 1 < min(halves) <= max(halves) <= _MOST_COPIES


class NarrowConvolution(_Narrow):
    def compute(self, source: Any, kernel: Any) -> Any:
        ops, (across, up) = keras.ops, _halves(self.window)
        channels, filters = kernel.shape[-2:]
        by_row = ops.flip(ops.reshape(kernel, (up.taps, -1, filters)), 0)
        weights = ops.reshape(ops.swapaxes(by_row, 0, 1), (-1, up.taps * filters))

        def convolve(piece: Any) -> Any:
            copies = ops.concatenate(across.read(piece), -1)
            parts = ops.reshape(ops.matmul(as_matrix(copies), weights), (*copies.shape[:-1], -1))
            return up.spread(ops.split(parts, up.taps, -1))

        count = pieces(across, source.shape[0], channels + filters)
        return mapped(self.xla, convolve, source, count)


class NarrowKernelGradient(_Narrow):
    def compute(self, source: Any, gradient: Any) -> Any:
        ops, (across, up) = keras.ops, _halves(self.window)
        channels, filters = source.shape[-1], gradient.shape[-1]
        shape = across.taps * channels, up.taps * filters

        def product(source: Any, gradient: Any) -> Any:
            left = ops.concatenate(across.read(self.xla.apart(as_planes, source)))
            right = ops.concatenate(up.read(gradient), -1)
            return ops.matmul(ops.reshape(left, (shape[0], -1)), as_matrix(right))

        count = pieces(across, source.shape[0], channels + filters)
        sums = summed(self.xla, product, (source, gradient), count, shape)
        return ops.flip(ops.swapaxes(ops.reshape(sums, (-1, up.taps, filters)), 0, 1), 0)


def _halves(window: Window) -> tuple[Window, Window]:
    """Return the window across, and one that leads up from the whole's result to that one's."""
    between = window.source[0], *window.result[1:]
    ones, zeros = (1,) * len(between), (0,) * len(between)

    def joined(first: Shape, rest: Shape) -> Shape:
        return first[0], *rest[1:]

    own, none = window[:4], (ones, ones, ones, zeros)
    across = Window._make([*map(joined, none, own), window.source, between])
    down = Window._make([*map(joined, own, none), between, window.result])
    return across, down.mirrored()
