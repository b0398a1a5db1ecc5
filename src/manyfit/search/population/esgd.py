"""Evolutionary SGD (Cui et al. 2018)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from manyfit.search.population.driver import PopulationDriver
from manyfit.search.population.interface import Population
from manyfit.search.population.state import MemberState, first_difference, fitness_in
from manyfit.search.spaces import Range, Space, log_uniform
from manyfit.training.spec.member_commands import Evaluate, GetWeights
from manyfit.training.spec.options import whole_number

Weights = list[Any]

# A few kinds, since each is a program to compile. Their learning rates cost nothing.
_OPTIMIZERS = (
    None,
    {"name": "sgd", "learning_rate": log_uniform(1e-2, 2e-1)},
    {"name": "sgd", "learning_rate": log_uniform(2e-3, 4e-2), "momentum": 0.9},
    {"name": "sgd", "learning_rate": log_uniform(2e-3, 4e-2), "momentum": 0.9, "nesterov": True},
    {"name": "adam", "learning_rate": log_uniform(2e-4, 4e-3)},
)


@dataclass(frozen=True, kw_only=True)
class ESGD:
    """Evolutionary SGD: each generation trains with drawn optimizers, then breeds and selects.

    Args:
        optimizers: To draw from. Each is a dict of a Keras optimizer's "name" and its settings,
            which may be ranges; or None, for the one that the member's builder compiles.
        decay: Each generation multiplies the drawn learning rates by this.
        offspring: How many a generation breeds, for each member.
        parents: How many members an offspring is the mean of.
        mutation: The deviation of the noise on its weights, divided by the generation's number.
        elite: The share of the places that go to the fittest. The others are drawn by lot.
    """

    optimizers: Sequence[Mapping[str, Any] | None] = _OPTIMIZERS
    decay: float = 0.9
    offspring: int = 4
    parents: int = 2
    mutation: float = 0.01
    elite: float = 0.6

    def __post_init__(self) -> None:
        whole_number("offspring", self.offspring, 0)
        whole_number("parents", self.parents, 1)
        for name in ("decay", "elite"):
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) <= 1):
                raise ValueError(f"`{name}` must be above 0 and at most 1, not {value!r}.")
        if not (isinstance(self.mutation, Real) and 0 <= self.mutation < math.inf):
            raise ValueError(f"`mutation` must be a number from 0 up, not {self.mutation!r}.")
        given = self.optimizers if isinstance(self.optimizers, list | tuple) else ()
        if not given or not all(
            o is None or (isinstance(o, Mapping) and "name" in o) for o in given
        ):
            raise ValueError(
                '`optimizers` must be a list of dicts such as {"name": "adam", "learning_rate": '
                f"manyfit.log_uniform(1e-4, 1e-2)}}, not {self.optimizers!r}."
            )

    def _check(self, members: int, space: Space) -> None:
        if members < (least := max(2, self.parents)):
            raise ValueError(
                f"Evolutionary SGD recombines members, so it needs a population of at least "
                f"{least}, and this one has {members}. Pass more points in `params`."
            )

    def _run_generation(
        self, population: Population, epochs: int, space: Space, rng: np.random.Generator
    ) -> None:
        driver, number = population._driver, population.generation + 1
        driver.fitnesses()  # What the first epoch has to beat.
        first = _weights_of(driver) if number == 1 else {}
        for member in (population[n] for n in driver.active):
            drawn = self._draw(number, rng)
            if drawn or driver.states[member._number].optimizer:
                member.set_optimizer(drawn.pop("name", None), **drawn)
        for _ in range(epochs):
            _train_or_back_off(driver, first)
        if not driver.run.scheduler.is_out_of_time:
            self._breed_and_select(driver, self.mutation / number, rng)
        driver.end_generation()

    def _draw(self, generation: int, rng: np.random.Generator) -> dict[str, Any]:
        choice = self.optimizers[int(rng.integers(len(self.optimizers)))] or {}
        drawn = {k: v.at(rng.random()) if isinstance(v, Range) else v for k, v in choice.items()}
        if isinstance(rate := drawn.get("learning_rate"), float):
            drawn["learning_rate"] = float(f"{rate * self.decay ** (generation - 1):.6g}")
        return drawn

    def _breed_and_select(
        self, driver: PopulationDriver, noise: float, rng: np.random.Generator
    ) -> None:
        weights, fitnesses, size = _weights_of(driver), driver.fitnesses(), len(driver.states)
        fit = {n: f for n, f in enumerate(fitnesses) if f is not None and n in weights}
        if not fit:
            return
        states, chances = list(driver.states), roulette(list(fit.values()), driver.mode)

        def weights_of(child: _Candidate) -> Weights:
            layout = states[child.parents[0]].layout
            assert layout is not None
            return recombine([weights[n] for n in child.parents], layout.trains, noise, child.seed)

        mates = min(self.parents, len(fit))
        offspring = [
            _Candidate(
                tuple(map(int, rng.choice(list(fit), mates, replace=False, p=chances))),
                seed=int(rng.integers(2**63)),
            )
            for _ in range(self.offspring * size)
        ]
        candidates = [_Candidate((n,), None, fitness) for n, fitness in fit.items()]
        for start in range(0, len(offspring), size):  # Only so many are in memory at a time.
            candidates += _measured(driver, offspring[start : start + size], weights_of)
        chosen = select(candidates, size, self.elite, driver.mode, rng)

        kept = {survivor.parents[0] for survivor in chosen if survivor.seed is None}
        newcomers = [survivor for survivor in chosen if survivor.seed is not None]
        for place, child in zip(sorted(set(range(size)) - kept), newcomers, strict=False):
            lead = states[child.parents[0]]
            driver.states[place] = replace(
                _with_optimizer_of(states[place], lead),
                weights=weights_of(child),
                metrics={**(lead.metrics or {}), **child.metrics},
                amends_history=True,
                parents=tuple(p for n in child.parents for p in states[n].parents),
            )


@dataclass(frozen=True)
class _Candidate:
    parents: tuple[int, ...]
    #: The seed of an offspring's noise, which makes its weights again. None for a member.
    seed: int | None
    fitness: float = math.nan
    metrics: Any = None


def roulette(fitnesses: Sequence[float], mode: str) -> Any:
    """Return each member's chance to be a parent: by fitness, or by rank unless all are above 0."""
    values = np.array(fitnesses, "float64")
    if values.min() <= 0:
        values = values.argsort().argsort() + 1.0
    shares = values if mode == "max" else 1 / values
    return shares / shares.sum()


