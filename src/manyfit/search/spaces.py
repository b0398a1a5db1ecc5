"""Search spaces: grids of parameters, and random samples."""

from __future__ import annotations

import itertools
import math
import operator
import random
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

from manyfit.training.spec.limits import MOST_VALUES, check_count

#: A drawn value keeps so many digits of its range. The rest would only lengthen a trial's name,
#: and could differ between machines, where a resumed run would no longer know the trial.
_DIGITS = 5


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    is_log: bool
    is_integer: bool

    def at(self, share: float) -> float:
        """Return the value below which this share of the draws lies."""
        low, high = self.low, self.high + self.is_integer
        width = math.log(high) - math.log(low) if self.is_log else high - low
        value = math.exp(math.log(low) + share * width) if self.is_log else low + share * width
        if self.is_integer:
            value = math.floor(value)
        else:
            scale = value * min(width, 1.0) if self.is_log else width
            value = round(value, _DIGITS - 1 - math.floor(math.log10(scale)))
        return min(max(value, self.low), self.high)

    def __repr__(self) -> str:
        options = ", integer=True" * self.is_integer
        return f"{'log_' * self.is_log}uniform({self.low!r}, {self.high!r}{options})"


Space = Mapping[str, list[Any] | Range]


class Points(list[dict[str, Any]]):
    """A list of points that knows the `space` which they were taken from."""

    def __init__(self, points: Iterable[dict[str, Any]], space: Space) -> None:
        super().__init__(points)
        self.space = dict(space)


def grid(**axes: Iterable[Any]) -> Points:
    """Return every combination of the values, with the last axis changing fastest.

    >>> grid(units=[64, 128], lr=[0.01])
    [{'units': 64, 'lr': 0.01}, {'units': 128, 'lr': 0.01}]
    """
    if not axes:
        raise ValueError("The grid is empty. Give it an axis, as in `grid(units=[64, 128])`.")
    space = {name: _values("grid", name, axis) for name, axis in axes.items()}
    check_count(math.prod(map(len, space.values())), "The grid")
    combinations = itertools.product(*space.values())
    return Points((dict(zip(space, values, strict=True)) for values in combinations), space)


def sample(n: int, *, seed: int = 0, **axes: Iterable[Any] | Range) -> Points:
    """Return `n` random points. Each axis is a list, a `uniform` or a `log_uniform`.

    The same call gives the same points, and a larger `n` begins with them, so a run resumes. Where
    all axes are lists, no point comes twice before all have come once.

    >>> points = sample(64, lr=log_uniform(1e-4, 1e-1), units=[64, 128])
    """
    if not hasattr(n, "__index__") or n < 1:
        raise ValueError(f"`n`, the number of points, must be a whole number from 1, not {n!r}.")
    check_count(n, "The sample")
    if not isinstance(seed, Real) or not hasattr(seed, "__index__"):
        raise TypeError(
            f"`seed` decides which points are drawn, and must be a whole number, not {seed!r}. "
            "To train each point with several seeds, pass `repeats` to `fit`."
        )
    if not axes:
        raise ValueError("The space is empty. Give it an axis, as in `sample(8, units=[64, 128])`.")
    space = {
        name: axis if isinstance(axis, Range) else _values("space", name, axis)
        for name, axis in axes.items()
    }
    return Points(itertools.islice(_draws(space, operator.index(seed)), n), space)


def uniform(low: float, high: float, *, integer: bool = False) -> Range:
    """Return an axis for `sample`: any number from `low` to `high`, or any whole one."""
    return _checked(Range(low, high, is_log=False, is_integer=integer))


def log_uniform(low: float, high: float, *, integer: bool = False) -> Range:
    """Return an axis like `uniform`, on which each order of magnitude is as likely as the next."""
    return _checked(Range(low, high, is_log=True, is_integer=integer))


def _draws(space: Space, seed: int) -> Iterator[dict[str, Any]]:
    # A stream for each name, so that their order does not matter. Python promises to keep it.
    streams = {name: random.Random(f"{seed} {name}") for name in space}
    sizes = {name: len(axis) for name, axis in space.items() if isinstance(axis, list)}
    seen: set[tuple[int, ...]] = set()
    while True:
        shares = {name: stream.random() for name, stream in streams.items()}
        chosen = {name: int(shares[name] * size) for name, size in sizes.items()}
        if len(sizes) == len(space):
            if len(seen) == math.prod(sizes.values()):
                seen.clear()
            if tuple(chosen.values()) in seen:
                continue
            seen.add(tuple(chosen.values()))
        yield {
            name: axis.at(shares[name]) if isinstance(axis, Range) else axis[chosen[name]]
            for name, axis in space.items()
        }


def _checked(given: Range) -> Range:
    ends = given.low, given.high
    if not all(isinstance(end, Real) for end in ends):
        raise TypeError(f"The ends of {given} must be numbers. To choose from values, pass a list.")
    if not math.isfinite(given.high - given.low):
        raise ValueError(f"The ends of {given} must be finite.")
    if given.is_log and min(ends) <= 0:
        raise ValueError(
            f"The ends of {given} must be above 0. They are the values themselves, not their "
            "exponents: `log_uniform(1e-4, 1e-1)`."
        )
    if given.low >= given.high:
        raise ValueError(
            f"In {given}, `low` must be below `high`. For one value, pass `[{given.low!r}]`."
        )
    if given.is_integer and any(end != int(end) for end in ends):
        raise ValueError(f"The ends of {given} must be whole numbers.")
    low, high = map(int if given.is_integer else float, ends)
    return Range(low, high, given.is_log, bool(given.is_integer))


def _values(whole: str, name: str, axis: Iterable[Any]) -> list[Any]:
    if isinstance(axis, Range):
        raise TypeError(
            f"A grid takes a list of values for each name, but got `{name}={axis!r}`. "
            f"To draw from a range, use `manyfit.sample(n, {name}=...)`."
        )
    if isinstance(axis, str | bytes | Mapping) or not isinstance(axis, Iterable):
        raise TypeError(
            f"A {whole} takes a list of values for each name, but got `{name}={axis!r}`. "
            f"For that one value, write `{name}=[{axis!r}]`."
        )
    values = list(itertools.islice(axis, MOST_VALUES + 1))
    if len(values) > MOST_VALUES:
        raise ValueError(
            f"`{name}` has over {MOST_VALUES:,} values to choose from. Draw from a range instead, "
            f"as in `manyfit.sample(n, {name}=manyfit.uniform(0, 10**9, integer=True))`."
        )
    if isinstance(axis, Set) and whole == "space":
        values.sort(key=repr)  # A set of strings has another order in every process.
    if not values:
        raise ValueError(f"The {whole} is empty, because `{name}` has no values. Give it some.")
    if any(isinstance(value, Range) for value in values):
        raise TypeError(
            f"`{name}` has a range inside a list. Write `manyfit.sample(n, {name}=<the range>)`."
        )
    return values
