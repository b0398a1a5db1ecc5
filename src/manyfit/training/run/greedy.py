"""Chooses an ensemble's members one by one, with repeats: Caruana's ensemble selection."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit.runs.spool import Spool
from manyfit.training.spec import nest

#: The lower wins.
Score = tuple[float, ...]

#: More rounds would fit the weights to the noise of the rows that choose them.
_MOST_ROUNDS = 32
#: The search ends after so many rounds without a better ensemble.
_PATIENCE = 8


class Outputs:
    """The outputs of each candidate. Past a few megabytes in all, they wait on the disk."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._starts: dict[int, int] = {}
        #: How the arrays of one candidate are nested, and their shapes.
        self._layout: Any = None
        self._shapes: list[tuple[int, ...]] = []

    @property
    def candidates(self) -> list[int]:
        return list(self._starts)

    @property
    def rows(self) -> int:
        return self._shapes[0][0]

    def add(self, candidate: int, outputs: Any) -> None:
        shapes = [leaf.shape for leaf in nest.leaves(outputs)]
        if not self._starts:
            self._layout, self._shapes = nest.map_leaves(lambda _: 0, outputs), shapes
        elif shapes != self._shapes:
            raise ValueError(
                f"One model's outputs have the shapes {self._shapes}, and another's {shapes}, so "
                "they have no mean. Make the ensemble of a run whose models predict the same."
            )
        self._starts[candidate] = len(self._spool)
        for leaf in nest.leaves(outputs):
            self._spool.append(np.ascontiguousarray(leaf, "float32").reshape(-1).view(np.uint8))

    def flat(self, candidate: int) -> Any:
        """Return all of a candidate's outputs as one vector."""
        vector = np.empty(sum(map(np.prod, self._shapes)), "float32")
        self._spool.read_into(vector.view(np.uint8), self._starts[candidate])
        return vector

    def shaped(self, vector: Any) -> Any:
        parts = np.split(vector, np.cumsum([*map(np.prod, self._shapes)])[:-1])
        return nest.with_leaves(self._layout, map(np.reshape, parts, self._shapes))


def choose(outputs: Outputs, score: Callable[[Any], Score]) -> dict[int, float]:
    """Return the weight of each candidate in the best ensemble found. A tie goes to the earlier."""
    chosen: list[int] = []
    scores: list[Score] = []
    total, size = 0.0, 0
    while len(chosen) < min(_MOST_ROUNDS, size + _PATIENCE):
        means = ((total + outputs.flat(n)) / (len(chosen) + 1) for n in outputs.candidates)
        tried = zip(
            (score(outputs.shaped(mean)) for mean in means), outputs.candidates, strict=True
        )
        value, candidate = min(tried)
        total = total + outputs.flat(candidate)
        chosen.append(candidate)
        scores.append(value)
        size = 1 + scores.index(min(scores))
    return {candidate: count / size for candidate, count in Counter(chosen[:size]).items()}
