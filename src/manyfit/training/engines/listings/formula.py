"""A listing split into a formula, which trials share, and the constants that it is run with.

Keras compiles in a dropout rate, a momentum and a penalty. As inputs, they leave one program for a
whole sweep. They are lifted from every listing, so no trial's numbers depend on the others.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from manyfit.training.batches.chunks import aligned_empty
from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.axes import Shape, strides_of
from manyfit.training.engines.listings.listing import Action, Listing, Value, positions_in
from manyfit.training.engines.listings.padding import Padding
from manyfit.training.engines.tracing import TraceRequest

#: Enough for the means and the variances that a `Normalization` has for a table.
_MOST_ELEMENTS_TO_LIFT = 4096
#: Up to here, a float holds a whole number exactly.
_LARGEST_SIZE = 1 << 24
_MOST_AXES = 8
#: An epoch of so many steps soon repays a program of its own, without masks.
_STEPS_TO_GO_UNPADDED = 1000


@dataclass(frozen=True)
class Lifted:
    """An operand that lies among the constants."""

    start: int
    shape: Shape
    dtype: str

    def read(self, constants: Any) -> Any:
        part = constants[self.start : self.start + math.prod(self.shape)]
        return keras.ops.cast(keras.ops.reshape(part, self.shape), self.dtype)


@dataclass(frozen=True)
class Fixed:
    """An operand that is compiled in."""

    digest: str
    array: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, array: Any) -> Fixed:
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return cls(f"{array.dtype}{array.shape}{hashlib.sha256(content).hexdigest()}", array)

    def read(self, constants: Any) -> Any:
        return self.array


#: A number is the position of an input or of an earlier result.
Operand = int | Lifted | Fixed


class Line(NamedTuple):
    action: Action
    operands: tuple[Operand, ...]
    shapes: tuple[Shape, ...]


class Formula(NamedTuple):
    """A step as a pure function. Equal formulas compute the same."""

    #: The shape and the type of each input.
    state: tuple[tuple[Shape, Any], ...]
    batch: tuple[tuple[Shape, Any], ...]
    lines: tuple[Line, ...]
    results: tuple[Operand, ...]

    def __call__(
        self,
        constants: Any,
        state: Sequence[Any],
        batch: Sequence[Any],
        drawn: Mapping[int, Any] = {},
    ) -> list[Any]:
        """Take a step. By a line's number, `drawn` has the numbers that were drawn for it ahead."""
        values = [*state, *batch]

        def read(operands: Sequence[Operand]) -> list[Any]:
            return [values[o] if isinstance(o, int) else o.read(constants) for o in operands]

        for n, (action, operands, shapes) in enumerate(self.lines):
            if n in drawn:
                values.append(_laid_out(drawn[n], shapes[0], read(operands[1:])))
            else:
                values += action(read(operands), shapes)
        return read(self.results)

    @property
    def bytes(self) -> int:
        """About the bytes of the state and of all results, if no operation were fused."""
        made = (shape for line in self.lines for shape in line.shapes)
        return 4 * sum(map(math.prod, (*(shape for shape, _ in self.state), *made)))

    def fitted(self, chunk: list[Any], count: int) -> list[Any]:
        """Return a chunk whose first `count` batches have the rows that this takes."""
        pairs = zip(chunk, self.batch, strict=True)
        return [_with_rows(leaf, count, shape) for leaf, (shape, _) in pairs]


class Step(NamedTuple):
    """One trial's step."""

    formula: Formula
    constants: Any
    pads_rows: bool
    pads_widths: bool

    @classmethod
    def of(cls, listing: Listing, request: TraceRequest | None) -> Step:
        """Pad the listing where the request allows it, and lift its constants."""
        padding = None
        if request and request.may_pad and request.epoch_length < _STEPS_TO_GO_UNPADDED:
            padding = Padding(listing, request.usual_form.rows, request.steps_per_epoch)
            listing = padding.masked()
        pads = (padding.pads_rows, padding.pads_widths) if padding else (False, False)
        shape_of = padding.shape_of if padding else lambda value: value.shape
        numbers, constants = itertools.count(), list[float]()
        positions = {value: next(numbers) for value in (*listing.state, *listing.batch)}

        def operand(value: Value, may_lift: bool) -> Operand:
            if value.constant is None:
                return positions[value]
            if not (may_lift and _is_liftable(value.constant, with_sizes=any(pads))):
                return Fixed.of(value.constant)
            start = len(constants)
            constants.extend(value.constant.flat)
            return Lifted(start, value.shape, value.dtype.name)

        lines = []
        for action, inputs, outputs, axes in listing.operations:
            data = len(axes.inputs) if axes else 0
            operands = tuple(operand(value, n < data) for n, value in enumerate(inputs))
            lines.append(Line(action, operands, tuple(map(shape_of, outputs))))
            positions.update((value, next(numbers)) for value in outputs)
        state, batch = (
            tuple((shape_of(value), value.dtype) for value in part)
            for part in (listing.state, listing.batch)
        )
        results = tuple(operand(value, False) for value in listing.results)
        formula = Formula(state, batch, tuple(lines), results)
        return cls(formula, np.array(constants, np.float32), *pads)


def resized(array: Any, shape: Shape) -> Any:
    """Cut a NumPy array down to a shape, or fill it up with zeros."""
    if array.shape == shape:
        return array
    common = tuple(map(slice, map(min, array.shape, shape)))
    result = aligned_empty(shape, array.dtype)
    result.fill(0)
    result[common] = array[common]
    return result


def _laid_out(numbers: Any, shape: Shape, strides: list[Any]) -> Any:
    if all(isinstance(s, np.ndarray) for s in strides) and strides == strides_of(shape):
        return keras.ops.reshape(numbers, shape)
    return keras.ops.take(numbers, positions_in(shape, strides), axis=0)


def _with_rows(leaf: Any, count: int, shape: Shape) -> Any:
    if tuple(leaf.shape[1:]) == shape:
        return leaf
    if not isinstance(leaf, np.ndarray):  # A tensor, which may be on a GPU.
        return keras.ops.take(leaf, np.arange(shape[0]) % leaf.shape[1], axis=1)
    padded = aligned_empty((len(leaf), *shape), leaf.dtype)
    padded[:count] = resized(leaf[:count], (count, *shape))
    return padded


def _is_liftable(constant: Any, *, with_sizes: bool) -> bool:
    """Accept floats and what may be a size, but not those with which XLA can leave work out."""
    if constant.dtype == np.float32 and constant.shape:
        return bool(constant.size <= _MOST_ELEMENTS_TO_LIFT)
    if constant.dtype == np.float32:
        return bool(0 < abs(constant) < np.inf and abs(constant) != 1)
    is_shape = with_sizes and constant.dtype.kind == "i" and 0 < constant.size <= _MOST_AXES
    return bool(is_shape and constant.min() >= 0 and 1 < constant.max() < _LARGEST_SIZE)
