"""Population Based Training (Jaderberg et al. 2017), with all members in step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from manyfit.runs.ranking import can_rank
from manyfit.search.population.interface import Population
from manyfit.search.population.member import Member
from manyfit.search.population.state import is_same
from manyfit.search.spaces import Range, Space

#: These parameters decide what a fitness means, or are no setting of the training.
_NOT_EXPLORED = ("seed", "validation_split", "validation_steps", "validation_freq")
#: A small space may have no change left that is new, so the search for one has to end.
_DRAWS = 32
#: By default, the chance that a value which no factor can change is drawn anew.
_RESAMPLE = 0.25


@dataclass(frozen=True, kw_only=True)
class PBT:
    """Population Based Training: the weakest members become copies of the fittest, with a change.

    Args:
        fraction: The share of the members that is replaced, and that they are copied from.
        factors: A number is multiplied by one of these, and kept within its range.
        resample: The chance that a parameter is drawn anew from its range or its values instead.
            By default 0, but 0.25 for a choice or a zero, which no factor can change.
        explore: The parameters that may change. By default, those that differ between members.
    """

    fraction: float = 0.2
    factors: Sequence[float] = (0.8, 1.2)
    resample: float | None = None
    explore: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.fraction, Real) and 0 < self.fraction <= 0.5):
            raise ValueError(f"`fraction` must be above 0 and at most 0.5, not {self.fraction!r}.")
        chance = self.resample
        if chance is not None and not (isinstance(chance, Real) and 0 <= chance <= 1):
            raise ValueError(f"`resample` must be a chance from 0 to 1, not {chance!r}.")
        factors = self.factors if isinstance(self.factors, Sequence) else ()
        if not factors or not all(isinstance(f, Real) and 0 < f < math.inf for f in factors):
            raise ValueError(f"`factors` must be a list of numbers above 0, not {self.factors!r}.")
        if isinstance(self.explore, str):
            raise TypeError(f"`explore` must be a list of names. Write [{self.explore!r}].")

    def _check(self, members: int, space: Space) -> None:
        if members < 2:
            raise ValueError(
                f"PBT replaces weak members by fit ones, so it needs a population of at least 2, "
                f"and this one has {members}. Pass more points in `params`."
            )
        if unknown := [name for name in self.explore or () if name not in space]:
            raise ValueError(
                f"`explore` names {unknown[0]!r}, and `params` has: {', '.join(space) or 'none'}."
            )

    def _run_generation(
        self, population: Population, epochs: int, space: Space, rng: np.random.Generator
    ) -> None:
        """Replace the weakest, and then train, so that a run can end after any generation."""
        if population.generation:
            tried: dict[Member, list[dict[str, Any]]] = {}
            for loser, winner in self._pairs(population, rng):
                self._replace(loser, winner, tried.setdefault(winner, [winner.params]), space, rng)
        population.train(epochs)

    def _replace(
        self,
        loser: Member,
        winner: Member,
        tried: list[dict[str, Any]],
        space: Space,
        rng: np.random.Generator,
    ) -> None:
        """Make the loser a copy of the winner, with parameters that have not been `tried` on it.

        Members train with the same random numbers, so equal copies would stay equal.
        """
        for _ in range(_DRAWS):
            loser.copy_from(winner)
            changes = dict(self._changes(winner.params, space, rng))
            if _is_new(wanted := winner.params | changes, tried):
                _set_what_fits(loser, changes)
                is_done = _is_new(loser.params, tried)
                tried += [wanted, loser.params]
                if is_done:
                    return

    def _pairs(
        self, population: Population, rng: np.random.Generator
    ) -> list[tuple[Member, Member]]:
        """Pair losers with winners by truncation selection. All that failed or diverged lose."""
        ended = population._driver.run.trial_table.trials
        ranked = population.ranked()
        fit = [member for member in ranked if member.fitness is not None]
        # A member that a callback has stopped is a result, and may be the best.
        unfit = [m for m in ranked[len(fit) :] if not (m.has_ended and can_rank(ended[m._number]))]
        if not fit:
            return []
        contest = fit + unfit
        cut = min(math.ceil(round(self.fraction * len(contest), 9)), len(contest) // 2)
        winners, losers = fit[:cut], contest[min(len(contest) - cut, len(fit)) :]
        return [(loser, winners[rng.integers(len(winners))]) for loser in losers]

    def _changes(
        self, params: Mapping[str, Any], space: Space, rng: np.random.Generator
    ) -> Iterator[tuple[str, Any]]:
        for name in filter(params.__contains__, self._explored(space)):
            new = self._changed(params[name], space[name], rng)
            if not is_same(new, params[name]):
                yield name, new

    def _changed(self, value: Any, axis: list[Any] | Range, rng: np.random.Generator) -> Any:
        factor = self.factors[int(rng.integers(len(self.factors)))]
        can_scale = (isinstance(axis, Range) or isinstance(value, float)) and value != 0
        chance = self.resample
        if chance is None:
            chance = 0.0 if can_scale else _RESAMPLE
        if chance and rng.random() < chance:
            if isinstance(axis, Range):
                return axis.at(rng.random())
            return axis[rng.integers(len(axis))]
        if not can_scale:
            return value
        if isinstance(axis, Range):
            new = _scaled(value, factor) if axis.is_integer else _rounded(value * factor)
            return min(max(new, axis.low), axis.high)
        new = _rounded(value * factor)
        is_a_share = all(isinstance(v, Real) and v < 1 for v in axis)  # A dropout rate, a momentum.
        return value if is_a_share and new >= 1 else new

    def _explored(self, space: Space) -> Sequence[str]:
        if self.explore is not None:
            return self.explore
        names = [name for name in sorted(space) if name not in _NOT_EXPLORED]
        varying = [n for n in names if isinstance(axis := space[n], Range) or len(axis) > 1]
        return varying or names


def _set_what_fits(member: Member, changes: dict[str, Any]) -> None:
    """Set the changes, but for those that the builder refuses or that alter the architecture."""
    for part in (changes, *({k: v} for k, v in changes.items() if len(changes) > 1)):
        try:
            member.set(**part)
        except Exception:
            if not member._driver.is_open:
                raise
        else:
            if part is changes:
                return


def _is_new(params: dict[str, Any], tried: list[dict[str, Any]]) -> bool:
    return not any(is_same(params, other) for other in tried)


def _scaled(number: int, factor: float) -> int:
    """Scale a whole number, and move it by at least 1, or a small one would never change."""
    exact = round(number * factor, 9)
    return math.ceil(exact) if exact > number else math.floor(exact)


def _rounded(number: float) -> float:
    return float(f"{number:.6g}")
