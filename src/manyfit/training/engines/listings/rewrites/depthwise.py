"""Depthwise convolutions as sums of shifted products. XLA would convolve channel by channel.

A kernel may have any shape that lists the taps, and for each of them the channels.
"""

from __future__ import annotations

from typing import Any

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.rewrites.primitives import Rewritten
from manyfit.training.engines.listings.rewrites.window import total


class Depthwise(Rewritten):
    def compute(self, source: Any, kernel: Any) -> Any:
        def products(source: Any, weights: Any) -> Any:
            return total(tap * weights[n] for n, tap in enumerate(self.window.read(source)))

        return self.xla.apart(products, source, keras.ops.reshape(kernel, (self.window.taps, -1)))


class DepthwiseSourceGradient(Rewritten):
    def compute(self, gradient: Any, kernel: Any) -> Any:
        def products(gradient: Any, weights: Any) -> Any:
            return self.window.spread([gradient * weights[n] for n in range(self.window.taps)])

        return self.xla.apart(products, gradient, keras.ops.reshape(kernel, (self.window.taps, -1)))


class DepthwiseKernelGradient(Rewritten):
    def compute(self, source: Any, gradient: Any) -> Any:
        def sums(source: Any, gradient: Any) -> Any:
            products = [tap * gradient for tap in self.window.read(source)]
            return keras.ops.stack(list(self.xla.sums_by_channel(products)))

        return self.xla.apart(sums, source, gradient)
