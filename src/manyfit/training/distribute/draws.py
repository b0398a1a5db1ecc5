"""Repeats random draws, so that calls of a model on different rows can be compared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Draws:
    """Records the draws of a first call, and gives them to later ones.

    A call on twice the rows gets each draw twice, once for each half.
    """

    def __init__(self, concatenate: Callable[[list[Any], int], Any]) -> None:
        self._concatenate = concatenate
        self._recorded: list[tuple[Any, Any]] = []
        self._calls = self._position = 0
        #: False once a draw could not be repeated, as a permutation of the rows cannot.
        self.are_repeated = True

    def begin_call(self) -> None:
        self._calls, self._position = self._calls + 1, 0

    def repeat(self, fresh: Any, settings: Any) -> Any:
        """Return the tensor to use for a fresh draw. `settings` tell its operation and range."""
        position, self._position = self._position, self._position + 1
        if self._calls == 1:
            self._recorded.append((fresh, settings))
            return fresh
        if position < len(self._recorded) and self._recorded[position][1] == settings:
            recorded = self._recorded[position][0]
            shape, wanted = tuple(recorded.shape), tuple(fresh.shape)
            if shape == wanted:
                return recorded
            for axis, size in enumerate(shape):
                if (*shape[:axis], 2 * size, *shape[axis + 1 :]) == wanted:
                    return self._concatenate([recorded, recorded], axis)
        self.are_repeated = False
        return fresh
