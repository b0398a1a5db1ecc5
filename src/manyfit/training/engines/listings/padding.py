"""Pads a listing's widths and rows to sizes that many trials have in common.

Padding may come to hold anything, NaN included. It is masked wherever an operation would mix it
with true elements, so these are computed as they would be without it.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.axes import Axes, Shape
from manyfit.training.engines.listings.listing import Listing, Operation, Value

#: A width is padded to a power of two, and at least to the first of these that wastes little.
_LEAST_WIDTHS = (128, 64, 32, 16)
#: The elements that an epoch may compute in vain, which take about 1% of a compilation's time.
_MOST_WASTE = 200_000_000
#: In a matrix product, so many multiplications take the time of one element.
_PRODUCTS_FOR_AN_ELEMENT = 16

#: A value and the number of one of its axes.
Axis = tuple[Value, int]


class Dimensions:
    """Joins the axes that have to be padded alike. A dimension is known by one of its axes."""

    def __init__(self, listing: Listing) -> None:
        #: None is the dimension of all the axes that have to keep their sizes.
        self._parents: dict[Axis | None, Axis | None] = {}
        for operation in listing.operations:
            self._join_by(operation.axes or Axes((), ()), operation.inputs, operation.outputs)
        for before, after in zip(listing.state, listing.results, strict=False):
            labels = [range(len(before.shape))]
            self._join_by(Axes(labels, labels), [before], [after])
        self._join_by(Axes((), ()), listing.results[len(listing.state) :], ())
        rows = [["rows", *[None] * len(leaf.shape)] for leaf in listing.batch]
        self._join_by(Axes(rows, ()), listing.batch, ())

    def of(self, value: Value) -> list[Axis | None]:
        sizes = enumerate(value.shape)
        return [None if size == 1 else self._find((value, axis)) for axis, size in sizes]

    def _join_by(self, axes: Axes, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        first: dict[Hashable, Axis | None] = {None: None}
        for values, all_labels in ((inputs, axes.inputs), (outputs, axes.outputs)):
            for value, labels in itertools.zip_longest(values, all_labels):
                for n, size in enumerate(value.shape):
                    if size == 1:
                        continue
                    other = first.setdefault(labels[n] if labels else None, (value, n))
                    self._join((value, n), other)
                    if value.constant is not None or not size or (other and size_of(other) != size):
                        self._join((value, n), None)

    def _join(self, one: Axis, other: Axis | None) -> None:
        child, parent = self._find(one), self._find(other)
        if child != parent:
            child, parent = (child, parent) if child else (parent, child)  # None stays a root.
            self._parents[child] = parent

    def _find(self, axis: Axis | None) -> Axis | None:
        root = axis
        while root in self._parents:
            root = self._parents[root]
        if root != axis:
            self._parents[axis] = root
        return root


def size_of(axis: Axis) -> int:
    return axis[0].shape[axis[1]]


class Padding:
    """The sizes to which one listing is padded. They follow from it and from these arguments.

    Args:
        rows: The rows of a full batch.
        steps: The steps of an epoch.
    """

    def __init__(self, listing: Listing, rows: int, steps: int) -> None:
        self._listing, dimensions = listing, Dimensions(listing)
        outputs = (value for operation in listing.operations for value in operation.outputs)
        self._of = {v: dimensions.of(v) for v in (*listing.state, *listing.batch, *outputs)}
        of_state = {d for value in listing.state for d in self._of[value]}
        of_rows = {d for leaf in listing.batch for d in self._of[leaf][:1]} - of_state
        only_rows = {d: rows for d in of_rows if d and size_of(d) <= rows}
        work, widths = self._work(), self._widths()
        #: The padded size of each dimension that is padded, even where that is its true size.
        self._sizes = only_rows
        self.pads_rows, self.pads_widths = bool(only_rows), False
        for least in _LEAST_WIDTHS if widths else ():
            sizes = only_rows | {d: max(least, 1 << (size_of(d) - 1).bit_length()) for d in widths}
            if (_cost(work, sizes) - _cost(work, only_rows)) * steps <= _MOST_WASTE:
                self._sizes, self.pads_widths = sizes, True
                break
        # A dimension that no input has, as that of a count of ones, goes with one of its size.
        by_size = {size_of(d): size for d, size in reversed(self._sizes.items())}
        for d in {d for each in self._of.values() for d in each} - of_state - of_rows:
            if d and size_of(d) in by_size:
                self._sizes[d] = by_size[size_of(d)]

    def shape_of(self, value: Value) -> Shape:
        if value not in self._of:
            return value.shape
        pairs = zip(self._of[value], value.shape, strict=True)
        return tuple(self._sizes.get(d, size) if d else size for d, size in pairs)

    def masked(self) -> Listing:
        """Return the listing with the masks that it needs once it is padded."""
        old = self._listing
        new, state, kept_zero = Listing(old.state, old.batch), set(old.state), set()
        for operation in old.operations:
            inputs, neutral = (
                list(operation.inputs),
                operation.axes.neutral if operation.axes else 0,
            )
            for n, reduced in self._reduced_axes(operation):
                if inputs[n] in state and neutral == 0:  # Its update can mask it in passing.
                    kept_zero.add(inputs[n])
                else:
                    inputs[n] = self._mask(new, inputs[n], reduced, neutral)
            new.operations.append(operation._replace(inputs=inputs))
        new.results = list(old.results)
        for n, (before, after) in enumerate(zip(old.state, old.results, strict=False)):
            if before in kept_zero and after is not before:
                new.results[n] = self._mask(new, after, self._padded_axes(after), 0)
        return new

    def _padded_axes(self, value: Value) -> list[int]:
        return [axis for axis, d in enumerate(self._of.get(value, ())) if d in self._sizes]

    def _reduced_axes(self, operation: Operation) -> Iterator[tuple[int, list[int]]]:
        """Yield the number of each operand that has to be masked, with the axes."""
        axes = operation.axes or Axes((), ())
        kept = {label for labels in axes.outputs for label in labels}
        for n, labels in enumerate(axes.inputs):
            padded = self._padded_axes(operation.inputs[n])
            if reduced := [axis for axis in padded if labels[axis] not in kept]:
                yield n, reduced

    def _mask(self, listing: Listing, value: Value, axes: list[int], neutral: float) -> Value:
        masked, sizes = Value(value.shape, value.dtype), [np.int32(value.shape[a]) for a in axes]
        self._of[masked], action = self._of[value], Mask(tuple(axes), neutral, value.dtype)
        labels = [range(len(value.shape))]
        inputs, all_labels = [value, *map(Value.of, sizes)], [*labels, *[()] * len(sizes)]
        listing.add(action, inputs, [masked], Axes(all_labels, labels))
        return masked

    def _widths(self) -> list[Axis]:
        """Return the dimensions that lead out of one matrix and into another."""
        matrices = [self._of[value] for value in self._listing.state if len(value.shape) == 2]
        inner = {first for first, _ in matrices}
        return [
            last for last in dict.fromkeys(last for _, last in matrices) if last in inner and last
        ]

    def _work(self) -> Counter[tuple[Axis, ...]]:
        """Return the elements that a step computes, as factors of products of dimensions."""
        work: Counter[tuple[Axis, ...]] = Counter()
        for _, inputs, outputs, axes in self._listing.operations:
            sizes: dict[Hashable, Axis | int] = {}
            all_labels = (*axes.inputs, *axes.outputs) if axes else ()
            values = (*inputs[: len(axes.inputs)], *outputs) if axes else ()
            for value, labels in zip(values, all_labels, strict=True):
                dimensions = self._of.get(value) or [None] * len(value.shape)
                for label, size, d in zip(labels, value.shape, dimensions, strict=False):
                    if size != 1:
                        sizes[label] = d or size
            free = tuple(d for d in sizes.values() if not isinstance(d, int))
            is_product = len(sizes) > max((len(value.shape) for value in values), default=0)
            fixed = math.prod(size for size in sizes.values() if isinstance(size, int))
            work[free] += fixed * (1 if is_product else _PRODUCTS_FOR_AN_ELEMENT)
        return work


def _cost(work: Mapping[tuple[Axis, ...], int], sizes: Mapping[Axis, int]) -> float:
    products = (n * math.prod(sizes.get(d) or size_of(d) for d in free) for free, n in work.items())
    return sum(products) / _PRODUCTS_FOR_AN_ELEMENT


@dataclass(frozen=True)
class Mask:
    """Puts a neutral value past the true size of each of some axes, which are further operands."""

    axes: tuple[int, ...]
    neutral: float
    dtype: Any

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        (tensor, *sizes), (shape,), ops = operands, shapes, keras.ops
        neutral = ops.convert_to_tensor(self._typed_neutral(), self.dtype.name)
        for axis, size in zip(self.axes, sizes, strict=True):
            positions = ops.arange(shape[axis], dtype="int32")
            positions = ops.reshape(positions, (-1, *[1] * (len(shape) - axis - 1)))
            tensor = ops.where(positions < size, tensor, neutral)
        return [tensor]

    def _typed_neutral(self) -> Any:
        if self.dtype.kind == "b":
            return self.neutral > 0
        if self.dtype.kind in "iu" and math.isinf(self.neutral):
            return np.iinfo(self.dtype).max if self.neutral > 0 else np.iinfo(self.dtype).min
        return np.asarray(self.neutral).astype(self.dtype)
