"""Mends what the oracle of `GridSearch` lacks to run in parallel, and to resume.

It finds a combination only from a trial that has ended, so its trials would run one by one. It
expects that trial to know every hyperparameter, and it does not save its order of the trials.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras_tuner
from keras_tuner.src.tuners.gridsearch import GridSearchOracle, LinkedList

from manyfit.search.tuners import patches

Values = dict[str, Any]


def is_grid(oracle: Any) -> bool:
    return isinstance(oracle, GridSearchOracle)


def size_of(oracle: Any) -> int:
    """Return how many combinations there are, if no hyperparameter depends on another."""
    return math.prod(len({*hp.values, hp.default}) for hp in oracle.get_space().space)


@contextlib.contextmanager
def mended(oracle: Any) -> Iterator[None]:
    """Have the oracle know where each of its trials stands, and look for the gaps between them."""

    def comparing(stock: Callable[..., int]) -> Callable[..., int]:
        return lambda *values: stock(*(_with_defaults(oracle, each) for each in values))

    with (
        patches.COMPARE.applied(comparing, oracle),
        patches.NEXT_COMBINATION.applied(
            lambda stock: functools.partial(_next, oracle, stock), oracle
        ),
    ):
        place = functools.cmp_to_key(oracle._compare)
        in_order = sorted(
            oracle.trials, key=lambda n: place(oracle.trials[n].hyperparameters.values)
        )
        oracle._ordered_ids, oracle._populate_next = LinkedList(), in_order
        for trial_id in in_order:
            oracle._ordered_ids.insert(trial_id)
        yield


def go_on_from(oracle: Any, trial_id: str) -> None:
    """Let the oracle find the combination after a trial that is still running."""
    oracle._populate_next.append(trial_id)


def _next(oracle: Any, stock: Callable[[Values], Values | None], values: Values) -> Values | None:
    """Vary no hyperparameter that the trial of these values did without."""
    whole, own = oracle.hyperparameters, _space_at(oracle, values)
    oracle.hyperparameters = keras_tuner.HyperParameters()
    try:
        oracle.hyperparameters.merge(
            [hp for hp in own.space if hp.name in values or not own.is_active(hp)]
        )
        found = stock(values)
    finally:
        oracle.hyperparameters = whole
    return found and _with_defaults(oracle, found)


def _with_defaults(oracle: Any, values: Values) -> Values:
    own = _space_at(oracle, values)
    for hp in own.space:
        if own.is_active(hp):
            own.values.setdefault(hp.name, hp.default)
    return dict(own.values)


def _space_at(oracle: Any, values: Values) -> Any:
    space = oracle.get_space()
    space.values = dict(values)
    return space
