"""The geometry of a convolution or a pooling, over arrays of rows, positions and channels."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.axes import Shape


class Window(NamedTuple):
    """Along an axis, result `i` reads the source at `i * stride + k * dilation - before`.

    One `k` for each axis is a tap. Taps come in the order in which a kernel holds them.
    """

    sizes: Shape
    strides: Shape
    dilations: Shape
    #: The padding in front, which cuts if it is negative. That behind follows from the rest.
    before: Shape
    source: Shape
    result: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.sizes)

    @property
    def reach(self) -> Shape:
        """The distance from the first tap to the last."""
        return tuple((k - 1) * d for k, d in zip(self.sizes, self.dilations, strict=True))

    @property
    def padding(self) -> list[tuple[int, int]]:
        """What the source lacks at each end, of the positions that are read."""
        axes = zip(self.before, self.source, self.result, self.strides, self.reach, strict=True)
        return [(low, (n - 1) * s + reach + 1 - low - size) for low, size, n, s, reach in axes]

    @property
    def spare(self) -> Shape:
        """The whole strides that lie between the first tap and the last."""
        return tuple(map(operator.floordiv, self.reach, self.strides))

    @property
    def reads_the_source(self) -> bool:
        """False if it may be all padding that is read, which would leave an empty slice."""
        pairs = zip(self.padding, self.source, strict=True)
        return all(min(low, 0) + min(high, 0) + size > 0 for (low, high), size in pairs)

    def mirrored(self) -> Window:
        """Return the window that leads back with a flipped kernel, where the strides are 1."""
        before = tuple(map(operator.sub, self.reach, self.before))
        return self._replace(before=before, source=self.result, result=self.source)

    def padded(self, source: Any, fill: float = 0) -> Any:
        return _with_edges(source, self.padding, fill)

    def read(self, source: Any, fill: float = 0) -> list[Any]:
        """Return what each tap reads, in the shape of the result."""
        padded = self.padded(source, fill)
        lengths = [(n - 1) * s + 1 for n, s in zip(self.result, self.strides, strict=True)]
        return [
            _sliced(padded, offset, map(operator.add, offset, lengths), self.strides)
            for offset in self.offsets()
        ]

    def spread(self, parts: Sequence[Any]) -> Any:
        """Undo `read`: add each tap's part to the positions that the tap has read."""
        # Positions that are a stride apart get the same taps, so each such phase is a plain sum.
        phases: dict[Shape, list[Any]] = {phase: [] for phase in grid(self.strides)}
        for offset, part in zip(self.offsets(), parts, strict=True):
            shifts, phase = zip(*map(divmod, offset, self.strides), strict=True)
            phases[phase].append(self.shifted(part, shifts))
        zeros = keras.ops.zeros_like(next(iter(phases.values()))[0])
        sums = [total(terms) if terms else zeros for terms in phases.values()]
        for axis, stride in reversed(list(enumerate(self.strides, 1))):
            sums = [_interleaved(sums[n : n + stride], axis) for n in range(0, len(sums), stride)]
        return self.cut(sums[0])

    def shifted(self, result: Any, shifts: Shape) -> Any:
        """Move results on, in an array with a position for each stride of the padded source."""
        axes = zip(self.before, self.source, self.strides, self.result, self.spare, strict=True)
        room = [max(spare, math.ceil((low + size) / s) - n) for low, size, s, n, spare in axes]
        return _with_edges(result, [(n, most - n) for n, most in zip(shifts, room, strict=True)])

    def cut(self, padded: Any) -> Any:
        """Return the source's positions, of an array that begins where the padding does."""
        axes = zip(self.before, self.source, padded.shape[1:-1], strict=True)
        return _with_edges(padded, [(-low, size + low - had) for low, size, had in axes])

    def offsets(self) -> Iterator[Shape]:
        """Yield each tap's distance from the first."""
        return (tuple(map(operator.mul, tap, self.dilations)) for tap in grid(self.sizes))


def total(terms: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def _with_edges(array: Any, edges: Sequence[tuple[int, int]], fill: float = 0) -> Any:
    """Add so many positions at the ends of each axis, or cut them off."""
    added = [(max(low, 0), max(high, 0)) for low, high in edges]
    if any(map(any, added)):
        array = keras.ops.pad(array, [(0, 0), *added, (0, 0)], constant_values=fill)
    starts = [max(-low, 0) for low, _ in edges]
    ends = [n + min(high, 0) for n, (_, high) in zip(array.shape[1:-1], edges, strict=True)]
    return _sliced(array, starts, ends, [1] * len(edges))


def _sliced(array: Any, starts: Iterable[int], ends: Iterable[int], strides: Iterable[int]) -> Any:
    return array[(slice(None), *map(slice, starts, ends, strides))]


def _interleaved(arrays: Sequence[Any], axis: int) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    shape = list(arrays[0].shape)
    shape[axis] *= len(arrays)
    return keras.ops.reshape(keras.ops.stack(arrays, axis + 1), shape)


def grid(sizes: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, sizes))
