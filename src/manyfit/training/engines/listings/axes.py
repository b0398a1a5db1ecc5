"""The ways in which operations treat the axes of their operands, in the notation of `einsum`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
#: One for each axis. None marks an axis that has to keep its size.
Labels = Sequence[Hashable]

LOWEST, HIGHEST = -math.inf, math.inf


class Axes(NamedTuple):
    """Axes with one label are one axis. Those of size 1 are broadcast, whatever their label.

    Along a label that the outputs have, an element depends only on those at the same position.
    Along any other the operation reduces, and padding has to be `neutral`.
    """

    #: Any further operands are settings, such as the number of an axis.
    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    neutral: float = 0


def elementwise(inputs: Iterable[Shape], output: Shape) -> Axes:
    return Axes([range(-len(shape), 0) for shape in inputs], [range(-len(output), 0)])


def reduction(source: Shape, output: Shape, along: Collection[int], neutral: float) -> Axes:
    rank = len(source)
    kept = _without(rank, along)
    keeps_rank = len(output) == rank
    return Axes(
        [range(rank)], [kept if keeps_rank else [n for n in kept if n is not None]], neutral
    )


def along(axis: int, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Axes:
    """Describe an operation that mixes the elements along one axis, as a softmax does."""
    labels = _without(len(outputs[0]), [axis])
    return Axes([labels] * len(inputs), [labels] * len(outputs))


def reshaping(source: Shape, output: Shape) -> Axes | None:
    """Return None unless only axes of size 1 come or go."""
    if [size for size in source if size != 1] != [size for size in output if size != 1]:
        return None
    labels = [[*itertools.accumulate(size != 1 for size in shape)] for shape in (source, output)]
    return Axes(labels[:1], labels[1:])


def strides_of(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _without(rank: int, axes: Collection[int]) -> list[int | None]:
    fixed = {axis % max(rank, 1) for axis in axes}
    return [None if axis in fixed else axis for axis in range(rank)]
