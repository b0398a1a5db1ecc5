"""A step as a flat list of operations without effects."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.axes import Axes, Shape, strides_of


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    dtype: Any
    #: An array, for a value that is known when the step is traced.
    constant: Any = None

    @classmethod
    def of(cls, constant: Any) -> Value:
        array = np.asarray(constant)
        return cls(array.shape, array.dtype, array)


class Action(Hashable, Protocol):
    """What an operation does. Equal actions do the same, so one holds no size that is padded."""

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> Sequence[Any]:
        """Return the results, which have these shapes."""


class Draw(abc.ABC):
    """An action that gives each element the random number of its position.

    Its operands are a seed and the strides of the true shape, so padding moves no number.
    """

    dtype: Any

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        return [self.at(operands[0], positions_in(shapes[0], operands[1:]))]

    @abc.abstractmethod
    def at(self, seed: Any, positions: Any) -> Any: ...

    @staticmethod
    @abc.abstractmethod
    def in_bulk(operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        """Return the first numbers of a seed, as a vector. This is an `Action` too."""


def positions_in(shape: Shape, strides: Sequence[Any]) -> Any:
    positions = keras.ops.zeros((), "int32")
    for size, stride in zip(shape, strides, strict=True):
        positions = positions[..., None] + keras.ops.arange(size, dtype="int32") * stride
    return positions


class Operation(NamedTuple):
    action: Action
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    #: None if nothing is known of it. Then none of its axes is padded, and no constant lifted.
    axes: Axes | None


@dataclass
class Listing:
    state: list[Value]
    batch: list[Value]
    #: The state after the step, and then whatever else the step returns.
    results: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    _scalars: dict[Hashable, Sequence[Value]] = field(default_factory=dict)

    def add(
        self, action: Action, inputs: Sequence[Value], outputs: Sequence[Value], axes: Axes | None
    ) -> Sequence[Value]:
        """Append an operation, and return its outputs or those of an equal one on scalars.

        An optimizer computes the same factors for each variable. Once their constants are lifted,
        no compiler could tell.
        """
        varies = any(value.constant is None for value in inputs)  # Else two sizes may coincide.
        if axes and varies and not any(value.shape for value in (*inputs, *outputs)):
            operands = (
                v if v.constant is None else (v.dtype, v.constant.tobytes()) for v in inputs
            )
            if (known := self._scalars.setdefault((action, *operands), outputs)) is not outputs:
                return known
        self.operations.append(Operation(action, inputs, outputs, axes))
        return outputs

    def draw(self, action: Draw, seed: Value, output: Value) -> Sequence[Value]:
        strides = [Value.of(np.int32(stride)) for stride in strides_of(output.shape)]
        labels = Axes([[None] * len(seed.shape), *[()] * len(strides)], [range(len(strides))])
        return self.add(action, [seed, *strides], [output], labels)

    def end(self, results: Iterable[Value]) -> None:
        """Set the results, and drop the operations that they do not need."""
        self.results = list(results)
        needed, kept = set(self.results), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                kept.append(operation)
        self.operations = kept[::-1]
