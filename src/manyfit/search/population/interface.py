"""`manyfit.Population`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from manyfit.runs import Results
from manyfit.runs.encoding import abridged
from manyfit.runs.names import brief, describe
from manyfit.runs.progress import ENDLESS
from manyfit.search.population.changes import check_in_step
from manyfit.search.population.driver import PopulationDriver
from manyfit.search.population.member import Member
from manyfit.search.population.population_run import PopulationRun
from manyfit.search.population.state import is_same
from manyfit.training.run.fit import arguments_of
from manyfit.training.spec.options import whole_number
from manyfit.training.spec.plan import points_of

_REFUSED = {
    "epochs": "Pass it to `train`.",
    "folds": "Its members need one validation set, to be compared.",
    "pruner": "It replaces its weak members itself.",
}


class Population(Sequence[Member]):
    """Models that stay in their workers, for a loop of your own. It takes the arguments of `fit`.

    >>> with Population(build, x, y, params=points, validation_split=0.1) as population:
    ...     for _ in range(10):
    ...         population.train(epochs=1)
    ...         best, *_, worst = population.ranked()
    ...         worst.copy_from(best)
    ...         worst.set(lr=best.params["lr"] * 0.8)
    ...     results = population.finish()

    Args:
        per_worker: The most members that a worker holds; by default, what memory allows. The
            others wait as snapshots, and are rebuilt when they are due.
    """

    def __init__(
        self,
        models: Any,
        x: Any = None,
        y: Any = None,
        *,
        params: Iterable[Mapping[str, Any]] | None = None,
        per_worker: int | None = None,
        **arguments: Any,
    ) -> None:
        for name, remedy in _REFUSED.items():
            if arguments.get(name) is not None:
                raise TypeError(f"A population takes no `{name}`. {remedy}")
        if per_worker is not None:
            per_worker = whole_number("per_worker", per_worker, 1)
        chooses_workers = arguments.get("pool") is None and arguments.get("processes") is None
        if chooses_workers and arguments.get("per_gpu", "auto") == "auto":
            arguments["per_gpu"] = 1  # Packing gives a worker one trial at a time, so none stays.
        points = points_of(params)
        for point in points:
            check_in_step(point)
        given = arguments_of(models, x, y, params=points, **{**arguments, "epochs": ENDLESS})
        listed = describe([abridged(point) for point in points])
        settings = {"params": listed, "repeats": str(given.repeats), **self._settings()}
        known = values_in(points, getattr(params, "space", None))
        self._driver = PopulationDriver(PopulationRun(given, points), settings, known, per_worker)
        self._members = [Member(self._driver, n) for n in range(len(self._driver.states))]
        self._results: Results | None = None

    @overload
    def __getitem__(self, index: int) -> Member: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Member]: ...
    def __getitem__(self, index: int | slice) -> Member | Sequence[Member]:
        return self._members[index]

    def __len__(self) -> int:
        return len(self._members)

    def __enter__(self) -> Population:
        return self

    def __exit__(self, error: object, *rest: Any) -> None:
        if error is not None:
            self._driver.close(error, *rest)
        elif self._driver.is_open:
            self.finish()

    def __repr__(self) -> str:
        return f"Population({len(self)} members, generation={self.generation})"

    @property
    def generation(self) -> int:
        """The number of generations that have trained, in earlier calls on its directory too."""
        return len(self._driver.lineage)

    @property
    def directory(self) -> Path:
        return self._driver.run.directory.path

    def train(self, epochs: int = 1) -> list[float | None]:
        """Train all members for one generation of so many epochs, and return their fitnesses."""
        self._driver.train(whole_number("epochs", epochs, 1))
        self._driver.end_generation()
        return self._driver.fitnesses()

    def ranked(self) -> list[Member]:
        """Return all members, the fittest first, and last those that have no fitness."""
        fitnesses = self._driver.fitnesses()
        sign = -1 if any(fitnesses) and self._driver.mode == "max" else 1
        keys = [(fitness is None, sign * (fitness or 0.0)) for fitness in fitnesses]
        return sorted(self, key=lambda member: keys[member._number])

    def finish(self) -> Results:
        """Score and save each member as it is, and let the workers go. Leaving `with` does this."""
        if self._results is None:
            self._results = self._driver.finish()
        return self._results

    def _settings(self) -> dict[str, str]:
        """Return what else has to be the same for the population to resume."""
        return {}


def values_in(
    points: Sequence[Mapping[str, Any]], space: Mapping[str, Any] | None
) -> dict[str, list[Any]]:
    """Return the distinct values that each parameter has among the points, or its choices."""
    choices = [(k, v) for k, axis in (space or {}).items() if isinstance(axis, list) for v in axis]
    values: dict[str, list[Any]] = defaultdict(list)
    by_text: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for name, value in [*choices, *(item for point in points for item in point.items())]:
        seen = by_text[name, brief(value)]
        if not any(is_same(value, other) for other in seen):
            seen.append(value)
            values[name].append(value)
    return dict(values)