def recombine(parents: list[Weights], trains: list[bool], noise: float, seed: Any) -> Weights:
    """Return the parents' mean, with noise only on weights that train: a variance stays above 0."""
    rng, child = np.random.default_rng(seed), []
    for (first, *others), is_trained in zip(zip(*parents, strict=True), trains, strict=True):
        if first.dtype.kind in "biu" or not (is_trained or any((o != first).any() for o in others)):
            child.append(first)
            continue
        mean = np.mean([first, *others], axis=0, dtype=np.result_type(first.dtype, "float32"))
        if is_trained:
            mean = mean + noise * rng.standard_normal(first.shape, "float32")
        child.append(np.asarray(mean, first.dtype))
    return child


def select(
    candidates: list[_Candidate], places: int, elite: float, mode: str, rng: np.random.Generator
) -> list[_Candidate]:
    """Return the fittest for the elite's places, and for the other places a random choice."""
    ranked = sorted(candidates, key=lambda each: each.fitness * (-1 if mode == "max" else 1))
    sure = max(1, math.floor(round(elite * places, 9)))
    lots = rng.permutation(len(ranked[sure:]))[: places - sure]
    return [*ranked[:sure], *(ranked[sure + lot] for lot in lots)]


def _train_or_back_off(driver: PopulationDriver, first: dict[int, Weights]) -> None:
    """Train one epoch, and undo it for each member that it leaves worse, diverged or ended."""
    monitor = driver.run.directory.monitor
    fitnesses, before = driver.fitnesses(), list(driver.states)
    driver.train(1)
    if driver.run.scheduler.is_out_of_time:
        return
    if not monitor.startswith("val_"):  # The epoch's own is a mean over changing weights.
        driver.measure(driver.active)
        _amend_histories(driver, driver.active)
    sign = -1 if driver.mode == "max" else 1
    pairs = enumerate(zip(fitnesses, driver.fitnesses(), strict=True))
    worse = [n for n, (a, b) in pairs if a is not None and (b is None or sign * b > sign * a)]
    for n in worse:
        is_new = before[n].trained is None and before[n].weights is None
        driver.states[n] = replace(before[n], weights=first[n]) if is_new else before[n]
    _amend_histories(driver, worse)
    untrained = [n for n in worse if before[n].trained is None]
    driver.measure(untrained, on_training_data=True)  # No epoch has given them a `loss`.
    _amend_histories(driver, untrained)


def _amend_histories(driver: PopulationDriver, members: list[int]) -> None:
    for n in members:
        driver.states[n] = replace(driver.states[n], amends_history=True)


def _measured(
    driver: PopulationDriver,
    offspring: list[_Candidate],
    weights_of: Callable[[_Candidate], Weights],
) -> list[_Candidate]:
    """Return the offspring that have a fitness, measured in the models of their first parents."""
    offspring = [child for child in offspring if child.parents[0] in driver.active]
    commands = [(c.parents[0], Evaluate(weights_of(c))) for c in offspring]
    found = []
    for child, metrics in zip(offspring, driver.ask_many(commands), strict=True):
        if metrics and (fitness := fitness_in(metrics, driver.run.directory.monitor)) is not None:
            found.append(replace(child, fitness=fitness, metrics=metrics))
    return found


def _weights_of(driver: PopulationDriver) -> dict[int, Weights]:
    weights = driver.ask(dict.fromkeys(driver.active, GetWeights()))
    shapes = {n: [weight.shape for weight in own] for n, own in weights.items()}
    for n, own in shapes.items():
        if own != shapes[first := min(shapes)]:
            raise ValueError(
                "Evolutionary SGD takes the mean of its members' weights, but "
                f"{driver.name(n)} has another architecture than {driver.name(first)}: "
                f'{first_difference(own, shapes[first])}. Give all one, or pass method="pbt".'
            )
    return weights


def _with_optimizer_of(place: MemberState, state: MemberState) -> MemberState:
    """Return a parent's state with the optimizer of the place that its offspring takes.

    The next generation draws anew, so it is not worth a rebuild to get the parent's optimizer.
    """
    if place.optimizer is None or state.optimizer is None:
        return state
    return replace(state, optimizer=place.optimizer, restarts_optimizer=True)
