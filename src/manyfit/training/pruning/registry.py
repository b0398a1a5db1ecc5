"""The algorithms that `fit(pruner=...)` takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from manyfit.serialization.module_origin import package_of
from manyfit.training.pruning.asha import ASHA, AshaPruner
from manyfit.training.pruning.pruner import NoPruning, Pruner

#: By name: the public class of an algorithm's settings, and what makes its pruner from them.
#: Run directories store the settings' `repr`, so it must not change once it is released.
_ALGORITHMS: dict[str, tuple[type, Callable[[Any], Pruner]]] = {
    "asha": (ASHA, AshaPruner),
}


def settings_of(given: object) -> object:
    """Return the default settings for an algorithm's name, and anything else as it is."""
    return _ALGORITHMS[given][0]() if isinstance(given, str) and given in _ALGORITHMS else given


def pruner_for(given: object) -> Pruner:
    """Return a new pruner for the `pruner` argument of `fit`."""
    if given is None:
        return NoPruning()
    settings = settings_of(given)
    for kind, make_pruner in _ALGORITHMS.values():
        if isinstance(settings, kind):
            return make_pruner(settings)
    choices = (f'"{name}", a `manyfit.{k.__name__}(...)`' for name, (k, _) in _ALGORITHMS.items())
    is_optunas = package_of(type(given)) == "optuna"
    raise ValueError(
        f"`pruner` must be {', '.join(choices)} or None, not {given!r}."
        + " Give Optuna's pruner to a study, and that to `manyfit.optimize`." * is_optunas
    )
