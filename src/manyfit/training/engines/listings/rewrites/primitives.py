"""What the rewritten operations need of XLA, beyond `keras.ops`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from manyfit.training.compat.keras_api import keras
from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.rewrites.window import Window


class Primitives(Hashable, Protocol):
    def apart(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Call a function whose operations XLA must not join with those before and after it.

        XLA would compute its operands anew for each tap, and it drops an optimization barrier
        before it decides that. So the call is a branch, on a condition that always holds,
        which is made from the first array.
        """

    def bitcast(self, array: Any, dtype: str) -> Any: ...

    def convolve(self, source: Any, kernel: Any, window: Window) -> Any:
        """Return XLA's own convolution, in the one layout that is fast inside a loop too."""

    def sums_by_channel(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Sum arrays of one shape over all axes but the last, in a single pass."""

    def map(self, function: Callable[[Any], Any], array: Any) -> Any:
        """Stack a function's results, in a loop over the first axis of its argument."""

    def sum(self, function: Callable[..., Any], arrays: Sequence[Any], shape: Shape) -> Any:
        """Add up a function's results, in a loop over the first axis of its arguments."""


@dataclass(frozen=True)
class Rewritten(abc.ABC):
    """An action that stands for an operation over a window."""

    window: Window
    xla: Primitives
    #: Each tap is an operation to compile.
    most_taps: ClassVar[int] = 49

    @classmethod
    def takes(cls, window: Window) -> bool:
        return window.taps <= cls.most_taps and window.reads_the_source

    @classmethod
    def suits(cls, window: Window, channels: int, filters: int) -> bool:
        """Tell whether a special form of a convolution is faster than the general one."""
        return False

    def __call__(self, operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        return [keras.ops.reshape(self.compute(*operands), shapes[0])]

    @abc.abstractmethod
    def compute(self, *operands: Any, **_: Any) -> Any:
        """Return the result's elements in their order, in any shape."""
