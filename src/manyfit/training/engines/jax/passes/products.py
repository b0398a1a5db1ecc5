"""Products of arrays with more than two axes, as in attention, in the order that copies least.

XLA's fast product sums over the last axis of its left operand. Left to itself, XLA turns the
operands in the order in which they come, be it all the attention scores, or takes a slower product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from manyfit.training.engines.listings.axes import Shape


@dataclass(frozen=True)
class Product:
    """Stands for `lax.dot_general`. It holds no sizes, so it may be padded."""

    #: The axes of each operand.
    summed: tuple[Shape, ...]
    batched: tuple[Shape, ...]

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        first, second = map(_Operand, operands, self.summed, self.batched)
        swaps = _turned(second, first) + math.prod(shapes[0]) < _turned(first, second)
        left, right = (second, first) if swaps else (first, second)
        rows = left.matrices(left.free, left.summed)
        # Without the barriers, XLA would fold the transpositions back into the product.
        if not left.ends_with_a_sum:
            rows = lax.optimization_barrier(rows)
        product = lax.optimization_barrier(
            jnp.matmul(rows, right.matrices(right.summed, right.free))
        )
        return [(product.mT if swaps else product).reshape(shapes[0])]


@dataclass
class _Operand:
    array: Any
    summed: Shape
    batched: Shape

    @property
    def free(self) -> Shape:
        return tuple(n for n in range(self.array.ndim) if n not in (*self.summed, *self.batched))

    @property
    def ends_with_a_sum(self) -> bool:
        last = max((n for n, size in enumerate(self.array.shape) if size > 1), default=0)
        return last in self.summed

    def matrices(self, rows: Shape, columns: Shape) -> Any:
        shape = self.array.shape
        batch = [shape[n] for n in self.batched]
        sizes = [math.prod(shape[n] for n in axes) for axes in (rows, columns)]
        return self.array.transpose(*self.batched, *rows, *columns).reshape(*batch, *sizes)


def _turned(left: _Operand, right: _Operand) -> int:
    """Return the elements that have to be transposed for a product in this order."""
    return int(
        left.array.size * (not left.ends_with_a_sum) + right.array.size * right.ends_with_a_sum
    )
