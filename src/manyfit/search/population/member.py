"""One place in a `manyfit.Population`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from manyfit.search.population.driver import PopulationDriver
from manyfit.search.population.state import MemberState, differing, first_difference
from manyfit.training.spec.member_commands import GetWeights
from manyfit.training.spec.trial import OptimizerSpec


class Member:
    """One place in a population. A change that is not possible raises at once, and does nothing."""

    def __init__(self, driver: PopulationDriver, number: int) -> None:
        self._driver, self._number = driver, number

    def __repr__(self) -> str:
        return f"Member({self.name!r}, params={self.params!r})"

    @property
    def name(self) -> str:
        """The name of the member's trial."""
        return self._driver.name(self._number)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._state.params)

    @property
    def fitness(self) -> float | None:
        """The monitored metric of its present weights. None if the member diverged or ended."""
        return self._driver.fitnesses()[self._number]

    @property
    def metrics(self) -> dict[str, Any]:
        """All metrics that were measured together with the member's fitness."""
        self._driver.fitnesses()
        return {} if self.has_ended else dict(self._state.metrics or {})

    @property
    def has_ended(self) -> bool:
        """Tell whether the member failed or was stopped. `copy_from` brings it back."""
        return self._number not in self._driver.active

    def copy_from(self, other: Member) -> None:
        """Take over another member's weights, optimizer, parameters and history."""
        if not isinstance(other, Member) or other._driver is not self._driver:
            raise TypeError(f"`copy_from` takes a member of the same population, not {other!r}.")
        table, state = self._driver.run.trial_table, other._living_state()
        if table[self._number].planned.model is not table[other._number].planned.model:
            raise ValueError(
                f"{other.name} and {self.name} come from different builders, so one cannot become "
                "the other. If their weights have the same shapes, use `set_weights`."
            )
        if other is not self:
            weights = other.get_weights() if state.trained is None else state.weights
            self._become(other._state, weights=weights)

    def set(self, **params: Any) -> None:
        """Go on with these parameters, which must leave the weights their shapes."""
        state, changes = self._living_state(), self._driver.changes
        params = state.params | params
        if differing(state.params, params):
            changes.check_params(self._number, state, params)
            if changes.keeps_the_model(self._number, state.params, params):
                self._become(state, params=params)
            else:
                self._become(state, params=params, metrics=None, amends_history=False)

    def set_optimizer(self, optimizer: Any, **settings: Any) -> None:
        """Go on with a new optimizer.

        Args:
            optimizer: One of Keras's own, or its name and `settings`, as in
                `set_optimizer("sgd", learning_rate=0.1, momentum=0.9)`. None for the builder's.
        """
        state = self._living_state()
        if hasattr(optimizer, "get_config") and not isinstance(optimizer, type):
            optimizer, settings = type(optimizer).__name__, optimizer.get_config() | settings
        if not isinstance(optimizer, str) and (optimizer is not None or settings):
            raise TypeError(
                f"`set_optimizer` takes a Keras optimizer or its name, not {optimizer!r}."
            )
        new = None if optimizer is None else OptimizerSpec(optimizer, settings)
        if new is not None:
            self._driver.changes.check_optimizer(self._number, state, new)
        self._become(state, optimizer=new, restarts_optimizer=True)

    def get_weights(self) -> list[Any]:
        """Return the member's weights, as `Model.get_weights` does."""
        self._living_state()
        answers = self._driver.ask({self._number: GetWeights()})
        self._living_state()
        return list(answers[self._number])

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Set the member's weights, as `Model.set_weights` does. The optimizer keeps its state."""
        state, arrays = self._living_state(), [np.array(weight) for weight in weights]
        if state.trained is None:  # Its architecture may have been changed, or never been seen.
            wanted = [array.shape for array in self.get_weights()]
        else:
            wanted = state.layout.shapes if state.layout else []
        if (shapes := [array.shape for array in arrays]) != wanted:
            raise ValueError(
                f"These weights are of another architecture than {self.name}'s: "
                f"{first_difference(shapes, wanted)}."
            )
        if any(array.dtype.kind in "OSU" for array in arrays):
            raise TypeError("`set_weights` takes arrays of numbers, as `get_weights` returns them.")
        self._become(self._state, weights=arrays, metrics=None, amends_history=False, parents=())

    @property
    def _state(self) -> MemberState:
        return self._driver.states[self._number]

    def _living_state(self) -> MemberState:
        self._driver.check_is_open()
        if self.has_ended:
            trial = self._driver.run.trial_table[self._number].result
            assert trial is not None
            raise RuntimeError(
                f"{self.name} has ended. Bring it back with `copy_from(another)`. "
                f"It is {trial.status}: {trial.error or trial.stop_reason or 'a callback said so'}"
            )
        return self._state

    def _become(self, state: MemberState, **changes: Any) -> None:
        self._driver.states[self._number] = replace(state, **changes)
