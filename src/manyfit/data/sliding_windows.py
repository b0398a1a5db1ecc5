"""Sliding windows: views in which one element of a series shows in many places."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray


class Windows(NamedTuple):
    """An array of sliding windows, described as steps through a smaller base array."""

    base: NDArray[Any]
    shape: tuple[int, ...]
    #: For each axis that moves: the base's axis along which it does, and by how many elements.
    steps: dict[int, tuple[int, int]]

    def layout_over(self, base_strides: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """Return the offset and the strides that show the windows in a copy of the base."""
        strides = [0] * len(self.shape)
        for axis, (along, step) in self.steps.items():
            strides[axis] = step * base_strides[along]
        backwards = [(n - 1) * -s for n, s in zip(self.shape, strides, strict=True) if s < 0]
        return sum(backwards), tuple(strides)


def windows_in(array: NDArray[Any]) -> Windows | None:
    """Describe the array as windows over a smaller base, or return None if it is not that.

    The base holds only what the windows reach, so windows over one column leave the table behind.
    """
    runs = _runs(array)
    if not _is_saving(array, runs):
        return None
    forwards = array[tuple(slice(None, None, -1 if s < 0 else 1) for s in array.strides)]
    lengths, strides = [run.length for run in runs], [run.stride for run in runs]
    steps = {
        axis: (along, array.strides[axis] // run.stride)
        for along, run in enumerate(runs)
        for axis in run.axes
    }
    return Windows(as_strided(forwards, lengths, strides, writeable=False), array.shape, steps)


def overlaps(array: NDArray[Any]) -> bool:
    """Tell whether the array is sliding windows. Mere broadcasting does not count."""
    return _is_saving(array, _runs(array))


class _Run(NamedTuple):
    """Evenly spaced elements, which cover all that some axes reach."""

    stride: int
    length: int
    axes: tuple[int, ...]


def _runs(array: NDArray[Any]) -> list[_Run]:
    """Group the array's axes into runs, the widest stride first.

    An axis joins a run if its first step does not leave that run.
    """
    runs: list[_Run] = []
    if array.flags.forc:
        return runs
    moving = [axis for axis in range(array.ndim) if array.strides[axis] and array.shape[axis] > 1]
    for axis in sorted(moving, key=lambda axis: abs(array.strides[axis])):
        stride, length = abs(array.strides[axis]), array.shape[axis]
        if runs and stride <= (reach := runs[-1].stride * (runs[-1].length - 1)):
            common = math.gcd(stride, runs[-1].stride)
            reach += stride * (length - 1)
            runs[-1] = _Run(common, reach // common + 1, (*runs[-1].axes, axis))
        else:
            runs.append(_Run(stride, length, (axis,)))
    return runs[::-1]


def _is_saving(array: NDArray[Any], runs: list[_Run]) -> bool:
    shown = math.prod(array.shape[axis] for run in runs for axis in run.axes)
    return math.prod(run.length for run in runs) < shown
