"""Pooling as elementwise operations on shifted slices, which XLA joins into vector code."""

from __future__ import annotations

import functools
import math
from typing import Any

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.rewrites.primitives import Rewritten
from manyfit.training.engines.listings.rewrites.window import grid, total

_SIGN_BIT = 31


class MaxPool(Rewritten):
    def compute(self, source: Any) -> Any:
        def maxima(source: Any) -> Any:
            return functools.reduce(keras.ops.maximum, self.window.read(source, -math.inf))

        return self.xla.apart(maxima, source)


class MaxPoolGradient(Rewritten):
    """Gives a window's gradient to the first of its maxima. The window has no dilation.

    It selects with bits. For few channels a `where` becomes a branch, which no CPU can predict.
    """

    most_taps = _SIGN_BIT

    def compute(self, gradient: Any, source: Any) -> Any:
        # The gradient comes second, to keep the branch from being folded where it is a constant.
        # JAX 0.6 then computes a wrong result with the channels first.
        return self.xla.apart(self._spread, self.xla.apart(self._chosen, source), gradient)

    def _chosen(self, source: Any) -> Any:
        """Return integers in which only the bit of the chosen tap is set."""
        ops, (best, *others) = keras.ops, self.window.read(source, -math.inf)
        chosen = ops.ones(best.shape, "int32")
        for tap, other in enumerate(others, 1):
            moves = ops.cast(~(best >= other), "int32")  # As XLA compares, also with a NaN.
            chosen = ops.maximum(chosen, moves * (1 << tap))
            best = ops.where(best > other, best, other)
        return chosen

    def _spread(self, chosen: Any, gradient: Any) -> Any:
        """Do as `Window.spread`, for all the phases of a shift at once."""
        ops, window, terms = keras.ops, self.window, []
        bits = self.xla.bitcast(gradient, "int32")
        with_phases = (slice(None), *(slice(None), None) * len(window.sizes), slice(None))
        for shifts in grid(tuple(n + 1 for n in window.spare)):
            choice, share = (window.shifted(each, shifts)[with_phases] for each in (chosen, bits))
            signed = ops.left_shift(choice, _SIGN_BIT - self._taps_by_phase(shifts))
            terms.append(self.xla.bitcast(share & ops.right_shift(signed, _SIGN_BIT), "float32"))
        rows, *axes, channels = terms[0].shape
        lengths = (n * stride for n, stride in zip(axes[::2], window.strides, strict=True))
        return window.cut(ops.reshape(total(terms), (rows, *lengths, channels)))

    def _taps_by_phase(self, shifts: Shape) -> Any:
        """Return the taps' numbers. Past the window it is that of a bit which is never set."""
        ops, window = keras.ops, self.window
        tap: Any = 0
        is_inside: Any = True
        for shift, stride, size in zip(shifts, window.strides, window.sizes, strict=True):
            offsets = ops.arange(stride, dtype="int32")[:, None] + shift * stride
            tap = ops.convert_to_tensor(tap, "int32")[..., None, None] * size + offsets
            is_inside = ops.convert_to_tensor(is_inside)[..., None, None] & (offsets < size)
        return ops.where(is_inside, tap, _SIGN_BIT)


class SumPool(Rewritten):
    def compute(self, source: Any) -> Any:
        return self.xla.apart(lambda source: total(self.window.read(source)), source)


class MeanPool(Rewritten):
    """Leaves the padding out of the mean."""

    def compute(self, source: Any) -> Any:
        return SumPool(self.window, self.xla).compute(source) / _counts(self)


class MeanPoolGradient(Rewritten):
    def compute(self, gradient: Any) -> Any:
        def spread(share: Any) -> Any:
            return self.window.spread([share] * self.window.taps)

        return self.xla.apart(spread, gradient / _counts(self))


def _counts(action: Rewritten) -> Any:
    return total(action.window.read(keras.ops.ones((1, *action.window.source, 1), "float32")))
