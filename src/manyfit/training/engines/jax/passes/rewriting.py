"""Recognizes JAX's convolutions, poolings and products, which a CPU runs faster in another form.

The derivatives are taken by now, and a convolution's gradients are convolutions in other layouts.
Each is read for what it computes, so it makes no difference where it has come from.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from manyfit.training.engines.jax.passes.primitives import Lax
from manyfit.training.engines.jax.passes.products import Product
from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.listing import Action, Value
from manyfit.training.engines.listings.rewrites.convolutions import (
    MANY_CHANNELS,
    Convolution,
    KernelGradient,
    SourceGradient,
    reversed_kernel,
)
from manyfit.training.engines.listings.rewrites.cropped import (
    CroppedConvolution,
    CroppedKernelGradient,
)
from manyfit.training.engines.listings.rewrites.depthwise import (
    Depthwise,
    DepthwiseKernelGradient,
    DepthwiseSourceGradient,
)
from manyfit.training.engines.listings.rewrites.narrow import (
    NarrowConvolution,
    NarrowKernelGradient,
)
from manyfit.training.engines.listings.rewrites.pooling import MaxPool, MaxPoolGradient, SumPool
from manyfit.training.engines.listings.rewrites.primitives import Rewritten
from manyfit.training.engines.listings.rewrites.window import Window

#: Given many channels, XLA's own convolution is as fast in earlier versions, and in one dimension.
_WIDE_ONES_PAY_FROM = 0, 10


def rewritten(name: str, params: Any, inputs: list[Value], outputs: list[Value]) -> Action | None:
    """Return an action that stands for a primitive, if there is one."""
    values = [*inputs, *outputs]
    if name not in _RULES or any(v.dtype != np.float32 or 0 in v.shape for v in values):
        return None
    return _RULES[name](params, *(value.shape for value in values))


@dataclass(frozen=True)
class Arranged:
    """An action whose operands and result have their axes in other orders than it wants."""

    action: Rewritten
    #: For each operand and then the result, the axes in the order that the action wants.
    orders: tuple[Shape, ...]

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        *orders, last = self.orders
        arranged = [*map(jnp.transpose, operands, orders)]
        (result,) = self.action(arranged, [_in_order(shapes[0], last)])
        return [jnp.transpose(result, np.argsort(last).tolist())]


# A convolution over a source with gaps leads back through the mirrored window, with those strides.


class _Transposed(Rewritten):
    def compute(self, source: Any, kernel: Any) -> Any:
        return SourceGradient(self.window, self.xla).compute(source, reversed_kernel(kernel))


class _TransposedDepthwise(Rewritten):
    def compute(self, source: Any, kernel: Any) -> Any:
        gradient = DepthwiseSourceGradient(self.window, self.xla)
        return gradient.compute(source, reversed_kernel(kernel))


class _TransposedKernelGradient(Rewritten):
    def compute(self, source: Any, gradient: Any) -> Any:
        kernel = KernelGradient(self.window, self.xla).compute(gradient, source)
        return reversed_kernel(kernel.reshape(*self.window.sizes, -1, source.shape[-1]))


_WITH_GAPS: dict[type[Rewritten], type[Rewritten]] = {
    Convolution: _Transposed,
    Depthwise: _TransposedDepthwise,
    KernelGradient: _TransposedKernelGradient,
}
_SPECIAL: dict[type[Rewritten] | None, tuple[type[Rewritten], ...]] = {
    Convolution: (NarrowConvolution, CroppedConvolution),
    KernelGradient: (NarrowKernelGradient, CroppedKernelGradient),
}


def _convolution(params: Any, left: Shape, right: Shape, output: Shape) -> Action | None:
    of_left, of_right, of_output = params["dimension_numbers"]
    (rows, channels, *places), (filters, depth, *taps) = of_left, of_right
    first, second, *results = of_output
    source, sizes, result = map(_in_order, (left, right, output), (places, taps, results))
    strides, dilations = tuple(params["window_strides"]), tuple(params["rhs_dilation"])
    gaps, before = tuple(params["lhs_dilation"]), tuple(int(low) for low, _ in params["padding"])
    groups = params["feature_group_count"], params["batch_group_count"]
    kinds: dict[tuple[int, int], type[Rewritten]]
    if channels < rows:  # It sums over the outer axis, as a kernel's gradient does over the rows.
        window = Window(result, dilations, strides, before, source, sizes)
        orders = (channels, *places, rows), (depth, *taps, filters), (*results, first, second)
        kinds = {(1, left[rows]): DepthwiseKernelGradient, (1, 1): KernelGradient}
    else:
        window = Window(sizes, strides, dilations, before, source, result)
        orders = (rows, *places, channels), (*taps, depth, filters), (first, *results, second)
        kinds = {(left[channels], 1): Depthwise, (1, 1): Convolution}
    kind = kinds.get(groups) if places and max(groups) in (1, right[filters]) else None
    has_gaps, widths = {*gaps} != {1}, (left[orders[0][-1]], right[filters])
    is_wide = groups == (1, 1) and not has_gaps and min(widths) >= MANY_CHANNELS
    if is_wide and (len(places) == 1 or jax.__version_info__ < _WIDE_ONES_PAY_FROM):
        return None
    if kind and has_gaps:
        kind = _WITH_GAPS.get(kind) if {*window.strides} == {1} else None
        window = window.mirrored()._replace(strides=gaps)
    kind = next((each for each in _SPECIAL.get(kind, ()) if each.suits(window, *widths)), kind)
    return Arranged(kind(window, Lax()), orders) if kind and kind.takes(window) else None


def _pooling(
    kind: type[Rewritten], params: Any, source: Shape, result: Shape, arrays: int = 2
) -> Action | None:
    rank, padding = len(source), [*map(tuple, params["padding"])]
    sizes, strides = params["window_dimensions"], params["window_strides"]
    is_whole = [axis == (1, 1, (0, 0)) for axis in zip(sizes, strides, padding, strict=True)]
    if rank < 3 or {*params.get("base_dilation", [1])} != {1}:
        return None
    channels = rank - 1 if is_whole[-1] else 1
    places = [axis for axis in range(1, rank) if axis != channels]
    dilations, before = params.get("window_dilation", [1] * rank), [low for low, _ in padding]
    parts = sizes, strides, dilations, before, source, result
    window = Window(*(_in_order(part, places) for part in parts))
    if not (is_whole[0] and is_whole[channels] and kind.takes(window)):
        return None
    return Arranged(kind(window, Lax()), ((0, *places, channels),) * arrays)


def _max_pool_gradient(params: Any, gradient: Shape, source: Shape, _: Shape) -> Action | None:
    is_maximum = params["select_prim"] is lax.ge_p
    return _pooling(MaxPoolGradient, params, source, gradient, 3) if is_maximum else None


def _product(params: Any, left: Shape, right: Shape, _: Shape) -> Action | None:
    summed, batched = (tuple(map(tuple, pair)) for pair in params["dimension_numbers"])
    is_taken = params["precision"] is None and max(len(left), len(right)) > 2
    return Product(summed, batched) if is_taken else None


_RULES: dict[str, Callable[..., Action | None]] = {
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "reduce_window_max": functools.partial(_pooling, MaxPool),
    "reduce_window_sum": functools.partial(_pooling, SumPool),
    "select_and_scatter_add": _max_pool_gradient,
}


def _in_order(values: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(int(values[axis]) for axis in order)
