"""`manyfit.evolve`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from manyfit.runs import Results
from manyfit.search.population.esgd import ESGD
from manyfit.search.population.interface import Population, values_in
from manyfit.search.population.pbt import PBT
from manyfit.search.spaces import Points
from manyfit.training.spec.options import whole_number
from manyfit.training.spec.plan import named_models, points_of

_METHODS = {"pbt": PBT, "esgd": ESGD}


def evolve(
    models: Any,
    x: Any = None,
    y: Any = None,
    *,
    params: Iterable[Mapping[str, Any]] | None = None,
    method: Literal["pbt", "esgd"] | PBT | ESGD = "pbt",
    generations: int = 10,
    epochs: int = 1,
    **arguments: Any,
) -> Results:
    """Train a population, and after each generation replace its weak members.

    It takes the arguments of `fit` and of `Population`. With the `directory` of an earlier call it
    goes on from the last generation there, and ends as if it had not been interrupted.

    Args:
        models: One builder.
        params: A point for each member. `manyfit.sample` also tells PBT their ranges.
        method: "pbt" for Population Based Training, "esgd" for Evolutionary SGD; or a
            `manyfit.PBT` or `manyfit.ESGD` with settings of your own.
        generations: How many there are in all.
        epochs: Those of each generation.

    Returns:
        A trial for each member of the last generation. Its `history` and `schedule` are those of
        its ancestors.
    """
    method = _method_of(method)
    generations = whole_number("generations", generations, 1)
    epochs = whole_number("epochs", epochs, 1)
    if len(named_models(models)) > 1:
        raise ValueError(
            "`evolve` takes one builder, since any member may become a copy of another. Let a "
            "parameter of that builder choose between the architectures."
        )
    points = points_of(params)
    space = values_in(points, None) | getattr(params, "space", {})
    method._check(len(points) * whole_number("repeats", arguments.get("repeats", 1), 1), space)
    if isinstance(method, ESGD):  # Backing off does that, and offspring would be lost to it.
        arguments.pop("restore_best_weights", None)

    class Evolving(Population):
        def _settings(self) -> dict[str, str]:
            return {"method": repr(method), "epochs": str(epochs)}

    with Evolving(models, x, y, params=Points(points, space), **arguments) as population:
        driver = population._driver
        while population.generation < generations and driver.active:
            # Not carried along, so that a run which is resumed draws the same.
            rng = np.random.default_rng([arguments.get("seed", 0), population.generation])
            method._run_generation(population, epochs, space, rng)
            if not driver.has_time_for_a_generation:
                break
        return population.finish()


def _method_of(method: object) -> PBT | ESGD:
    if isinstance(method, PBT | ESGD):
        return method
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(
            f'`method` must be "pbt", "esgd", a `manyfit.PBT` or a `manyfit.ESGD`, not {method!r}.'
        )
    return _METHODS[method]()  # type: ignore[no-any-return]
